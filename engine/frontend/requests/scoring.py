"""A request for the likelihood of given continuations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from engine.frontend.requests.replies import Score, Scores
from engine.frontend.requests.request import Request
from engine.messages import Scored, ScoreJob


class Scoring(Request[Scores]):
    def __init__(self, id_: str, on_end: Callable[[Any], None], job: ScoreJob, model: str) -> None:
        super().__init__(id_, on_end)
        self.job, self._model = job, model
        self._scores: list[Score] = []
        self.left_worker = False

    def cancel(self) -> None:
        self._finish("abort")

    def update(self, scored: Scored) -> None:
        with self._changed:
            tokens = len(self.job.continuations[len(self._scores)])
            self._scores.append(Score(*scored.estimate, tokens))
            self.nfe = scored.nfe
            self.left_worker = len(self._scores) == len(self.job.continuations)
        if self.left_worker:
            self._finish("stop")

    def _finish(self, reason: str) -> None:
        with self._changed:
            job, scores = self.job, list(self._scores)
            read = len(job.prompt) + sum(score.tokens for score in scores)
            usage = {"prompt_tokens": read, "completion_tokens": 0, "total_tokens": read}
            params = {"samples": job.samples, "seed": job.seed}
            self.end(Scores(self.id, self._model, scores, self.nfe, reason, usage, params))
