"""Which lane a job becomes."""

from __future__ import annotations

from engine.messages import Job, ScoreJob
from engine.worker.block_diffusion import BlockDiffusionLane
from engine.worker.causal import CausalLane
from engine.worker.diffusion import DiffusionLane
from engine.worker.infill import InfillLane
from engine.worker.lane import Lane
from engine.worker.scoring import ScoreLane
from model.families.family import Family


def make_lane(job: Job | ScoreJob, mask_id: int | None, family: Family) -> Lane:
    if isinstance(job, ScoreJob):
        return ScoreLane(job, mask_id, family)
    if mask_id is None:
        return CausalLane(job)
    if job.template:
        return InfillLane(job, mask_id, family)
    kind = BlockDiffusionLane if family.attention == "block" else DiffusionLane
    return kind(job, mask_id, family)
