"""Choose the length of each infill gap that the request left unsized.

The best length is the one at which the model is most confident of the fill, and also predicts the
given tokens that follow it. Without the second term, a fill may run on into the given text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean

from engine.canvas import OPEN, resized
from engine.messages import Job, Progress
from engine.worker.lanes.base import Acceptance, Cache, require_finite
from engine.worker.lanes.caching import NoCache
from engine.worker.lanes.diffusion import DiffusionLane
from model.spans import Prediction, Span

_SIZES = (*range(1, 17), 20, 24, 28, 32, 40, 48, 64)
_PLACEHOLDER_SIZE = 2  # the size assumed for later gaps while an earlier gap is being sized
_FOLLOWING_TOKENS = 2  # given tokens after the gap that are scored
_MAX_ROWS = 2048  # max rows per pass, so that other requests are not stalled


class SizingLane:
    """Sizes the unsized gaps from left to right, then delegates to an ordinary infill lane."""

    def __init__(
        self, job: Job, mask_id: int, shift: int, infill: Callable[[Job], DiffusionLane]
    ) -> None:
        self.job = job
        self.key = job.key
        self._infill = infill
        self.mask_id = mask_id
        self.shift = shift
        self.sizes: list[int] = []
        self.scores: dict[int, float] = {}  # by candidate size, for the current gap
        self.passes = 0
        self._no_cache = NoCache([])
        self.lane: DiffusionLane | None = None

    @property
    def finished(self) -> bool:
        return bool(self.lane and self.lane.finished)

    @property
    def acceptance(self) -> Acceptance | None:
        return self.lane.acceptance if self.lane else None

    @property
    def cache(self) -> Cache:
        return self.lane.cache if self.lane else self._no_cache

    def spans(self, draft_length: int) -> list[Span]:
        if self.lane:
            return self.lane.spans(draft_length)
        batch_size = max(1, _MAX_ROWS // 2 // (len(self.job.prompt) + len(self.job.template)))
        return [span for size in self._untried()[:batch_size] for span in self._trials(size)]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        if self.lane:
            return [
                replace(progress, gap_sizes=tuple(self.sizes))
                for progress in self.lane.advance(spans, results)
            ]
        self.passes += 1
        for size, fill, after in zip(self._untried(), results[::2], results[1::2], strict=False):
            require_finite(fill)
            mean_nll = fmean(math.log1p(row.odds_against) for row in fill)
            self.scores[size] = sum(row.logprob for row in after[size:]) - mean_nll
        if not self._untried():
            self.sizes.append(max(self.scores, key=self.scores.__getitem__))
            self.scores = {}
        if len(self.sizes) == len(self.job.unsized):
            self.lane = self._infill(self._sized_job())
            self.lane.passes = self.passes
        return []

    def _untried(self) -> list[int]:
        max_size = len(self.job.unsized[len(self.sizes)])
        return [size for size in _SIZES if size <= max_size and size not in self.scores]

    def _trials(self, size: int) -> list[Span]:
        """Return two spans: one that masks the gap, and one that also masks the tokens after it."""
        job = self.job
        sizes = [*self.sizes, size]
        sizes += [min(_PLACEHOLDER_SIZE, len(gap)) for gap in job.unsized[len(sizes) :]]
        tokens = [*job.prompt, *resized(job.template, job.unsized, sizes)]
        sized_gaps = zip(job.unsized, self.sizes, strict=False)
        removed = sum(len(gap) - chosen_size for gap, chosen_size in sized_gaps)
        first = len(job.prompt) + job.unsized[len(self.sizes)].start - removed
        following = list(takewhile(OPEN.__ne__, tokens[first + size :][:_FOLLOWING_TOKENS]))

        def span(targets: list[int]) -> Span:
            hidden = range(first, first + len(targets))
            masked = [
                self.mask_id if token == OPEN or at in hidden else token
                for at, token in enumerate(tokens)
            ]
            return Span(masked, 0, [at - self.shift for at in hidden], targets=targets)

        return [span([0] * size), span([0] * size + following)]

    def _sized_job(self) -> Job:
        job = self.job
        template = resized(self.job.template, self.job.unsized, self.sizes)
        wanted = template.count(OPEN)
        block = min(job.block_length, wanted)
        steps = job.decoding.steps_per_block(block, wanted)
        return replace(
            job, template=template, unsized=(), block_length=block, steps_per_block=steps
        )
