"""This is what the tick loop needs of a loaded model, real or mock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from engine.messages import Job, ModelInfo, ScoreJob
from engine.proposers.base import Proposer
from engine.worker.lanes.base import Lane, Runner
from engine.worker.pages import PageManager
from engine.worker.windows import WindowManager
from model.spans import window_capacity


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    make_lane: Callable[[Job | ScoreJob], Lane]
    token_budget: int  # rows in one pass
    proposer: Proposer | None = None
    window: int = 0  # of the layers that have one

    def page_manager(self, most_idle: int | None = None) -> PageManager:
        capacity, windows = self.info.cache_tokens, None
        if self.window:
            windows = WindowManager(window_capacity(capacity, self.window), self.window)
        return PageManager(capacity, most_idle, windows)
