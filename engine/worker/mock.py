"""The mock model says what it is told to, through the real lane and loop, with no torch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from engine.messages import Job, ModelInfo, ScoreJob
from engine.params.options import EngineOptions
from engine.text import mock
from engine.worker.lanes import LaneFactory
from engine.worker.lanes.base import Lane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.rules import Block, UpdateRule
from engine.worker.loaded import LoadedModel
from model.families.family import Family
from model.spans import Prediction, Span

_LANES = LaneFactory(Family("mock", None), mock.MASK_ID)


def _make_lane(job: Job | ScoreJob) -> Lane:
    if isinstance(lane := _LANES(job), DiffusionLane):
        lane.rule = _Scripted(lane.job, lane.rule)
    return lane


@dataclass(frozen=True)
class _Scripted(UpdateRule):
    job: Job
    rule: UpdateRule

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        after, first = self.rule(block, predictions, step), block.start - len(self.job.prompt)
        tokens = list(after.tokens)
        for index, token in enumerate(self.job.script[first : first + len(tokens)]):
            if block.start + index not in after.masked:
                tokens[index] = token
        if self.job.top_logprobs is not None:
            assert isinstance(predictions, dict)  # the lane's own, from which it takes its details
            for at, each in predictions.items():
                logprob, token = math.log(each.confidence), tokens[at - block.start]
                rivals = ((token, logprob),)[: self.job.top_logprobs]
                predictions[at] = each._replace(logprob=logprob, top_logprobs=rivals)
        return after._replace(tokens=tuple(tokens))


class MockRunner:
    """It predicts each span's targets or the end of the text, and is surest of the earliest."""

    def __init__(self, delay: float, heartbeat: Callable[[], None]) -> None:
        self.delay, self.heartbeat = delay, heartbeat
        self._ends = [Prediction(mock.END_ID, rank / 20) for rank in range(mock.CONTEXT)]

    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        if self.delay:
            time.sleep(self.delay)
        self.heartbeat()
        return [
            [Prediction(token, 0, logprob=-1.0) for token in span.targets]
            or self._ends[: len(span.wanted)]
            for span in spans
        ]

    def check_device(self) -> None:
        pass


def load_mock(options: EngineOptions, heartbeat: Callable[[], None]) -> LoadedModel:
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

    return LoadedModel(info, MockRunner(options.mock_delay, heartbeat), _make_lane, 2**20)
