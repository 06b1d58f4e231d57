"""A generation is a request for text: reports write its canvas, and the caller reads events.

Events are made as they are read, from the canvas as it then is. So a slow reader gets fewer and
larger ones, and nothing piles up.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.canvas import OPEN
from engine.constraints.admission import is_valid
from engine.errors import EngineError
from engine.frontend.requests.admission import stop_ids
from engine.frontend.requests.details import Details
from engine.frontend.requests.local import Host, LocalRequest
from engine.frontend.requests.replies import Append, Event, Reply, Sent, Snapshot, appends_of
from engine.frontend.requests.request import as_engine_error
from engine.messages import Job, ModelInfo, Progress, Round, TokenDetail
from engine.params.fields import SamplingParams
from engine.text.infill import InfillTranscript
from engine.text.prompter import Prompt
from engine.text.reader import Reader
from engine.text.transcript import Transcript
from engine.text.turn import Call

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
        self._reader = _reader_for(job, params, prompt, info)
        self._lay_out()
        self._rounds: list[Round] = []
        self._last = _NO_PROGRESS  # the last report that was taken
        self._is_read = True
        self._sent = Sent()
        self._call_ids: list[str] = []
        self.prompt_tokens = len(job.prompt)

    def _lay_out(self) -> None:
        reader, template = self._reader, self._prompt.template
        self._transcript = InfillTranscript(reader, template) if template else Transcript(reader)
        self._canvas = list(template.ids if template else ())
        self._details: list[TokenDetail | None] = [None] * len(self._canvas)
        self._first_changed = 0  # since the last snapshot of changes
        self._shown_texts: list[str | None] = []  # by position, in those snapshots
        self._speller = Details(self._prompt, self.job.top_logprobs is not None, is_parsed=True)

    def _note(self, report: Progress) -> bool:
        self.left_worker = report.finished
        if self.first_text_at is None and report.settled:
            self.first_text_at = time.monotonic()
        return report.finished or self.job.report_steps

    def _take(self, report: Progress) -> bool:
        if report.gap_sizes and (template := self._prompt.template) and template.unsized:
            self._prompt = replace(self._prompt, template=template.resized(report.gap_sizes))
            self._lay_out()
        stop = None if self.job.constraint else report.offset + len(report.tokens)
        place = slice(report.offset, stop)
        self._canvas[place], self._last = report.tokens, report
        self._first_changed = min(self._first_changed, report.offset)
        self._rounds += report.rounds
        if report.details or self.job.constraint:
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
        reply = self._reply(aborted)
        schema = self.job.constraint and self.job.constraint.schema
        if schema and not aborted and not reply.tool_calls and not is_valid(schema, reply.text):
            return EngineError("the reply breaks its schema")
        return reply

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
        # A constraint may be complete with no room for a stop token, and the mock's always is.
        is_held = self._params.constraint_field or self._params.is_forced
        is_whole = answer.stopped or last.is_whole or (is_held and self.job.script)
        ending = "stop" if is_whole and not last.is_cut else "length"
        return Reply(
            id=self.id,
            model=self._info.name,
            text=answer.text,
            token_ids=answer.ids,
            full_text=self._prompt.decode(decoded, specials=True),
            full_token_ids=decoded,
            nfe=last.nfe,
            cached_tokens=last.cached_tokens,
            finish_reason="abort" if aborted else ending,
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
            params=self.job.decoding.echo,
            fills=answer.fills,
            tokens=self._spell(template.size if template else len(answer.ids), is_final=True),
            speculation=_speculation(self._rounds) if self._info.draft else None,
            reasoning=answer.reasoning or None,
            reasoning_tokens=self._reader.count_reasoning(answer.ids) if answer.reasoning else 0,
            tool_calls=self._named(answer.calls, 0),
            stop_reason=answer.stop_string,
            segments=self._transcript.segments(canvas, answer),
        )

    def _named(self, calls: Sequence[Call], first: int) -> list[dict[str, str]] | None:
        """A call has the same id in an append as in the reply."""
        ids = self._call_ids
        ids += [f"call_{secrets.token_hex(12)}" for _ in range(len(ids), first + len(calls))]
        return [{"id": ids[n], **call._asdict()} for n, call in enumerate(calls, first)] or None

    def _spell(self, length: int, is_final: bool = False) -> list[dict[str, Any]] | None:
        """Give the token details of the canvas's first positions, if they were asked for."""
        if not self.job.token_details:
            return None
        # A reply's texts join to its own, while a snapshot shows the thinking too.
        speller = Details(self._prompt, self.job.top_logprobs is not None, is_parsed=is_final)
        return speller.of(self._canvas[:length], self._details[:length], is_final)

    def _read(self) -> Sequence[Event]:
        makers = {"denoise": self._snapshot, "denoise_changes": self._changes}
        make = makers.get(str(self._params.stream_mode), self._append)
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
            ids = shown.ids
            text = shown.text
            nfe = self._last.nfe
            tokens = self._spell(len(shown.ids))
        start = len(self.job.prompt)
        return [Snapshot(self.id, 0, text, ids, nfe, bool(reply), start, start + len(ids), tokens)]

    def _changes(self, reply: Reply | None) -> list[Event]:
        """Give a snapshot that begins at the first character that may have changed."""
        if reply:
            return self._snapshot(reply)
        decode = self._prompt.decode_more
        first = min(self._first_changed, len(self._shown_texts))
        while first and self._shown_texts[first - 1] == "" and decode([self._canvas[first - 1]]):
            first -= 1
        stop = self.job.max_tokens
        speller = Details(self._prompt, self.job.top_logprobs is not None, is_parsed=False)
        tokens = speller.of(self._canvas[first:stop], self._details[first:stop], is_last=False)
        self._shown_texts[first:] = [each["text"] for each in tokens]
        self._first_changed = len(self._canvas)
        shown = replace(self._reader, decode=decode).picture(self._canvas[first:stop])
        start = len(self.job.prompt) + first
        snapshot = Snapshot(
            id=self.id,
            token_offset=first,
            text=shown.text,
            token_ids=shown.ids,
            nfe=self._last.nfe,
            finished=False,
            absolute_start=start,
            absolute_end=start + len(shown.ids),
            tokens=tokens if self.job.token_details else None,
        )
        return [snapshot]

    def _append(self, reply: Reply | None) -> list[Event]:
        if reply:
            return [*appends_of(reply, self._sent)]
        appends: list[Event] = []
        for new in self._transcript.next_appends(self._canvas, self._last.settled):
            offset = self._sent.tokens
            details = self._details[offset : offset + len(new.ids)]
            append = Append(
                id=self.id,
                token_offset=offset,
                text=new.text,
                token_ids=new.ids,
                nfe=self._last.nfe,
                finished=False,
                reasoning=new.reasoning or None,
                tool_calls=self._named(new.calls, self._sent.call),
                tokens=self._speller.of(new.ids, details, False)
                if self.job.token_details
                else None,
            )
            self._sent.add(append)
            appends.append(append)
        return appends


def _reader_for(job: Job, params: SamplingParams, prompt: Prompt, info: ModelInfo) -> Reader:
    runs_on = job.decoding.ignore_eos or params.constraint_field
    return Reader(
        prompt.decode,
        info.mask_id or 0,
        job.max_tokens,
        stop_ids(job.decoding, prompt, info),
        (*job.decoding.stop, *(() if runs_on else info.stop_strings)),
        prompt.turn,
        prompt.marks or {},
        prompt.decode_more,
    )


def _speculation(rounds: Sequence[Round]) -> dict[str, Any]:
    totals = {name: round(sum(getattr(each, name) for each in rounds), 6) for name in Round._fields}
    return {"rounds": len(rounds), **totals, "accepted_lengths": [each.accepted for each in rounds]}
