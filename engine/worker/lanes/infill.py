"""Diffusion over a canvas that is partly given."""

from __future__ import annotations

from engine.messages import OPEN, Job
from engine.worker.lanes.diffusion import DiffusionLane
from model.families.family import Family


class InfillLane(DiffusionLane):
    """A block is the next `block_length` masks, with the given tokens that lie between them."""

    def __init__(self, job: Job, mask_id: int, family: Family) -> None:
        self.gaps = [at for at, token in enumerate(job.template, len(job.prompt)) if token == OPEN]
        super().__init__(job, mask_id, family)
        self.canvas += [mask_id if token == OPEN else token for token in job.template]
        self.end = self.gaps[-1] + 1

    def _next_block(self, start: int) -> list[int]:
        return [at for at in self.gaps if at >= start][: self.job.block_length]
