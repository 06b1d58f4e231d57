"""A sizing lane chooses the size of each gap that a request left unsized, and then fills them.

Each trial of a size runs only the tokens near the gap. A model with a KV cache reads the rest of
the text before the gap from there. One without sees nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.canvas import OPEN, resized
from engine.messages import GapSize, Job, Progress
from engine.worker.lanes.base import Acceptance, Cache, require_finite
from engine.worker.lanes.caching import ApproximateCache, NoCache
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.gap_search import Probe, Search, find_size
from model.spans import Prediction, Span

_PLACEHOLDER_SIZE = 2  # the size assumed for later gaps while an earlier gap is being sized
# How many tokens a trial runs on each side of the gap.
_TOKENS_BEFORE = 28
_TOKENS_BEFORE_WITH_CACHE = 8
_TOKENS_AFTER = 12


class SizingLane:
    """Sizes the unsized gaps from left to right, then delegates to an ordinary infill lane."""

    def __init__(
        self, job: Job, mask_id: int, shift: int, infill: Callable[[Job], DiffusionLane]
    ) -> None:
        self.job = job
        self.key = job.key
        self._infill = infill
        self._mask_id = mask_id
        self._shift = shift
        self._sizes: list[GapSize] = []
        self._passes = 0
        self._lane: DiffusionLane | None = None
        self._has_cache = job.fits_cache  # the request's own `cache` applies to the filling
        longest = [*job.prompt, *job.template]
        self._cache = ApproximateCache(longest, dual=True) if self._has_cache else NoCache(longest)
        self._search = self._size_gaps()
        self._probes: list[Probe] = []
        self._resume(None)

    @property
    def finished(self) -> bool:
        return bool(self._lane and self._lane.finished)

    @property
    def acceptance(self) -> Acceptance | None:
        return self._lane.acceptance if self._lane else None

    @property
    def cache(self) -> Cache:
        return self._lane.cache if self._lane else self._cache

    def spans(self, draft_length: int) -> list[Span]:
        if self._lane:
            return self._lane.spans(draft_length)
        return [self._span(probe) for probe in self._probes]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        if self._lane:
            reports = self._lane.advance(spans, results)
            return [replace(report, gap_sizes=tuple(self._sizes)) for report in reports]
        require_finite(row for rows in results for row in rows)
        self._passes += 1
        self._cache.ran(0)
        self._resume(results)
        return []

    def _resume(self, results: Sequence[Sequence[Prediction]] | None) -> None:
        """Run the search up to its next pass. When it ends, begin to fill."""
        try:
            self._probes = next(self._search) if results is None else self._search.send(results)
            if self._probes[0].is_context and not self._has_cache:
                self._probes = next(self._search)
        except StopIteration:
            self._lane = self._infill(self._sized_job())
            self._lane.passes = self._passes
            self._lane.cache.table.pages = self._cache.table.pages  # for the scheduler to release

    def _size_gaps(self) -> Search[None]:
        job = self.job
        for number, gap in enumerate(job.unsized):
            sizes = [size.tokens for size in self._sizes]
            before = resized(job.template[: gap.start], job.unsized[:number], sizes)
            later = job.unsized[number + 1 :]
            sizes += [0, *(min(_PLACEHOLDER_SIZE, len(other)) for other in later)]
            after = resized(job.template, job.unsized, sizes)[len(before) :]
            size = yield from find_size([*job.prompt, *before], list(after), limit=len(gap))
            self._sizes.append(size)

    def _span(self, probe: Probe) -> Span:
        before, inside, after, targets, is_context = probe
        pages = self._cache.table.pages
        if is_context:
            tokens = self._masked([*before, *inside, *after])
            return Span(tokens, 0, wanted=[0], pages=pages[: len(tokens)], keep=True)
        if self._has_cache:
            start = max(0, len(before) - _TOKENS_BEFORE_WITH_CACHE)
            tokens = [*before[start:], *inside, *after[:_TOKENS_AFTER]][: len(pages) - start]
            span = Span(self._masked(tokens), start, (), pages[: start + len(tokens)])
        else:
            # The first and last tokens stay, since a masked LM needs its [CLS] and [SEP].
            before = [*before[:1], *before[1:][-_TOKENS_BEFORE:]]
            after = [*after[:-1][:_TOKENS_AFTER], *after[-1:]]
            span = Span(self._masked([*before, *inside, *after]), 0, ())
        first = len(before) - self._shift
        span.wanted = range(first, first + len(inside))
        span.targets = targets
        return span

    def _masked(self, tokens: Sequence[int]) -> list[int]:
        return [self._mask_id if token == OPEN else token for token in tokens]

    def _sized_job(self) -> Job:
        job = self.job
        template = resized(job.template, job.unsized, [size.tokens for size in self._sizes])
        wanted = template.count(OPEN)
        block = min(job.block_length, wanted)
        steps = job.decoding.steps_per_block(block, wanted)
        return replace(
            job, template=template, unsized=(), block_length=block, steps_per_block=steps
        )
