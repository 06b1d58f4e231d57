"""A request for text: the engine writes its canvas, and the caller reads events from it.

Events are made as they are read, from the canvas as it then is. So a slow reader gets fewer and
larger ones, and nothing piles up.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from engine.constraints.compiler import constraint_field, violation
from engine.errors import EngineError
from engine.frontend.requests.replies import Append, Event, Reply, Snapshot
from engine.frontend.requests.request import Request
from engine.messages import OPEN, Job, ModelInfo, Progress, Round, TokenDetail
from engine.params.fields import SamplingParams
from engine.text.infill import InfillTranscript
from engine.text.prompter import Prompt
from engine.text.transcript import Passage, Transcript, spell


class Generation(Request[Reply]):
    def __init__(
        self,
        id_: str,
        on_end: Callable[[Any], None],
        job: Job,
        params: SamplingParams,
        prompt: Prompt,
        info: ModelInfo,
        is_drafting: Callable[[], bool],
    ) -> None:
        super().__init__(id_, on_end)
        self.job, self._params, self._prompt, self._info = job, params, prompt, info
        self._is_drafting = is_drafting
        self._transcript = _transcript_for(job, params, prompt, info)
        self._canvas = list(job.template)  # replaced whole, so a reader can keep it unlocked
        self._marks: list[TokenDetail | None] = [None] * len(job.template)
        self._rounds: list[Round] = []
        self._is_read = True
        self._appended = Passage([], "")
        self._cached_tokens = 0
        self.left_worker = False  # whether the worker is known to be done with it

    def cancel(self) -> None:
        self._finish(aborted=True)

    def update(self, progress: Progress) -> None:
        start, stop = progress.offset, progress.offset + len(progress.tokens)
        canvas = [*self._canvas[:start], *progress.tokens, *self._canvas[stop:]]
        with self._changed:
            if self.outcome:
                return
            self._canvas, self.nfe, self.left_worker = canvas, progress.nfe, progress.finished
            self._cached_tokens = progress.cached_tokens
            self._rounds += progress.rounds
            if progress.details:
                self._marks = [*self._marks[:start], *progress.details, *self._marks[stop:]]
        if self.first_text_at is None and canvas[0] != OPEN:
            self.first_text_at = time.monotonic()
        if progress.finished or self._transcript.has_stopped(canvas):
            self._finish()
        elif self._params.stream:
            with self._changed:
                self._is_read = False
                self._wake()

    def _activity(self) -> str:
        if not self._info.draft:
            return "running"
        return "prefill" if not self.nfe else "drafting" if self._is_drafting() else "verifying"

    def _finish(self, aborted: bool = False) -> None:
        with self._changed:  # so that no newer canvas is streamed than the reply holds
            if self.outcome:
                return
            reply, schema = self._reply(self._canvas, aborted), self._params.json_schema
            problem = schema is not None and not aborted and violation(schema, reply.text)
            self.end(EngineError(f"the reply breaks its schema: {problem}") if problem else reply)

    def _reply(self, canvas: list[int], aborted: bool) -> Reply:
        answer, now = self._transcript.answer(canvas), time.monotonic()
        decoded = [token for token in canvas if token != OPEN]
        template = self._prompt.template
        given = template.given if template else 0
        prompt_tokens, count = len(self.job.prompt) + given, len(answer.ids) - given
        started_at = self.started_at or now
        seconds = now - started_at
        is_whole = answer.stopped or constraint_field(self._params)  # even with no room for a stop
        return Reply(
            id=self.id,
            model=self._info.name,
            text=answer.text,
            token_ids=answer.ids,
            full_text=self._prompt.decode(decoded, specials=True),
            full_token_ids=decoded,
            nfe=self.nfe,
            cached_tokens=self._cached_tokens,
            finish_reason="abort" if aborted else "stop" if is_whole else "length",
            usage={
                "prompt_tokens": prompt_tokens,
                "completion_tokens": count,
                "total_tokens": prompt_tokens + count,
            },
            timings={
                "queue_s": round(started_at - self.submitted_at, 6),
                "generate_s": round(seconds, 6),
                "tokens_per_second": round(count / seconds, 2) if seconds else 0.0,
            },
            params=vars(self.job.decoding) | {"stop": list(self.job.decoding.stop)},
            fills=answer.fills,
            tokens=self._details(
                canvas[: template.size if template else len(answer.ids)], self._marks
            ),
            speculation=_speculation(self._rounds) if self._info.draft else None,
        )

    def _details(
        self, canvas: Sequence[int], marks: Sequence[TokenDetail | None]
    ) -> list[dict[str, Any]] | None:
        if not self.job.token_details:
            return None
        return [
            {"text": text, **mark._asdict()}
            if mark
            else {"text": text, "confidence": None, "step": None if text is None else 0}
            for text, mark in zip(spell(canvas, self._prompt.decode_more), marks, strict=False)
        ]

    def _read(self) -> list[Event]:
        with self._changed:
            outcome, canvas, marks, nfe = self.outcome, self._canvas, self._marks, self.nfe
            is_new, self._is_read = not self._is_read, True
        if isinstance(outcome, EngineError):
            raise outcome
        if not self._params.stream or not (is_new or outcome):
            return [outcome] if outcome else []

        last = Passage(outcome.token_ids, outcome.text) if outcome else None
        events: list[Event] = []
        if self._params.stream_mode == "denoise":
            shown, start = last or self._transcript.picture(canvas), len(self.job.prompt)
            tokens = outcome.tokens if outcome else self._details(canvas[: len(shown.ids)], marks)
            place = (start, start + len(shown.ids))
            events.append(
                Snapshot(self.id, 0, shown.text, shown.ids, nfe, bool(last), *place, tokens)
            )
        else:
            before, now = self._appended, last or self._transcript.certain(canvas)
            if last or len(now.text) > len(before.text):
                text, ids = now.text[len(before.text) :], now.ids[len(before.ids) :]
                events.append(Append(self.id, len(before.ids), text, ids, nfe, bool(last)))
                self._appended = now
        return [*events, outcome] if outcome else events


def _transcript_for(
    job: Job, params: SamplingParams, prompt: Prompt, info: ModelInfo
) -> Transcript | InfillTranscript:
    stop_ids = info.stop_ids if prompt.template else job.stop_ids
    runs_on = job.decoding.ignore_eos or constraint_field(params)
    stops = (*job.decoding.stop, *(() if runs_on else info.stop_strings))
    plain = Transcript(prompt.decode, info.mask_id or 0, job.max_tokens, stop_ids, stops)
    return InfillTranscript(plain, prompt.template) if prompt.template else plain


def _speculation(rounds: Sequence[Round]) -> dict[str, Any]:
    totals = {name: round(sum(getattr(each, name) for each in rounds), 6) for name in Round._fields}
    return {"rounds": len(rounds), **totals, "accepted_lengths": [each.accepted for each in rounds]}
