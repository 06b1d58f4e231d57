"""A constrained lane holds another lane to a schema, a regex or the tools of its request.

That lane decodes just as it would alone, and its tokens are checked as they settle. So a valid
reply comes through unchanged, however the model fills its canvas. At the first token that cannot
stand, the lane is rewound and steered: each step then settles at least the leftmost open position,
and brings the logits from which another token can be chosen for it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from engine.constraints.context import TooCostly
from engine.constraints.tracker import Pausable, Tracker, Verdict
from engine.constraints.vocabulary import Vocabulary
from engine.messages import Job, Progress, Round, TokenDetail
from engine.worker.lanes.base import Acceptance, Cache
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.diffusion import DiffusionLane
from model.spans import Prediction, Sampling, Span

_SECONDS_IN_A_TICK = 0.003  # of checking, after which other requests get their next pass
_REPORT_EVERY = 32  # tokens, when nobody is watching each one


class ConstrainedLane:
    def __init__(
        self, job: Job, lane: CausalLane | DiffusionLane, vocabulary: Vocabulary, sampling: Sampling
    ) -> None:
        """`lane` reports every step. `sampling` is for the tokens that we choose."""
        assert job.constraint
        self.job = job
        self.key = job.key
        self.finished = False
        self.acceptance: Acceptance | None = None
        self._lane = lane
        self._sampling = sampling
        self._constraint = job.constraint
        self._tracker = Tracker(job.constraint, vocabulary, job.stop_ids)
        self._checking: Pausable[None] | None = None  # what is left of the last step's check
        self._tokens: list[int] = []  # the canvas, as the lane has reported it
        self._details: list[TokenDetail | None] = []
        self._last = Progress(job.key, offset=0, tokens=(), settled=0, nfe=0, finished=False)
        self._is_cut = False
        self._is_whole = False
        # These three are since our own last report.
        self._first_changed = 0
        self._rounds: list[Round] = []
        self._reported = 0

    @property
    def cache(self) -> Cache:
        return self._lane.cache

    @property
    def ready_lane(self) -> CausalLane | DiffusionLane | None:
        """The lane inside, unless it must wait for a check."""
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
                self._take(report)
            row = spans[0].logits_row
            self._checking = self._check(None if row is None else results[0][row])
        deadline = time.perf_counter() + _SECONDS_IN_A_TICK
        try:
            for _ in self._checking:
                if time.perf_counter() > deadline:
                    return []
        except TooCostly:
            raise ValueError("the schema is too costly to check on this reply") from None
        self._checking = None
        return [self._progress()] if self.finished or self._is_report_due else []

    @property
    def _room(self) -> int:
        """The most tokens that the reply may have. An empty thought does not count."""
        constraint = self._constraint
        first_mark = constraint.marks.get(self._tracker.tokens[0]) if self._tracker.tokens else None
        has_thought = constraint.thought and first_mark == constraint.thought.opener
        return self.job.max_tokens - (0 if has_thought else constraint.empty_thought_tokens)

    @property
    def _is_report_due(self) -> bool:
        since = len(self._tracker.tokens) - self._reported
        return self.job.report_steps or since >= (_REPORT_EVERY if self._reported else 1)

    def _take(self, report: Progress) -> None:
        """The lane repeats tokens that are settled, but not the details of those that we chose."""
        first = max(report.offset, len(self._tracker.tokens))
        details = report.details or [None] * len(report.tokens)
        self._write(first, report.tokens[first - report.offset :], details[first - report.offset :])
        self._rounds += report.rounds
        self._last = report

    def _write(self, at: int, tokens: Sequence[int], details: Sequence[TokenDetail | None]) -> None:
        self._tokens[at:] = tokens
        self._details[at:] = details
        self._first_changed = min(self._first_changed, at)

    def _check(self, first: Prediction | None) -> Pausable[None]:
        """`first` has the logits of the first position that this step has settled."""
        tracker = self._tracker
        start = len(tracker.tokens)
        verdict = yield from tracker.follow(self._tokens[start : min(self._last.settled, 1)])
        if verdict is Verdict.ACCEPTED:  # the first token has decided the room
            settled = min(self._last.settled, self._room)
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
            or len(tracker.tokens) >= self._room
        ):
            yield from self._finish(verdict)
        elif self._is_report_due:
            yield from tracker.advance_safe(self._room)

    def _steer(self, first: Prediction | None, position: int) -> Pausable[Verdict]:
        """Go back. If that is to the `position` whose logits `first` has, choose a token there."""
        from engine.worker.lanes.steering import choose_token  # the mock runs without NumPy

        tracker = self._tracker
        ending = yield from tracker.back_to_an_ending()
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
        self._write(kept, [token], [replaced and _detail_of(token, first, replaced)])
        self._lane.rewind(kept, [token])
        return (yield from tracker.follow([token]))

    def _finish(self, verdict: Verdict) -> Pausable[None]:
        tracker = self._tracker
        self._is_cut = not tracker.state.is_complete
        self._is_whole = verdict in (Verdict.STOPPED, Verdict.SURPLUS) or tracker.state.is_final
        if self._is_cut and self._constraint.is_closable:
            ending = yield from tracker.back_to_an_ending_that_fits(self._room)
            detail = TokenDetail(confidence=0.0, step=self._last.nfe)
            self._write(len(tracker.tokens), ending, [detail] * len(ending))
            tracker.safe = len(self._tokens)
        elif verdict is Verdict.STOPPED and len(self._tokens) > len(tracker.tokens):
            tracker.safe = len(tracker.tokens) + 1  # with its stop token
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
            is_whole=self._is_whole,
            is_cut=self._is_cut,
        )
        self._first_changed = len(self._tokens)
        self._rounds = []
        self._reported = len(self._tracker.tokens)
        return progress


def _detail_of(token: int, prediction: Prediction, replaced: TokenDetail) -> TokenDetail:
    import numpy as np

    assert prediction.logits is not None
    logprob = float(prediction.logits[token] - np.logaddexp.reduce(prediction.logits))
    logprob = dict(replaced.top_logprobs).get(token, max(logprob, -9999.0))
    return replaced._replace(confidence=math.exp(logprob), logprob=logprob)
