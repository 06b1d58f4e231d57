"""A scoring request asks for the likelihood of given continuations."""

from __future__ import annotations

from engine.frontend.requests.local import Host, LocalRequest
from engine.frontend.requests.replies import Score, Scores
from engine.messages import Scored, ScoreJob


class Scoring(LocalRequest[Scores, Scored]):
    job: ScoreJob

    def __init__(self, id_: str, host: Host, job: ScoreJob, model: str) -> None:
        super().__init__(id_, job.key, host)
        self.job = job
        self._model = model
        self._remaining = len(job.continuations)
        self._scores: list[Score] = []

    def _on_arrival(self, report: Scored) -> bool:
        self._remaining -= 1
        self.left_worker = not self._remaining
        return self.left_worker

    def _apply(self, report: Scored) -> bool:
        tokens = len(self.job.continuations[len(self._scores)])
        estimate = report.estimate
        self._scores.append(
            Score(
                log_likelihood=estimate.log_likelihood,
                standard_error=estimate.standard_error,
                is_greedy=estimate.is_greedy,
                tokens=tokens,
            )
        )
        return len(self._scores) == len(self.job.continuations)

    def _result(self, aborted: bool) -> Scores:
        job = self.job
        scores = list(self._scores)
        reason = "abort" if aborted else "stop"
        tokens = len(job.prompt) + sum(score.tokens for score in scores)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        params: dict[str, float] = {"samples": job.samples, "seed": job.seed}
        if job.cfg_scale:
            params["cfg_scale"] = job.cfg_scale
        return Scores(
            id=self.id,
            model=self._model,
            scores=scores,
            nfe=self.nfe,
            finish_reason=reason,
            usage=usage,
            params=params,
        )
