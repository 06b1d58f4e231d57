"""A mock model that replays a scripted reply through the real lanes and loop, without torch."""

from __future__ import annotations

import fcntl
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from engine.messages import Job, ModelInfo
from engine.params.options import EngineOptions
from engine.text import mock
from engine.worker.factory import LaneFactory
from engine.worker.lanes.rules import Block, Predictions, Rule
from engine.worker.loaded import LoadedModel
from engine.worker.methods.masked import MaskedDiffusion
from engine.worker.room import RoomRequests
from model.errors import NotEnoughMemory
from model.families.family import Family
from model.spans import Prediction, Span

_CARD_SIZE = 100


class _MockMethod(MaskedDiffusion):
    def rule(self, job: Job) -> Rule:
        return _Scripted(job, super().rule(job))


class _Scripted(Rule):
    """Wraps a rule: that rule chooses the positions, and the job's script supplies the tokens."""

    def __init__(self, job: Job, rule: Rule) -> None:
        self.job = job
        self.rule = rule
        self.can_speculate = rule.can_speculate
        self.revises = rule.revises

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        assert isinstance(predictions, dict)  # the lane's dict, so token details see our edits
        script = self.job.script
        first = len(self.job.prompt)
        has_logprobs = self.job.top_logprobs is not None or self.job.decoding.rule
        for position, prediction in predictions.items():
            offset = position - first
            if offset < len(script):
                prediction = prediction._replace(token=script[offset])
                predictions[position] = prediction
            if has_logprobs:
                logprob = math.log(prediction.confidence)
                top_logprobs = ((prediction.token, logprob),)
                predictions[position] = prediction._replace(
                    logprob=logprob, top_logprobs=top_logprobs
                )
        return self.rule.step(block, predictions, step)


class MockRunner:
    """Predicts a span's targets, or else the end token, most confidently at earlier positions."""

    def __init__(self, delay: float, heartbeat: Callable[[], None]) -> None:
        self.delay = delay
        self.heartbeat = heartbeat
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
    method = _MockMethod(Family("mock", None), mock.MASK_ID)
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
        method=method.info,
        cache_tokens=options.cache_tokens or options.batch_limit * mock.CONTEXT,
    )

    runner = MockRunner(options.mock_delay, heartbeat)
    return LoadedModel(info, runner, LaneFactory(method), token_budget=2**20)


def take_mock_memory(size: int, room: RoomRequests) -> None:
    """Take `size` percent of an imaginary card, which all of one server's workers share.

    Each percent is a lock on one byte of /dev/zero. Like a real card's memory, it is freed when its
    process exits, however that happens.
    """
    if not size:
        return
    card = os.open("/dev/zero", os.O_WRONLY)
    start = os.getppid() * _CARD_SIZE
    while True:
        free = 0
        for place in range(start, start + _CARD_SIZE):
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(card, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                free += 1
            if free == size:
                return
        fcntl.lockf(card, fcntl.LOCK_UN)
        if size > _CARD_SIZE or not room.ask("cpu", is_required=True):
            raise NotEnoughMemory(f"not enough memory: --mock-size is {size}, but {free} is free")
