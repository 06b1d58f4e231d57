"""Diffusion for block-causal models. No position sees a later block, so the cache is exact."""

from __future__ import annotations

from collections.abc import Sequence

from engine.messages import Job, Progress
from engine.worker.history import History
from engine.worker.lanes.diffusion import DiffusionLane
from model.families.family import Family
from model.spans import Prediction, Span


class BlockDiffusionLane(DiffusionLane):
    """A finished block's K/V are stored by the next block's first step, in the same pass."""

    history: History

    def __init__(self, job: Job, mask_id: int, family: Family) -> None:
        prompt = len(job.prompt)
        grid = family.grid(prompt, job.block_length)
        # The last block is decoded whole, even past max_tokens.
        end = min(grid.ceiling(prompt + job.max_tokens), prompt + job.room)
        self.history = History(list(job.prompt), grid, end)
        super().__init__(job, mask_id, family)

    @property
    def cache_tokens(self) -> int:
        return 0 if self.job.decoding.cache == "none" else self.history.cache_tokens

    @property
    def at_boundary(self) -> bool:
        return self.job.decoding.cache == "none" or self.history.is_outgrown

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        self.history.ran(spans[0])
        if self.history.is_piece(spans[0]):
            self.passes, self.verdict = self.passes + 1, None
            return []
        return super().advance(spans, results)

    def _span(self, slots: range | None) -> Span:
        return self.history.span(slots, tuple(self.open), self.sampling, self.step)

    def _next_block(self, start: int) -> range:
        history = self.history
        self.canvas, history.settled = history.tokens, history.grid.floor(start)
        stop = min(history.grid.ceiling(start + 1), history.limit)
        self.canvas += [self.mask_id] * (stop - start)
        return range(start, stop)  # the first may begin with the end of the prompt
