"""Compute a text's log-likelihood: exactly for a causal model, otherwise by LLaDA's bound.

The bound is the mean, over n from 1 to L, of L / n times the summed logprob of n tokens that are
masked at random. A block-causal model has one such term for each block.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from engine.messages import Estimate, Scored, ScoreJob
from engine.worker.lanes.base import Acceptance, require_finite
from engine.worker.lanes.caching import NoCache
from engine.worker.lanes.guidance import Guidance
from model.spans import Grid, Prediction, Span

_MAX_ROWS = 512  # max rows per pass, so that other requests are not stalled


class Sample(NamedTuple):
    span: Span
    weight: float  # the weight of its summed logprob in the estimate
    pool: int | None  # the group of random samples that it is averaged with; None if not random
    is_blind: bool  # whether none of the tokens that it predicts are visible to it


class ScoreLane:
    batch: list[Sample]  # for the next pass

    def __init__(
        self,
        job: ScoreJob,
        samples_of: Callable[[ScoreJob, list[int]], Iterator[Sample]],
        mask_id: int | None,
    ) -> None:
        self.job = job
        self.key = job.key
        self.samples_of = samples_of
        self.mask_id = mask_id
        self.passes = 0
        self.scored = 0  # continuations that are done
        self.finished = False
        self.cache = NoCache([])
        self.acceptance: Acceptance | None = None
        self._begin_continuation()

    def spans(self, draft_length: int) -> list[Span]:
        spans = [sample.span for sample in self.batch]
        if not self.job.cfg_scale or self.mask_id is None:
            return spans
        guidance = Guidance(self.job.cfg_scale, range(len(self.job.prompt)), self.mask_id)
        return [paired for span in spans for paired in guidance.pair(span)]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Scored]:
        self.passes += 1
        spans_per_sample = len(spans) // len(self.batch)  # 2 with classifier-free guidance
        for sample, predictions in zip(self.batch, results[::spans_per_sample], strict=True):
            require_finite(predictions)
            value = sample.weight * sum(row.logprob for row in predictions)
            self.values.setdefault(sample.pool, []).append(value)
            if sample.is_blind and [row.token for row in predictions] != sample.span.targets:
                self.is_greedy = False
        self.batch = list(islice(self.samples, self.batch_size))
        if self.batch:
            return []
        event = Scored(self.key, self._estimate(), self.passes)
        self.scored += 1
        self.finished = self.scored == len(self.job.continuations)
        if not self.finished:
            self._begin_continuation()
        return [event]

    def _begin_continuation(self) -> None:
        tokens = [*self.job.prompt, *self.job.continuations[self.scored]]
        self.samples = self.samples_of(self.job, tokens)
        self.batch_size = max(1, _MAX_ROWS // len(tokens))
        self.batch = list(islice(self.samples, self.batch_size))
        self.values: dict[int | None, list[float]] = {}
        self.is_greedy = True

    def _estimate(self) -> Estimate:
        pools = [values for pool, values in self.values.items() if pool is not None]
        error = None
        if all(len(values) > 1 for values in pools):
            error = math.sqrt(sum(len(values) * statistics.variance(values) for values in pools))
        return Estimate(sum(map(sum, self.values.values())), error, self.is_greedy)


def causal_samples(job: ScoreJob, tokens: list[int]) -> Iterator[Sample]:
    start = len(job.prompt)
    rows = range(start - 1, len(tokens) - 1)
    span = Span(tokens[:-1], 0, rows, grid=Grid(1), targets=tokens[start:])
    yield Sample(span, weight=1.0, pool=None, is_blind=True)


def masked_samples(
    job: ScoreJob, tokens: list[int], mask_id: int, shift: int, grid: Grid | None
) -> Iterator[Sample]:
    start = len(job.prompt)
    rng = random.Random(job.seed)  # same seed for each continuation, for a fair comparison
    while start < len(tokens):
        stop = min(len(tokens), grid.ceiling(start + 1)) if grid else len(tokens)
        for masked, weight, pool in _maskings(range(start, stop), job.samples, rng):
            canvas = [*tokens[:stop], *job.closing]
            for at in masked:
                canvas[at] = mask_id
            rows = [at - shift for at in masked]
            span = Span(canvas, 0, rows, grid=grid, targets=[tokens[at] for at in masked])
            yield Sample(span, weight, pool, is_blind=len(masked) == stop - start)
        start = stop


def _maskings(
    positions: range, samples: int, rng: random.Random
) -> Iterator[tuple[Sequence[int], float, int | None]]:
    """Yield each sample's masked positions, weight and pool. Some sample masks every position."""
    size = len(positions)
    if 2**size - 1 <= samples:  # few enough subsets to enumerate them all
        for count in range(1, size + 1):
            for masked in combinations(positions, count):
                yield masked, 1 / (count * math.comb(size, count)), None
        return
    shift = rng.random()
    counts = [1 + int((index + shift) * size / samples) for index in range(samples)]
    for count in counts:
        yield sorted(rng.sample(positions, count)), size / count / samples, positions.start
    if size not in counts:
        yield positions, 0.0, None
