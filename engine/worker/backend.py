"""What the tick loop needs of a loaded model, real or mock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from engine.messages import Job, ModelInfo, ScoreJob
from engine.worker.lanes.base import Lane, Runner
from engine.worker.speculation.base import Drafter


@dataclass(frozen=True)
class Backend:
    info: ModelInfo
    runner: Runner
    make_lane: Callable[[Job | ScoreJob], Lane]
    token_budget: int  # rows in one pass
    # Only for lanes with a history.
    copy_slots: Callable[[range, range], None] = lambda source, target: None
    drafter: Drafter | None = None
