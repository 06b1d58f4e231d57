"""A lane is one request's algorithm: it asks for spans, and moves on by their predictions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from engine.canvas import OPEN
from engine.constraints.vocabulary import Vocabulary
from engine.messages import Job, ScoreJob
from engine.worker.lanes.base import Lane
from engine.worker.lanes.caching import (
    ApproximateCache,
    CachePolicy,
    ExactCache,
    NoCache,
    StoredContext,
)
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.constrained import ConstrainedLane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.gaps import SizingLane
from engine.worker.lanes.guidance import Guidance
from engine.worker.lanes.layouts import Blocks, Gaps, GridBlocks, Layout
from engine.worker.lanes.revision import Edit, Renoise
from engine.worker.lanes.rules import Unmask, UpdateRule
from engine.worker.lanes.scoring import ScoreLane
from model.families.family import Family
from model.spans import GREEDY, Grid, Sampling


@dataclass(frozen=True)
class LaneFactory:
    """The factory composes a lane for each job, by the family's decoding method."""

    family: Family
    mask_id: int | None
    draftable: frozenset[int] | None = None  # the ids that a proposer may offer, if there is one
    vocabulary: Vocabulary | None = None  # for constraints

    def __call__(self, job: Job | ScoreJob) -> Lane:
        if isinstance(job, ScoreJob):
            return ScoreLane(job, self.mask_id, self.family)
        if job.unsized:
            return SizingLane(job, self.mask_id or 0, self.family.shifted, self._infill)
        if not job.constraint:
            return self._generating(job)
        assert self.vocabulary
        lane = self._generating(replace(job, report_steps=True))
        # A model that redraws its canvas returns its likeliest tokens, and not its samples.
        sampling = GREEDY if self.family.method == "renoising" else lane.sampling
        return ConstrainedLane(job, lane, self.vocabulary, sampling)

    def _generating(self, job: Job) -> CausalLane | DiffusionLane:
        if self.family.method == "causal":
            return CausalLane(job, self._sampling(job, None), self.draftable)
        if self.family.method == "diffusion":
            return self._infill(job) if job.template else self._diffusion(job)
        return self._by_blocks(job)

    def _diffusion(self, job: Job) -> DiffusionLane:
        prompt = len(job.prompt)
        layout = Blocks(job.block_length, prompt, prompt + job.length, job.decoding.suffix_window)
        return self._unmasking(job, layout, _bidirectional_cache(job, []), prompt + job.max_tokens)

    def _infill(self, job: Job) -> DiffusionLane:
        gaps = [at for at, token in enumerate(job.template, len(job.prompt)) if token == OPEN]
        given = [self.mask_id or 0 if token == OPEN else token for token in job.template]
        layout = Gaps(job.block_length, len(job.prompt) + len(given), gaps)
        return self._unmasking(job, layout, _bidirectional_cache(job, given), gaps[-1] + 1)

    def _by_blocks(self, job: Job) -> DiffusionLane:
        family, prompt, canvas = self.family, len(job.prompt), list(job.prompt)
        grid, end = family.grid(prompt, job.block_length), prompt + job.max_tokens
        # The last block is decoded whole, even past max_tokens.
        layout = GridBlocks(grid, min(grid.ceiling(end), prompt + job.room))
        cache: CachePolicy
        if family.method != "block_diffusion":
            cache = StoredContext(canvas, Grid(1), layout.end)
        elif job.decoding.cache == "none":
            cache = NoCache(canvas, grid)
        else:
            cache = (StoredContext if family.lead else ExactCache)(canvas, grid, layout.end)
        make = self._renoising if family.method == "renoising" else self._unmasking
        return make(job, layout, cache, end)

    def _renoising(self, job: Job, layout: Layout, cache: CachePolicy, end: int) -> DiffusionLane:
        assert self.family.architecture
        rule = Renoise(job.decoding, self.family.architecture.vocab_size)
        return DiffusionLane(job, layout, cache, rule, self._sampling(job, "entropy"), 0, end)

    def _unmasking(self, job: Job, layout: Layout, cache: CachePolicy, end: int) -> DiffusionLane:
        assert self.mask_id is not None
        family, decoding = self.family, job.decoding
        # In a shifted model, the row that predicts a block's first position lies before the block,
        # where a cached step cannot reach it.
        first_alone = family.shifted and not family.lead and decoding.cache != "none"
        parts = Grid(decoding.sub_block_length) if decoding.sub_block_length else None
        fill = Unmask(decoding, job.block_length, job.steps_per_block, first_alone, parts)
        rule: UpdateRule = fill
        if decoding.editing_threshold is not None and decoding.editing_threshold < 1:
            rule = Edit(fill, decoding.editing_threshold)
        sampling, guidance = self._sampling(job, fill.uncertainty), None
        if decoding.cfg_scale:
            given = (at for at, token in enumerate((*job.prompt, *job.template)) if token != OPEN)
            guidance = Guidance(decoding.cfg_scale, frozenset(given), self.mask_id)
        lead = {"greedy": GREEDY, "sampled": sampling, None: None}[family.lead]
        return DiffusionLane(
            job, layout, cache, rule, sampling, self.mask_id, end, family.shifted, lead, guidance
        )

    def _sampling(self, job: Job, uncertainty: str | None) -> Sampling:
        decoding = job.decoding
        # With greedy decoding, only some families' own code applies the filters to confidence.
        is_filtered = decoding.temperature > 0 or self.family.tempered != "when sampling"
        tempered = decoding.confidence == "tempered" and is_filtered
        filters = decoding.temperature, decoding.top_p, decoding.top_k
        return Sampling(*filters, decoding.seed, tempered, uncertainty, min_p=decoding.min_p)


def _bidirectional_cache(job: Job, given: list[int]) -> CachePolicy:
    canvas, mode = [*job.prompt, *given], job.decoding.cache
    if mode == "none":
        return NoCache(canvas)
    return ApproximateCache(canvas, dual=mode == "dual", copies=job.decoding.sequences)
