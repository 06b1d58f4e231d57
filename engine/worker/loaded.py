"""What the tick loop needs from a loaded model, real or mock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from engine.messages import Job, ModelInfo, ScoreJob
from engine.proposers.base import Proposer
from engine.worker.lanes.base import Lane, RunnerLike
from engine.worker.pages import PageManager
from engine.worker.windows import WindowManager
from model.spans import window_capacity


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: RunnerLike
    make_lane: Callable[[Job | ScoreJob], Lane]
    token_budget: int  # max rows in one forward pass
    proposer: Proposer | None = None
    window: int = 0  # the sliding window's size, or 0 if no layer has one

    def page_manager(self, max_idle: int | None = None) -> PageManager:
        capacity = self.info.cache_tokens
        windows = None
        if self.window:
            windows = WindowManager(window_capacity(capacity, self.window), self.window)
        return PageManager(capacity, max_idle, windows)
