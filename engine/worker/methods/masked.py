"""Masked diffusion with full attention (LLaDA, Dream), and the base of other masked methods."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence

from engine.canvas import OPEN
from engine.messages import Job, ScoreJob
from engine.worker.lanes.base import Lane
from engine.worker.lanes.caching import ApproximateCache, CachePolicy, NoCache
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.gaps import SizingLane
from engine.worker.lanes.guidance import Guidance
from engine.worker.lanes.layouts import Blocks, Gaps, Layout
from engine.worker.lanes.rules import Rule, Unmask
from engine.worker.lanes.scoring import Sample, masked_samples
from engine.worker.methods.base import Method
from engine.worker.plugins import PluginRule
from model.spans import GREEDY, Grid, Span

# The request fields shared by every method that fills masks with the built-in rules.
UNMASKING_FIELDS = frozenset(
    """
    block_length steps threshold factor entropy_bound remasking confidence rule rule_params
    trajectory continuations
    """.split()
)


class MaskedDiffusion(Method):
    fields = UNMASKING_FIELDS | {"cache", "suffix_window", "cfg_scale", "parts", "gap_tokens"}
    unsupported_reason = "see the whole canvas at every step"

    @property
    def mask(self) -> int:
        assert self.mask_id is not None
        return self.mask_id

    def lane(self, job: Job) -> DiffusionLane:
        start = len(job.prompt)
        layout = Blocks(
            size=job.block_length,
            start=start,
            end=start + job.length,
            window=job.decoding.suffix_window,
        )
        canvas = list(job.prompt)
        return self.unmasking_lane(job, canvas, layout, end=start + job.max_tokens)

    def infill_lane(self, job: Job) -> Lane:
        if job.unsized:
            return SizingLane(job, self.mask, self.family.shift, self._gap_filling_lane)
        return self._gap_filling_lane(job)

    def _gap_filling_lane(self, job: Job) -> DiffusionLane:
        gaps = [at for at, token in enumerate(job.template, len(job.prompt)) if token == OPEN]
        canvas = [*job.prompt, *(self.mask if token == OPEN else token for token in job.template)]
        layout = Gaps(size=job.block_length, end=len(canvas), gaps=gaps)
        return self.unmasking_lane(job, canvas, layout, end=gaps[-1] + 1)

    def unmasking_lane(
        self, job: Job, canvas: list[int], layout: Layout, end: int
    ) -> DiffusionLane:
        rule = self.rule(job)
        sampling = self.sampling(job, rule.uncertainty)
        return DiffusionLane(
            job=job,
            canvas=canvas,
            layout=layout,
            cache=self.cache(job, canvas, layout),
            rule=rule,
            sampling=sampling,
            mask_id=self.mask,
            end=end,
            shift=self.family.shift,
            lead={"greedy": GREEDY, "sampled": sampling, None: None}[self.family.lead],
            guidance=self._guidance(job),
        )

    def cache(self, job: Job, canvas: list[int], layout: Layout) -> CachePolicy:
        decoding = job.decoding
        if decoding.cache == "none":
            return NoCache(canvas)
        return ApproximateCache(canvas, dual=decoding.cache == "dual", copies=decoding.sequences)

    def rule(self, job: Job) -> Rule:
        # In a shifted model, the row that predicts a block's first position lies before the block.
        # A cached step cannot reach that row, so the block's first step must commit the position.
        first_alone = self.family.shifted and not self.family.lead and job.decoding.cache != "none"
        unmask = Unmask(job.decoding, job.block_length, job.steps_per_block, first_alone)
        return PluginRule(job, unmask, self.mask) if job.decoding.rule else unmask

    def _guidance(self, job: Job) -> Guidance | None:
        if not job.decoding.cfg_scale:
            return None
        given = (at for at, token in enumerate((*job.prompt, *job.template)) if token != OPEN)
        return Guidance(job.decoding.cfg_scale, frozenset(given), self.mask)

    def grid(self, prompt_tokens: int, block_length: int) -> Grid | None:
        """Return the model's attention grid, or None for full bidirectional attention."""
        return None

    def score_samples(self, job: ScoreJob, tokens: list[int]) -> Iterator[Sample]:
        grid = self.grid(len(job.prompt), job.block_length)
        return masked_samples(job, tokens, self.mask, self.family.shift, grid)

    def calibration_span(
        self, prompt: Sequence[int], reply: Sequence[int], noise: float, rng: random.Random
    ) -> Span:
        masked = [self.mask if rng.random() < noise else token for token in reply]
        return Span([*prompt, *masked], 0, wanted=(), grid=self.grid(0, self.family.block_length))
