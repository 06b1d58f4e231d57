"""A lane is one request's algorithm: it asks for spans, and moves on by their predictions."""

from __future__ import annotations

from engine.messages import Job, ScoreJob
from engine.worker.lanes.base import Lane
from engine.worker.lanes.block_diffusion import BlockDiffusionLane
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.infill import InfillLane
from engine.worker.lanes.scoring import ScoreLane
from engine.worker.lanes.speculative import SpeculativeLane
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
