"""This is what the tick loop needs of a loaded model, real or mock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from engine.messages import Job, ModelInfo, ScoreJob
from engine.proposers.base import Proposer
from engine.worker.lanes.base import Lane, Runner


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    make_lane: Callable[[Job | ScoreJob], Lane]
    token_budget: int  # rows in one pass
    proposer: Proposer | None = None
