"""A text generation request: the worker's reports update its canvas, and the caller reads events.

Events are built lazily, from the canvas as it is when they are read. A slow reader therefore gets
fewer, larger events, and nothing piles up.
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
from engine.frontend.requests.details import TokenDetailsBuilder
from engine.frontend.requests.local import Host, LocalRequest
from engine.frontend.requests.replies import (
    Append,
    Event,
    Reply,
    Sent,
    Snapshot,
    split_into_appends,
)
from engine.frontend.requests.request import as_engine_error
from engine.frontend.requests.trajectory import Trajectory
from engine.messages import GapSize, Job, ModelInfo, Progress, Round, TokenDetail
from engine.params.fields import SamplingParams
from engine.text.detokenizer import Detokenizer
from engine.text.fill.transcript import FillTranscript
from engine.text.infill import InfillTranscript
from engine.text.prompter import Prompt
from engine.text.transcript import Transcript
from engine.text.turn import ToolCall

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
        self.job = job
        self._params = params
        self._prompt = prompt
        self._info = info
        self._detokenizer = _make_detokenizer(job, params, prompt, info)
        self._reset_canvas()
        self._rounds: list[Round] = []
        self._last_report = _NO_PROGRESS  # the last report that was applied
        self._is_read = True
        self._sent = Sent()
        self._call_ids: list[str] = []
        self._trajectory = Trajectory(prompt.decode_more) if job.trajectory else None
        self.prompt_tokens = len(job.prompt)

    def _reset_canvas(self) -> None:
        template = self._prompt.template
        self._transcript = _make_transcript(self._detokenizer, self._prompt)
        self._canvas = list(template.ids if template else ())
        self._details: list[TokenDetail | None] = [None] * len(self._canvas)
        self._first_changed = 0  # the first position changed since the last `denoise_changes` event
        self._shown_texts: list[str | None] = []  # each position's text in those events
        self._append_details = TokenDetailsBuilder(
            self._prompt, self.job.top_logprobs is not None, is_parsed=True
        )

    def _on_arrival(self, report: Progress) -> bool:
        self.left_worker = report.finished
        if self.first_text_at is None and report.settled:
            self.first_text_at = time.monotonic()
        return report.finished or self.job.report_steps

    def _apply(self, report: Progress) -> bool:
        if report.gap_sizes and (template := self._prompt.template) and template.unsized:
            self._prompt = replace(self._prompt, template=template.resized(report.gap_sizes))
            self._reset_canvas()
        stop = None if self.job.constraint else report.offset + len(report.tokens)
        place = slice(report.offset, stop)
        self._canvas[place] = report.tokens
        self._last_report = report
        self._first_changed = min(self._first_changed, report.offset)
        self._rounds += report.rounds
        if self._trajectory:
            self._trajectory.extend(report.steps)
        if report.details or self.job.constraint:
            self._details[place] = report.details
        if report.finished or self._transcript.has_stopped(self._canvas, report.settled):
            return True
        if self._params.stream and self._is_read:
            self._is_read = False
            with self._changed:
                self._wake()
        return False

    def _running_status(self) -> str:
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
        canvas = self._canvas
        last = self._last_report
        answer = self._transcript.answer(canvas, last.settled)
        now = time.monotonic()
        template = self._prompt.template
        shown = canvas[: last.settled] if aborted and not template else canvas
        decoded = [token for token in shown if token != OPEN]
        usage = self._usage(len(answer.ids))
        started_at = self.started_at or now
        seconds = now - started_at
        speed = usage["completion_tokens"] / seconds if seconds else 0.0
        finish_reason = "stop" if self._is_complete(answer.stopped) else "length"
        return Reply(
            id=self.id,
            model=self._info.name,
            text=answer.text,
            token_ids=answer.ids,
            full_text=self._prompt.decode(decoded, specials=True),
            full_token_ids=decoded,
            nfe=last.nfe,
            cached_tokens=last.cached_tokens,
            finish_reason="abort" if aborted else finish_reason,
            usage=usage,
            timings={
                "queue_s": round(started_at - self.submitted_at, 6),
                "first_token_s": round(max(0, (self.first_text_at or now) - started_at), 6),
                "generate_s": round(seconds, 6),
                "tokens_per_second": round(speed, 2),
            },
            params=self.job.decoding.echo,
            fills=answer.fills,
            tokens=self._token_details(
                template.size if template else len(answer.ids), is_final=True
            ),
            speculation=_speculation(self._rounds) if self._info.draft else None,
            reasoning=answer.reasoning or None,
            reasoning_tokens=self._detokenizer.count_reasoning(answer.ids)
            if answer.reasoning
            else 0,
            tool_calls=self._calls_with_ids(answer.calls, first=0),
            stop_reason=answer.stop_string,
            segments=self._transcript.segments(canvas, answer),
            trajectory=self._trajectory.as_json() if self._trajectory else None,
            truncated=self._prompt.fill.is_truncated if self._prompt.fill else None,
        )

    def _is_complete(self, has_stopped: bool) -> bool:
        last = self._last_report
        if self._prompt.fill and self._prompt.fill.gap:  # a gap needs no stop token
            is_filled = last.settled == self._gap_size.tokens and not self._gap_size.is_cut
            return has_stopped or is_filled
        # A constrained reply can be complete with no room for a stop token. The mock's constrained
        # replies are always complete.
        is_constrained = self._params.constraint_field or self._params.is_forced
        is_complete = has_stopped or last.is_whole or (is_constrained and self.job.script)
        return bool(is_complete) and not last.is_cut

    @property
    def _gap_size(self) -> GapSize:
        if sizes := self._last_report.gap_sizes:
            return sizes[0]
        tokens = self.job.template.count(OPEN)
        return GapSize(tokens, is_cut=tokens < (self._params.gap_tokens or 0))

    def _usage(self, answer_tokens: int) -> dict[str, int]:
        template = self._prompt.template
        prompt_tokens = len(self.job.prompt)
        completion_tokens = answer_tokens
        if template:  # its given text is part of the answer
            prompt_tokens += template.given
            completion_tokens -= template.given
        else:  # a fill's suffix, if it has a gap
            prompt_tokens += len(self.job.template) - self.job.template.count(OPEN)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        if self._params.prediction is not None:
            predicted = len(self.job.prediction)
            accepted = min(self._last_report.predicted_tokens, predicted, completion_tokens)
            usage["accepted_prediction_tokens"] = accepted
            usage["rejected_prediction_tokens"] = predicted - accepted
        return usage

    def _calls_with_ids(self, calls: Sequence[ToolCall], first: int) -> list[dict[str, str]] | None:
        """Return the calls as JSON with ids. A call has the same id in an append and the reply."""
        ids = self._call_ids
        ids += [f"call_{secrets.token_hex(12)}" for _ in range(len(ids), first + len(calls))]
        return [{"id": ids[n], **call._asdict()} for n, call in enumerate(calls, first)] or None

    def _token_details(self, length: int, is_final: bool = False) -> list[dict[str, Any]] | None:
        """Return the token details of the first `length` positions, if they were requested."""
        if not self.job.token_details:
            return None
        # In the final reply, the tokens' texts concatenate to its `text`. A snapshot shows the
        # reasoning too.
        builder = TokenDetailsBuilder(
            self._prompt, self.job.top_logprobs is not None, is_parsed=is_final
        )
        return builder.build(self._canvas[:length], self._details[:length], is_final)

    def _read(self) -> Sequence[Event]:
        builders = {"denoise": self._snapshot, "denoise_changes": self._snapshot_of_changes}
        build_events = builders.get(str(self._params.stream_mode), self._append)
        if not self.outcome and not self._is_read:
            try:
                with self._state_lock:
                    self._is_read = True
                    if not self.outcome and not self._is_over:
                        return build_events(None)
            except Exception as error:
                self.end(as_engine_error(self.id, error))
        if not self.outcome:
            return []
        reply = self.result()
        return [*build_events(reply), reply] if self._params.stream else [reply]

    def _snapshot(self, reply: Reply | None) -> list[Event]:
        if reply:
            ids = reply.token_ids
            text = reply.text
            nfe = reply.nfe
            tokens = reply.tokens
        else:
            shown = self._transcript.render_snapshot(self._canvas)
            ids = shown.ids
            text = shown.text
            nfe = self._last_report.nfe
            tokens = self._token_details(len(shown.ids))
        start = len(self.job.prompt)
        snapshot = Snapshot(
            id=self.id,
            token_offset=0,
            text=text,
            token_ids=ids,
            nfe=nfe,
            finished=bool(reply),
            absolute_start=start,
            absolute_end=start + len(ids),
            tokens=tokens,
        )
        return [snapshot]

    def _snapshot_of_changes(self, reply: Reply | None) -> list[Event]:
        """Return a snapshot that begins at the first character that may have changed."""
        if reply:
            return self._snapshot(reply)
        decode = self._prompt.decode_more
        first = min(self._first_changed, len(self._shown_texts))
        while first and self._shown_texts[first - 1] == "" and decode([self._canvas[first - 1]]):
            first -= 1
        stop = self.job.max_tokens
        builder = TokenDetailsBuilder(
            self._prompt, self.job.top_logprobs is not None, is_parsed=False
        )
        tokens = builder.build(self._canvas[first:stop], self._details[first:stop], is_last=False)
        self._shown_texts[first:] = [token["text"] for token in tokens]
        self._first_changed = len(self._canvas)
        shown = replace(self._detokenizer, decode=decode).render_snapshot(self._canvas[first:stop])
        start = len(self.job.prompt) + first
        snapshot = Snapshot(
            id=self.id,
            token_offset=first,
            text=shown.text,
            token_ids=shown.ids,
            nfe=self._last_report.nfe,
            finished=False,
            absolute_start=start,
            absolute_end=start + len(shown.ids),
            tokens=tokens if self.job.token_details else None,
        )
        return [snapshot]

    def _append(self, reply: Reply | None) -> list[Event]:
        if reply:
            return [*split_into_appends(reply, self._sent)]
        appends: list[Event] = []
        for new in self._transcript.next_appends(self._canvas, self._last_report.settled):
            offset = self._sent.tokens
            tokens = None
            if self.job.token_details:
                details = self._details[offset : offset + len(new.ids)]
                tokens = self._append_details.build(new.ids, details, is_last=False)
            append = Append(
                id=self.id,
                token_offset=offset,
                text=new.text,
                token_ids=new.ids,
                nfe=self._last_report.nfe,
                finished=False,
                reasoning=new.reasoning or None,
                tool_calls=self._calls_with_ids(new.calls, self._sent.call),
                tokens=tokens,
            )
            self._sent.add(append)
            appends.append(append)
        return appends


def _make_detokenizer(
    job: Job, params: SamplingParams, prompt: Prompt, info: ModelInfo
) -> Detokenizer:
    ignores_model_stops = job.decoding.ignore_eos or params.constraint_field
    model_stops = () if ignores_model_stops else info.stop_strings
    return Detokenizer(
        decode=prompt.decode,
        mask_id=info.mask_id or 0,
        max_tokens=job.max_tokens,
        stop_ids=stop_ids(job.decoding, prompt, info),
        stop_strings=(*job.decoding.stop, *model_stops),
        turn=prompt.turn,
        marks=prompt.marks or {},
        decode_more=prompt.decode_more,
    )


def _make_transcript(
    detokenizer: Detokenizer, prompt: Prompt
) -> Transcript | InfillTranscript | FillTranscript:
    if prompt.fill:
        return FillTranscript(detokenizer, prompt.fill.ending)
    if prompt.template:
        return InfillTranscript(detokenizer, prompt.template)
    return Transcript(detokenizer)


def _speculation(rounds: Sequence[Round]) -> dict[str, Any]:
    totals = {
        name: round(sum(getattr(round_, name) for round_ in rounds), 6) for name in Round._fields
    }
    return {
        "rounds": len(rounds),
        **totals,
        "accepted_lengths": [round_.accepted for round_ in rounds],
    }
