"""A score lane gives a text's log-likelihood: exactly for a causal model, else LLaDA's bound.

The bound is the mean, over n from 1 to L, of L / n times the summed log-probability of n tokens
that are masked at random. A block-causal model has one such term for each block.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from engine.messages import Estimate, Scored, ScoreJob
from engine.worker.lanes.base import Acceptance, require_finite
from engine.worker.lanes.caching import NoCache
from engine.worker.lanes.guidance import Guidance
from model.families.family import Family
from model.spans import Grid, Prediction, Span

_ROWS = 512  # in one pass, so that other requests keep moving


class Sample(NamedTuple):
    span: Span
    weight: float  # of its summed log-probability in the estimate
    pool: int | None  # the random samples whose mean it is part of; None if it is no draw
    is_blind: bool  # whether it predicts its tokens without seeing any of them


class ScoreLane:
    batch: list[Sample]  # for the next pass

    def __init__(self, job: ScoreJob, mask_id: int | None, family: Family) -> None:
        self.job, self.key, self.mask_id, self.family = job, job.key, mask_id, family
        self.passes = self.scored = 0
        self.finished, self.cache = False, NoCache([])
        self.acceptance: Acceptance | None = None
        self._begin_continuation()

    def spans(self, draft_length: int) -> list[Span]:
        spans = [sample.span for sample in self.batch]
        if not self.job.cfg_scale or self.mask_id is None:
            return spans
        guidance = Guidance(self.job.cfg_scale, range(len(self.job.prompt)), self.mask_id)
        return [each for span in spans for each in guidance.pair(span)]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Scored]:
        self.passes += 1
        for sample, predictions in zip(
            self.batch, results[:: len(spans) // len(self.batch)], strict=True
        ):
            require_finite(predictions)
            value = sample.weight * sum(each.logprob for each in predictions)
            self.values.setdefault(sample.pool, []).append(value)
            if sample.is_blind and [each.token for each in predictions] != sample.span.targets:
                self.is_greedy = False
        self.batch = list(islice(self.samples, self.at_once))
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
        self.samples, self.at_once = self._samples(tokens), max(1, _ROWS // len(tokens))
        self.batch = list(islice(self.samples, self.at_once))
        self.values: dict[int | None, list[float]] = {}
        self.is_greedy = True

    def _samples(self, tokens: list[int]) -> Iterator[Sample]:
        job, family, start = self.job, self.family, len(self.job.prompt)
        if family.method in ("causal", "causal_diffusion"):
            rows = range(start - 1, len(tokens) - 1)
            span = Span(tokens[:-1], 0, rows, grid=Grid(1), targets=tokens[start:])
            yield Sample(span, 1.0, None, True)
            return
        assert self.mask_id is not None
        grid = family.grid(start, job.block_length) if family.method == "block_diffusion" else None
        draws = random.Random(job.seed)  # the same for each continuation, so that they compare well
        while start < len(tokens):
            stop = min(len(tokens), grid.ceiling(start + 1)) if grid else len(tokens)
            for masked, weight, pool in _maskings(range(start, stop), job.samples, draws):
                canvas = [*tokens[:stop], *job.closing]
                for at in masked:
                    canvas[at] = self.mask_id
                wanted = [at - family.shifted for at in masked]
                span = Span(canvas, 0, wanted, grid=grid, targets=[tokens[at] for at in masked])
                yield Sample(span, weight, pool, len(masked) == stop - start)
            start = stop

    def _estimate(self) -> Estimate:
        pools = [values for pool, values in self.values.items() if pool is not None]
        error = None
        if all(len(values) > 1 for values in pools):
            error = math.sqrt(sum(len(values) * statistics.variance(values) for values in pools))
        return Estimate(sum(map(sum, self.values.values())), error, self.is_greedy)


def _maskings(
    positions: range, samples: int, draws: random.Random
) -> Iterator[tuple[Sequence[int], float, int | None]]:
    """Give each sample's masked positions, weight and pool. One sample masks them all."""
    size = len(positions)
    if 2**size - 1 <= samples:  # few enough to take every one
        for count in range(1, size + 1):
            for masked in combinations(positions, count):
                yield masked, 1 / (count * math.comb(size, count)), None
        return
    shift = draws.random()
    counts = [1 + int((index + shift) * size / samples) for index in range(samples)]
    for count in counts:
        yield sorted(draws.sample(positions, count)), size / count / samples, positions.start
    if size not in counts:
        yield positions, 0.0, None
