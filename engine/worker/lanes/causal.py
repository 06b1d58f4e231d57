"""Left-to-right decoding: one token a pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from engine.messages import Job, Progress, Round, TokenDetail
from engine.worker.history import History
from engine.worker.lanes.base import Verdict, require_finite
from model.spans import Grid, Prediction, Sampling, Span

_REPORT_EVERY = 32  # tokens, when nobody is watching each one


class CausalLane:
    def __init__(self, job: Job) -> None:
        self.job, self.key = job, job.key
        self.sampling = Sampling(
            job.decoding.temperature, job.decoding.top_p, job.decoding.top_k, job.decoding.seed
        )
        self.history = History(list(job.prompt), Grid(1), len(job.prompt) + job.max_tokens)
        self.history.settled = len(job.prompt) - 1  # the last is run for its logits
        self.left = min(job.max_tokens, job.decoding.max_nfe or job.max_tokens)
        self.state = job.automaton.start if job.automaton else 0
        self.passes = self.reported = 0
        self.marks: list[TokenDetail] = []  # this and `rounds` since the last report
        self.rounds: list[Round] = []
        self.finished = False
        self.verdict: Verdict | None = None

    @property
    def cache_tokens(self) -> int:
        return self.history.cache_tokens

    @property
    def at_boundary(self) -> bool:
        return self.history.is_outgrown

    def spans(self, slots: range | None, draft_length: int) -> list[Span]:
        span = self.history.span(slots, [self.history.settled], self.sampling, step=0)
        if self.job.automaton:
            span = replace(span, guide=self.job.automaton.for_rows(self.state, (), self.left))
        return [span]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        self.passes, self.verdict = self.passes + 1, None
        if not self.history.is_piece(spans[0]):
            self._take(results[0])
        self.history.ran(spans[0])  # which leaves out the K/V of whatever was not taken
        is_due = len(self.marks) >= (_REPORT_EVERY if self.reported else 1)
        return (
            [self._progress()]
            if self.marks and (self.finished or self.job.report_steps or is_due)
            else []
        )

    def _take(self, predictions: Sequence[Prediction]) -> None:
        self._commit(predictions[0])

    def _commit(self, prediction: Prediction) -> None:
        require_finite([prediction])
        self.history.tokens.append(prediction.token)
        self.history.settled += 1
        self.marks.append(TokenDetail(prediction.confidence, self.passes))
        self.left -= 1
        if self.job.automaton:
            self.state = self.job.automaton.walk(self.state, [prediction.token])
        self.finished = prediction.token in self.job.stop_ids or not self.left

    def _progress(self) -> Progress:
        offset, tokens = self.reported, tuple(self.history.tokens[-len(self.marks) :])
        marks, rounds = tuple(self.marks) if self.job.token_details else (), tuple(self.rounds)
        self.reported, self.marks, self.rounds = offset + len(tokens), [], []
        reused = self.history.reused or 0
        return Progress(
            self.key,
            offset,
            tokens,
            self.reported,
            self.passes,
            self.finished,
            reused,
            marks,
            rounds,
        )
