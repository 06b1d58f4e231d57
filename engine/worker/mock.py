"""A model that says what it is told to, through the real lane and loop. Free of torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from engine.messages import Job, ModelInfo, Progress, ScoreJob
from engine.params.options import EngineOptions
from engine.text import mock
from engine.worker.backend import Backend
from engine.worker.lanes.base import Lane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.infill import InfillLane
from engine.worker.lanes.scoring import ScoreLane
from model.families.family import Family
from model.spans import Prediction, Span


class _Scripted(DiffusionLane):
    def _step(self, predictions: dict[int, Prediction]) -> list[Progress]:
        script, first = self.job.script, len(self.job.prompt)
        scripted = {
            at: guess._replace(token=script[at - first]) if at - first < len(script) else guess
            for at, guess in predictions.items()
        }
        return super()._step(scripted)


class _ScriptedInfill(_Scripted, InfillLane):
    pass


class MockRunner:
    """Predicts each span's targets or the end of the text, and is surest of the earliest."""

    def __init__(self, delay: float, heartbeat: Callable[[], None]) -> None:
        self.delay, self.heartbeat = delay, heartbeat
        self._ends = [Prediction(mock.END_ID, rank / 20) for rank in range(mock.CONTEXT)]

    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        if self.delay:
            time.sleep(self.delay)
        self.heartbeat()
        return [
            [Prediction(token, 0, log_probability=-1.0) for token in span.targets]
            or self._ends[: len(span.wanted)]
            for span in spans
        ]

    def check_device(self) -> None:
        pass


def load_mock(options: EngineOptions, heartbeat: Callable[[], None]) -> Backend:
    info = ModelInfo(
        name="mock",
        folder=None,
        device="cpu",
        dtype="none",
        context=mock.CONTEXT,
        vocab_size=mock.VOCAB_SIZE,
        mask_id=mock.MASK_ID,
        stop_ids=(mock.END_ID,),
        family="mock",
        cache_tokens=options.cache_tokens or options.batch_limit * mock.CONTEXT,
    )

    def make_lane(job: Job | ScoreJob) -> Lane:
        model = mock.MASK_ID, Family("mock", None)
        if isinstance(job, ScoreJob):
            return ScoreLane(job, *model)
        return (_ScriptedInfill if job.template else _Scripted)(job, *model)

    return Backend(info, MockRunner(options.mock_delay, heartbeat), make_lane, 2**20)
