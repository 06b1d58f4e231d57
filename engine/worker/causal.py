"""Left-to-right decoding: one token a pass."""

from __future__ import annotations

from collections.abc import Sequence

from engine.messages import Job, Mark, Progress
from engine.worker.history import History
from engine.worker.lane import require_finite
from model.spans import Grid, Prediction, Sampling, Span

_REPORT_EVERY = 32  # tokens, when nobody is watching each one


class CausalLane:
    def __init__(self, job: Job) -> None:
        self.job, self.key = job, job.key
        self.sampling = Sampling(job.temperature, job.top_p, job.top_k, job.seed)
        self.history = History(list(job.prompt), Grid(1), len(job.prompt) + job.max_tokens)
        self.history.settled = len(job.prompt) - 1  # the last is run for its logits
        self.passes = self.reported = 0
        self.marks: list[Mark] = []
        self.finished = False
        self.accepted: int | None = None

    @property
    def cache_tokens(self) -> int:
        return self.history.cache_tokens

    @property
    def at_boundary(self) -> bool:
        return self.history.is_outgrown

    def spans(self, slots: range | None, draft_length: int) -> list[Span]:
        return [self.history.span(slots, [self.history.settled], self.sampling, step=0)]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        job, history, prediction = self.job, self.history, results[0][0]
        require_finite([prediction])
        self.passes += 1
        if history.is_piece(spans[0]):
            history.ran(spans[0])
            return []
        history.tokens.append(prediction.token)
        self.marks.append(Mark(prediction.confidence, self.passes))
        history.settled += 1
        history.ran(spans[0])

        count = len(history.tokens) - len(job.prompt)
        self.finished = prediction.token in job.stop_ids or count in (job.max_tokens, job.max_nfe)
        if not (self.finished or job.report_steps or count % _REPORT_EVERY == 1):
            return []
        offset, self.reported = self.reported, count
        tokens = tuple(history.tokens[len(job.prompt) + offset :])
        return [
            Progress(
                self.key,
                offset,
                tokens,
                self.passes,
                self.finished,
                history.reused or 0,
                tuple(self.marks[offset:]) if job.token_details else (),
            )
        ]
