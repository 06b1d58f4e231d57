"""A constrained lane wraps another lane and enforces a schema, a regex or the request's tools.

The inner lane decodes exactly as it would unconstrained, and its tokens are checked as they settle.
So a valid reply passes through unchanged, in whatever order the model fills its canvas. At the
first invalid token, the lane is rewound and steered. Each step then settles at least the leftmost
open position and returns its logits, so that a replacement token can be chosen.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from engine.constraints.context import TooCostly
from engine.constraints.tracker import Pausable, Tracker, Verdict
from engine.constraints.vocabulary import Vocabulary
from engine.messages import Job, Progress, Round, Step, TokenDetail
from engine.worker.lanes.base import Acceptance, Cache, detail_of
from engine.worker.lanes.causal import REPORT_EVERY, CausalLane
from engine.worker.lanes.diffusion import DiffusionLane
from model.spans import Prediction, Sampling, Span

_CHECK_SECONDS_PER_TICK = 0.003  # so that a slow check does not stall other requests


class ConstrainedLane:
    def __init__(
        self, job: Job, lane: CausalLane | DiffusionLane, vocabulary: Vocabulary, sampling: Sampling
    ) -> None:
        """`lane` must report every step. `sampling` is used to choose replacement tokens."""
        assert job.constraint
        self.job = job
        self.key = job.key
        self.finished = False
        self.acceptance: Acceptance | None = None
        self._lane = lane
        self._sampling = sampling
        self._constraint = job.constraint
        self._tracker = Tracker(job.constraint, vocabulary, job.stop_ids)
        self._checking: Pausable[None] | None = None  # the last step's check, while it is paused
        self._tokens: list[int] = []  # the canvas, as the lane has reported it
        self._details: list[TokenDetail | None] = []
        self._last = Progress(job.key, offset=0, tokens=(), settled=0, nfe=0, finished=False)
        self._is_cut = False
        self._is_whole = False
        # State since this lane's last progress report.
        self._first_changed = 0
        self._rounds: list[Round] = []
        self._steps: list[Step] = []
        self._reported = 0

    @property
    def cache(self) -> Cache:
        return self._lane.cache

    @property
    def ready_lane(self) -> CausalLane | DiffusionLane | None:
        """The inner lane, or None while it waits for a check to finish."""
        return None if self._checking else self._lane

    def spans(self, draft_length: int) -> list[Span]:
        return [] if self._checking else self._lane.spans(draft_length)

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        self.acceptance = None
        if not self._checking:
            reports = self._lane.advance(spans, results)
            self.acceptance = self._lane.acceptance
            if not reports:  # it was a prefill
                return []
            for report in reports:
                self._merge_report(report)
            rows = spans[0].with_logits
            self._checking = self._check(results[0][rows[0]] if rows else None)
        deadline = time.perf_counter() + _CHECK_SECONDS_PER_TICK
        try:
            for _ in self._checking:
                if time.perf_counter() > deadline:
                    return []
        except TooCostly:
            raise ValueError("the schema is too costly to check on this reply") from None
        self._checking = None
        return [self._progress()] if self.finished or self._is_report_due else []

    @property
    def _token_limit(self) -> int:
        """The reply's token limit. An empty reasoning block does not count against it."""
        constraint = self._constraint
        first_mark = constraint.marks.get(self._tracker.tokens[0]) if self._tracker.tokens else None
        has_thought = constraint.thought and first_mark == constraint.thought.opener
        return self.job.max_tokens - (0 if has_thought else constraint.empty_thought_tokens)

    @property
    def _is_report_due(self) -> bool:
        since = len(self._tracker.tokens) - self._reported
        return self.job.report_steps or since >= (REPORT_EVERY if self._reported else 1)

    def _merge_report(self, report: Progress) -> None:
        """Merge a report from the inner lane, skipping tokens that are already accepted.

        The inner lane repeats settled tokens, but lacks the details of the replacements chosen
        here.
        """
        first = max(report.offset, len(self._tracker.tokens))
        details = report.details or [None] * len(report.tokens)
        skipped = first - report.offset
        self._write(first, report.tokens[skipped:], details[skipped:])
        self._rounds += report.rounds
        self._steps += report.steps
        self._last = report

    def _write(self, at: int, tokens: Sequence[int], details: Sequence[TokenDetail | None]) -> None:
        self._tokens[at:] = tokens
        self._details[at:] = details
        self._first_changed = min(self._first_changed, at)

    def _check(self, first: Prediction | None) -> Pausable[None]:
        """Check the newly settled tokens. `first` has the logits for the first of them."""
        tracker = self._tracker
        start = len(tracker.tokens)
        verdict = yield from tracker.follow(self._tokens[start : min(self._last.settled, 1)])
        if verdict is Verdict.ACCEPTED:  # the token limit depends on the first token
            settled = min(self._last.settled, self._token_limit)
            verdict = yield from tracker.follow(self._tokens[len(tracker.tokens) : settled])
        if (
            verdict is Verdict.ACCEPTED
            and tracker.is_steered
            and (yield from tracker.ending()) is None
        ):
            verdict = Verdict.REJECTED
        if verdict is Verdict.REJECTED:
            verdict = yield from self._steer(first, start)
        self._lane.is_steered = tracker.is_steered
        if (
            verdict is not Verdict.ACCEPTED
            or self._lane.finished
            or len(tracker.tokens) >= self._token_limit
        ):
            yield from self._finish(verdict)
        elif self._is_report_due:
            yield from tracker.advance_safe(self._token_limit)

    def _steer(self, first: Prediction | None, position: int) -> Pausable[Verdict]:
        """Roll back to the last point from which the reply can be completed.

        If that point is `position`, whose logits are in `first`, also choose a replacement token.
        """
        from engine.worker.lanes.steering import choose_token  # the mock runs without NumPy

        tracker = self._tracker
        ending = yield from tracker.rewind_to_ending()
        kept = len(tracker.tokens)
        rejected = self._tokens[kept]
        replaced = self._details[kept]
        self._write(kept, (), ())
        if ending is None:
            return Verdict.REJECTED
        if tracker.state.is_final:
            return Verdict.STOPPED
        tracker.begin_steering()
        if first is None or first.logits is None or kept != position:
            self._lane.rewind(kept, [])
            return Verdict.ACCEPTED
        token = yield from choose_token(tracker, rejected, first.logits, self._sampling, ending)
        if token is None:
            return Verdict.REJECTED
        detail = replaced and detail_of(token, first, replaced.step, self.job.top_logprobs)
        self._write(kept, [token], [detail])
        self._lane.rewind(kept, [token])
        return (yield from tracker.follow([token]))

    def _finish(self, verdict: Verdict) -> Pausable[None]:
        tracker = self._tracker
        self._is_cut = not tracker.state.is_complete
        self._is_whole = verdict in (Verdict.STOPPED, Verdict.SURPLUS) or tracker.state.is_final
        if self._is_cut and self._constraint.is_closable:
            ending = yield from tracker.rewind_to_ending_that_fits(self._token_limit)
            detail = TokenDetail(confidence=0.0, step=self._last.nfe)
            self._write(len(tracker.tokens), ending, [detail] * len(ending))
            tracker.safe = len(self._tokens)
        elif verdict is Verdict.STOPPED and len(self._tokens) > len(tracker.tokens):
            tracker.safe = len(tracker.tokens) + 1  # include the stop token
        else:
            self._write(len(tracker.tokens), (), ())
            tracker.safe = len(tracker.tokens)
        self.finished = True

    def _progress(self) -> Progress:
        first = self._first_changed
        progress = replace(
            self._last,
            offset=first,
            tokens=tuple(self._tokens[first:]),
            details=tuple(self._details[first:]) if self.job.token_details else (),
            settled=self._tracker.safe,
            finished=self.finished,
            rounds=tuple(self._rounds),
            steps=tuple(self._steps),
            is_whole=self._is_whole,
            is_cut=self._is_cut,
        )
        self._first_changed = len(self._tokens)
        self._rounds = []
        self._steps = []
        self._reported = len(self._tracker.tokens)
        return progress
