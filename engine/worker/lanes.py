"""Which lane a job becomes."""

from __future__ import annotations

from engine.messages import Job, ScoreJob
from engine.worker.block_diffusion import BlockDiffusionLane
from engine.worker.causal import CausalLane
from engine.worker.diffusion import DiffusionLane
from engine.worker.infill import InfillLane
from engine.worker.lane import Lane
from engine.worker.scoring import ScoreLane
from engine.worker.speculative import SpeculativeLane
from model.families.family import Family


def make_lane(
    job: Job | ScoreJob,
    mask_id: int | None,
    family: Family,
    draftable: frozenset[int] | None = None,
) -> Lane:
    """`draftable` has the ids that a drafter may offer, if there is one."""
    if isinstance(job, ScoreJob):
        return ScoreLane(job, mask_id, family)
    if mask_id is None:
        return SpeculativeLane(job, draftable) if draftable else CausalLane(job)
    if job.template:
        return InfillLane(job, mask_id, family)
    kind = BlockDiffusionLane if family.attention == "block" else DiffusionLane
    return kind(job, mask_id, family)
