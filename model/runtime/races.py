"""Check a kernel against the reference, and race its tiles."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from model.runtime import hardware
from model.runtime.graphs import capture_on_cuda
from model.runtime.trials import Case

log = logging.getLogger("unmask.model")

_LEAST_CALLS = 6  # in one timed graph, so that its own launch counts for little
_ROUNDS = 3
_LONG_ROUND = 0.01  # seconds, after which one round is enough
_MARGIN = 1.02  # what a later tile must win by, so that noise seldom decides


class Wrong(Exception):
    """A kernel fails or differs from the reference. The message completes "it ..."."""


def check(case: Case, expected: Sequence[Tensor], tolerance: float) -> None:
    device = expected[0].device
    try:
        errors = [
            (ours.float() - right.float()).norm() / right.float().norm()
            for ours, right in zip(case.results(), expected, strict=True)
        ]
        error = torch.stack(errors).max().item()
    except Exception as failure:  # a compiler can raise anything
        raise Wrong(describe_failure(failure, device)) from failure
    if not error < tolerance:
        raise Wrong(f"differs from torch by {error:.1%}")


def describe_failure(failure: BaseException, device: torch.device) -> str:
    hardware.check_device(device)  # if it is lost, this process must be replaced
    while failure.__cause__:
        failure = failure.__cause__
    cause = str(failure).strip().rpartition("\n")[2][:200]
    return f"fails ({type(failure).__name__}: {cause})"


def race(
    case: Case,
    expected: Sequence[Tensor],
    tolerance: float,
    tiles: dict[str, Any],
    seconds_of: Callable[[Case], float],
) -> None:
    """Put the fastest right tile in `tiles`, for each of the case's keys that has none yet."""
    for key, candidates in case.tuned:
        if key in tiles:
            continue
        winner = None
        best = math.inf
        problem = None
        for tile in candidates:
            tiles[key] = tile
            try:
                check(case, expected, tolerance)
            except Wrong as wrong:
                log.debug("%s: %s is passed over, because it %s", key, tile, wrong)
                problem = problem or wrong
                continue
            seconds = seconds_of(case) if len(candidates) > 1 else 0.0
            log.debug("%s: %s takes %.1f us", key, tile, 1e6 * seconds)
            if seconds * _MARGIN < best:
                winner = tile
                best = seconds
        if winner is None:
            del tiles[key]
            raise problem or Wrong("has no tile")
        tiles[key] = winner


class Stopwatch:
    """Its graphs share one pool of memory, which is freed with it."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._last_replay: Callable[[], None] | None = None  # a pool ends with its last graph

    def seconds_of(self, case: Case, in_graph: bool = True) -> float:
        """Return the time of one call, made as a pass would make it."""
        calls: list[Callable[[], object]] = list(case.timed() if case.timed else [case.results])
        calls *= -(-_LEAST_CALLS // len(calls))

        def work() -> None:
            for call in calls:
                call()

        run: Callable[[], None] = work
        if in_graph:
            run = self._last_replay = capture_on_cuda(work, self._pool)
        rounds = []
        for _ in range(_ROUNDS):
            torch.cuda.synchronize()
            began = time.perf_counter()
            run()
            torch.cuda.synchronize()
            rounds.append(time.perf_counter() - began)
            if rounds[-1] > _LONG_ROUND:
                break
        return min(rounds) / len(calls)
