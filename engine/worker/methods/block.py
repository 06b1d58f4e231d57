"""Block diffusion: a position attends to its own and earlier blocks, so the KV cache is exact."""

from __future__ import annotations

from collections.abc import Iterator

from engine.messages import Job, ScoreJob
from engine.worker.lanes.caching import CachePolicy, ExactCache, NoCache, StoredContext
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.layouts import GridBlocks, Layout
from engine.worker.lanes.scoring import Sample, causal_samples
from engine.worker.methods.masked import UNMASKING_FIELDS, MaskedDiffusion
from model.spans import Grid


class BlockDiffusion(MaskedDiffusion):
    """SDAR and bd3lm."""

    fields = UNMASKING_FIELDS | {"cache"}
    unsupported_reason = "see nothing after the block that they are writing"

    def grid(self, prompt_tokens: int, block_length: int) -> Grid:
        return self.family.grid(prompt_tokens, block_length)

    def lane(self, job: Job) -> DiffusionLane:
        layout = GridBlocks.for_job(job, self.grid(len(job.prompt), job.block_length))
        end = len(job.prompt) + job.max_tokens
        return self.unmasking_lane(job, list(job.prompt), layout, end)

    def cache(self, job: Job, canvas: list[int], layout: Layout) -> CachePolicy:
        grid = self.grid(len(job.prompt), job.block_length)
        if job.decoding.cache == "none":
            return NoCache(canvas, grid)
        # A block that takes its first token from the prefill cannot share a pass with it.
        policy = StoredContext if self.family.lead else ExactCache
        return policy(canvas, grid, layout.end)


class SubBlockDiffusion(BlockDiffusion):
    """Fast-dLLM v2, which fills each block in sub-blocks from the left."""

    fields = BlockDiffusion.fields | {"sub_block_length"}


class CausalContextDiffusion(BlockDiffusion):
    """Nemotron, whose attention is causal in the context and bidirectional only in the block."""

    fields = UNMASKING_FIELDS
    unsupported_reason = "read all before their block left to right, and see nothing after it"

    def cache(self, job: Job, canvas: list[int], layout: Layout) -> CachePolicy:
        return StoredContext(canvas, Grid(1), layout.end)

    def score_samples(self, job: ScoreJob, tokens: list[int]) -> Iterator[Sample]:
        return causal_samples(job, tokens)
