"""Build the lane for a job, wrapped in a constrained or gap-sizing lane if the job needs one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from engine.constraints.vocabulary import Vocabulary
from engine.messages import Job, ScoreJob
from engine.worker.lanes.base import Lane
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.constrained import ConstrainedLane
from engine.worker.lanes.scoring import ScoreLane
from engine.worker.methods.base import Method


@dataclass(frozen=True)
class LaneFactory:
    method: Method
    draftable: frozenset[int] | None = None  # token ids allowed in drafts, with a proposer
    vocabulary: Vocabulary | None = None  # for constraints

    def __call__(self, job: Job | ScoreJob) -> Lane:
        method = self.method
        if isinstance(job, ScoreJob):
            return ScoreLane(job, method.score_samples, method.mask_id)
        if job.template:
            return method.infill_lane(job)
        lane = method.lane(replace(job, report_steps=True) if job.constraint else job)
        if isinstance(lane, CausalLane):
            lane.draftable = self.draftable
        if not job.constraint:
            return lane
        assert self.vocabulary
        return ConstrainedLane(job, lane, self.vocabulary, method.steering_sampling(job))
