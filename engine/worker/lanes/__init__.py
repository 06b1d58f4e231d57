"""A lane is one request's algorithm: it asks for spans, and moves on by their predictions."""

from __future__ import annotations

from dataclasses import dataclass

from engine.canvas import OPEN
from engine.messages import Job, ScoreJob
from engine.worker.lanes.base import Lane
from engine.worker.lanes.caching import ApproximateCache, CachePolicy, ExactCache, NoCache
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.layouts import Blocks, Gaps, GridBlocks, Layout
from engine.worker.lanes.rules import Unmask
from engine.worker.lanes.scoring import ScoreLane
from model.families.family import Family
from model.spans import Sampling


@dataclass(frozen=True)
class LaneFactory:
    """The factory composes a lane for each job, by the family's decoding method."""

    family: Family
    mask_id: int | None
    draftable: frozenset[int] | None = None  # the ids that a proposer may offer, if there is one

    def __call__(self, job: Job | ScoreJob) -> Lane:
        if isinstance(job, ScoreJob):
            return ScoreLane(job, self.mask_id, self.family)
        if self.family.method == "causal":
            return CausalLane(job, self.draftable)
        if self.family.method == "block_diffusion":
            return self._block_diffusion(job)
        return self._infill(job) if job.template else self._diffusion(job)

    def _diffusion(self, job: Job) -> DiffusionLane:
        prompt = len(job.prompt)
        layout = Blocks(job.block_length, prompt + job.length, job.decoding.suffix_window)
        return self._unmasking(job, layout, _bidirectional_cache(job, []), prompt + job.max_tokens)

    def _infill(self, job: Job) -> DiffusionLane:
        gaps = [at for at, token in enumerate(job.template, len(job.prompt)) if token == OPEN]
        given = [self.mask_id or 0 if token == OPEN else token for token in job.template]
        layout = Gaps(job.block_length, len(job.prompt) + len(given), gaps)
        return self._unmasking(job, layout, _bidirectional_cache(job, given), gaps[-1] + 1)

    def _block_diffusion(self, job: Job) -> DiffusionLane:
        prompt, canvas = len(job.prompt), list(job.prompt)
        grid = self.family.grid(prompt, job.block_length)
        # The last block is decoded whole, even past max_tokens.
        end = min(grid.ceiling(prompt + job.max_tokens), prompt + job.room)
        is_cached = job.decoding.cache != "none"
        cache = ExactCache(canvas, grid, end) if is_cached else NoCache(canvas, grid)
        return self._unmasking(job, GridBlocks(grid, end), cache, prompt + job.max_tokens)

    def _unmasking(self, job: Job, layout: Layout, cache: CachePolicy, end: int) -> DiffusionLane:
        assert self.mask_id is not None
        family, decoding = self.family, job.decoding
        # In a shifted model, the row that predicts a block's first position lies before the block,
        # where a cached step cannot reach it.
        first_alone = family.shifted and decoding.cache != "none"
        rule = Unmask(decoding, job.block_length, job.steps_per_block, first_alone)
        filters = decoding.temperature, decoding.top_p, decoding.top_k
        sampling = Sampling(*filters, decoding.seed, family.tempered, rule.uncertainty)
        return DiffusionLane(job, layout, cache, rule, sampling, self.mask_id, end, family.shifted)


def _bidirectional_cache(job: Job, given: list[int]) -> CachePolicy:
    canvas, mode = [*job.prompt, *given], job.decoding.cache
    return NoCache(canvas) if mode == "none" else ApproximateCache(canvas, dual=mode == "dual")
