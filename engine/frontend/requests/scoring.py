"""A scoring request asks for the likelihood of given continuations."""

from __future__ import annotations

from engine.frontend.requests.local import Host, LocalRequest
from engine.frontend.requests.replies import Score, Scores
from engine.messages import Scored, ScoreJob


class Scoring(LocalRequest[Scores, Scored]):
    job: ScoreJob

    def __init__(self, id_: str, host: Host, job: ScoreJob, model: str) -> None:
        super().__init__(id_, job.key, host)
        self.job, self._model = job, model
        self._awaited = len(job.continuations)
        self._scores: list[Score] = []

    def _note(self, report: Scored) -> bool:
        self._awaited -= 1
        self.left_worker = not self._awaited
        return self.left_worker

    def _take(self, report: Scored) -> bool:
        tokens = len(self.job.continuations[len(self._scores)])
        self._scores.append(Score(*report.estimate, tokens))
        return len(self._scores) == len(self.job.continuations)

    def _result(self, aborted: bool) -> Scores:
        job, scores, reason = self.job, list(self._scores), "abort" if aborted else "stop"
        read = len(job.prompt) + sum(score.tokens for score in scores)
        usage = {"prompt_tokens": read, "completion_tokens": 0, "total_tokens": read}
        params: dict[str, float] = {"samples": job.samples, "seed": job.seed}
        params |= {"cfg_scale": job.cfg_scale} if job.cfg_scale else {}
        return Scores(self.id, self._model, scores, self.nfe, reason, usage, params)
