"""A model that says what it is told to, through the real lane and loop. Free of torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from engine import mock
from engine.messages import Job, ModelInfo, Progress
from engine.options import EngineOptions
from engine.worker.backend import Backend
from engine.worker.diffusion import DiffusionLane
from engine.worker.lane import Lane
from model.families.family import Family
from model.spans import Prediction, Span


class MockLane(DiffusionLane):
    def _step(self, predictions: dict[int, Prediction]) -> list[Progress]:
        script, first = self.job.script, len(self.job.prompt)
        scripted = {
            at: guess._replace(token=script[at - first]) if at - first < len(script) else guess
            for at, guess in predictions.items()
        }
        return super()._step(scripted)


class MockRunner:
    """Predicts the end of the text everywhere, and is surest of the earliest positions."""

    def __init__(self, delay: float, heartbeat: Callable[[], None]) -> None:
        self.delay, self.heartbeat = delay, heartbeat

    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        if self.delay:
            time.sleep(self.delay)
        self.heartbeat()
        return [
            [Prediction(mock.END_ID, rank / 20) for rank in range(len(span.wanted))]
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

    def make_lane(job: Job) -> Lane:
        return MockLane(job, mock.MASK_ID, Family("mock", None))

    return Backend(info, MockRunner(options.mock_delay, heartbeat), make_lane, 2**20)
