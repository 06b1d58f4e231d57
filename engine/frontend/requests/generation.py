"""A generation is a request for text: reports write its canvas, and the caller reads events.

Events are made as they are read, from the canvas as it then is. So a slow reader gets fewer and
larger ones, and nothing piles up.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from engine.canvas import OPEN
from engine.constraints.compiler import constraint_field, violation
from engine.errors import EngineError
from engine.frontend.requests.local import Host, LocalRequest
from engine.frontend.requests.replies import Append, Event, Reply, Snapshot
from engine.frontend.requests.request import as_engine_error
from engine.messages import Job, ModelInfo, Progress, Round, TokenDetail
from engine.params.fields import SamplingParams
from engine.text.infill import InfillTranscript
from engine.text.prompter import Prompt
from engine.text.reader import Passage, Reader, spell
from engine.text.transcript import Transcript

_NO_PROGRESS = Progress(key=0, offset=0, tokens=(), settled=0, nfe=0, finished=False)


class Generation(LocalRequest[Reply, Progress]):
    job: Job

    def __init__(
        self,
        id_: str,
        host: Host,
        job: Job,
        params: SamplingParams,
        prompt: Prompt,
        info: ModelInfo,
    ) -> None:
        super().__init__(id_, job.key, host)
        self.job, self._params, self._prompt, self._info = job, params, prompt, info
        self._reader = reader = _reader_for(job, params, prompt, info)
        self._transcript = (
            InfillTranscript(reader, prompt.template) if prompt.template else Transcript(reader)
        )
        self._canvas = list(job.template)
        self._details: list[TokenDetail | None] = [None] * len(job.template)
        self._rounds: list[Round] = []
        self._last = _NO_PROGRESS  # the last report that was taken
        self._is_read = True
        self._appended_tokens = self._appended_characters = 0

    def _note(self, report: Progress) -> bool:
        self.left_worker = report.finished
        if self.first_text_at is None and report.settled:
            self.first_text_at = time.monotonic()
        return report.finished or self.job.report_steps

    def _take(self, report: Progress) -> bool:
        place = slice(report.offset, report.offset + len(report.tokens))
        self._canvas[place], self._last = report.tokens, report
        self._rounds += report.rounds
        if report.details:
            self._details[place] = report.details
        if report.finished or self._transcript.has_stopped(self._canvas, report.settled):
            return True
        if self._params.stream and self._is_read:
            self._is_read = False
            with self._changed:
                self._wake()
        return False

    def _activity(self) -> str:
        if not self._info.draft:
            return "running"
        if not self.nfe:
            return "prefill"
        return "drafting" if self._host.is_drafting() else "verifying"

    def _result(self, aborted: bool) -> Reply | EngineError:
        reply, schema = self._reply(aborted), self._params.json_schema
        problem = schema is not None and not aborted and violation(schema, reply.text)
        return EngineError(f"the reply breaks its schema: {problem}") if problem else reply

    def _reply(self, aborted: bool) -> Reply:
        canvas, last = self._canvas, self._last
        answer, now = self._transcript.answer(canvas, last.settled), time.monotonic()
        template = self._prompt.template
        shown = canvas[: last.settled] if aborted and not template else canvas
        decoded = [token for token in shown if token != OPEN]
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
            nfe=last.nfe,
            cached_tokens=last.cached_tokens,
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
            tokens=self._spell(template.size if template else len(answer.ids), is_final=True),
            speculation=_speculation(self._rounds) if self._info.draft else None,
        )

    def _spell(self, length: int, is_final: bool = False) -> list[dict[str, Any]] | None:
        """Give the token details of the canvas's first positions, if they were asked for."""
        if not self.job.token_details:
            return None
        canvas = self._canvas[:length]
        texts = spell(canvas, self._prompt.decode_more)
        if is_final:  # its texts join to the reply's, while a snapshot shows the thinking too
            texts = [
                "" if hide else t
                for t, hide in zip(texts, self._reader.thoughts(canvas), strict=False)
            ]
        return [
            {"text": text, **detail._asdict()}
            if detail
            else {"text": text, "confidence": None, "step": None if text is None else 0}
            for text, detail in zip(texts, self._details, strict=False)
        ]

    def _read(self) -> Sequence[Event]:
        make = self._snapshot if self._params.stream_mode == "denoise" else self._append
        if not self.outcome and not self._is_read:
            try:
                with self._working:
                    self._is_read = True
                    if not self.outcome and not self._is_over:
                        return make(None)
            except Exception as error:
                self.end(as_engine_error(self.id, error))
        if not self.outcome:
            return []
        reply = self.result()
        return [*make(reply), reply] if self._params.stream else [reply]

    def _snapshot(self, reply: Reply | None) -> list[Event]:
        if reply:
            ids, text, nfe, tokens = reply.token_ids, reply.text, reply.nfe, reply.tokens
        else:
            shown = self._transcript.picture(self._canvas)
            ids, text, nfe, tokens = (
                shown.ids,
                shown.text,
                self._last.nfe,
                self._spell(len(shown.ids)),
            )
        start = len(self.job.prompt)
        return [Snapshot(self.id, 0, text, ids, nfe, bool(reply), start, start + len(ids), tokens)]

    def _append(self, reply: Reply | None) -> list[Event]:
        offset = self._appended_tokens
        if reply:
            new = Passage(reply.token_ids[offset:], reply.text[self._appended_characters :])
        else:
            new = self._transcript.next_append(self._canvas, self._last.settled)
        self._appended_tokens += len(new.ids)
        self._appended_characters += len(new.text)
        append = Append(self.id, offset, new.text, new.ids, self._last.nfe, bool(reply))
        return [append] if reply or new.text else []


def _reader_for(job: Job, params: SamplingParams, prompt: Prompt, info: ModelInfo) -> Reader:
    stop_ids = info.stop_ids if prompt.template else job.stop_ids
    runs_on = job.decoding.ignore_eos or constraint_field(params)
    stops = (*job.decoding.stop, *(() if runs_on else info.stop_strings))
    return Reader(
        prompt.decode, info.mask_id or 0, job.max_tokens, stop_ids, stops, info.thought_ids
    )


def _speculation(rounds: Sequence[Round]) -> dict[str, Any]:
    totals = {name: round(sum(getattr(each, name) for each in rounds), 6) for name in Round._fields}
    return {"rounds": len(rounds), **totals, "accepted_lengths": [each.accepted for each in rounds]}
