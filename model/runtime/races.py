"""Check a kernel against the reference, and autotune it by timing its tile configurations."""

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

_MIN_CALLS = 6  # per timed graph, to amortize the cost of launching the graph
_ROUNDS = 3
_LONG_ROUND_SECONDS = 0.01  # a round that takes longer than this is not repeated
_MARGIN = 1.02  # a later tile must be this much faster to win, so that noise seldom decides


class KernelCheckError(Exception):
    """A kernel fails or differs from the reference. The message is a verb phrase: "fails ..."."""


def check(case: Case, expected: Sequence[Tensor], tolerance: float) -> None:
    device = expected[0].device
    try:
        errors = [
            (actual.float() - reference.float()).norm() / reference.float().norm()
            for actual, reference in zip(case.results(), expected, strict=True)
        ]
        error = torch.stack(errors).max().item()
    except Exception as failure:  # a compiler can raise anything
        raise KernelCheckError(describe_failure(failure, device)) from failure
    if not error < tolerance:
        raise KernelCheckError(f"differs from torch by {error:.1%}")


def describe_failure(failure: BaseException, device: torch.device) -> str:
    hardware.check_device(device)  # raises if the device is unusable, which needs a new worker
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
    """For each of the case's tuning keys not yet in `tiles`, store the fastest correct tile."""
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
            except KernelCheckError as wrong:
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
            raise problem or KernelCheckError("has no tile")
        tiles[key] = winner


class Stopwatch:
    """Times kernels in CUDA graphs.

    The graphs share a memory pool, which is freed with the stopwatch.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # Keeps a graph alive, because a pool is freed with its last graph.
        self._last_replay: Callable[[], None] | None = None

    def seconds_of(self, case: Case, in_graph: bool = True) -> float:
        """Return the seconds per call, launching the kernel as a forward pass would."""
        calls: list[Callable[[], object]] = list(case.timed() if case.timed else [case.results])
        calls *= -(-_MIN_CALLS // len(calls))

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
            if rounds[-1] > _LONG_ROUND_SECONDS:
                break
        return min(rounds) / len(calls)
