"""The benchmarks share a standard request, and a fair way to time runs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]


def workload(variant: int = 0) -> Json:
    """Make the standard request: 128 tokens in and 128 out, in blocks of 32, one token a step."""
    prompt = list(range(100 + variant, 228 + variant))
    return {"prompt": prompt, "max_tokens": 128, "block_length": 32, "steps": 128}


def interleaved(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Give each run's median seconds. The runs alternate, so that noise slows them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for round_ in range(rounds):
        for name in list(runs)[:: -1 if round_ % 2 else 1]:
            began = time.perf_counter()
            runs[name]()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}
