"""Time the published LLaDA algorithm. `unmask bench` runs this as a child process.

It reads the arguments of `time_baseline` as JSON on standard input, and prints the result as JSON.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from model.baseline import Baseline


def time_baseline(
    folder: str, dtype: str, device: str, prompt: list[int], max_tokens: int, runs: int
) -> dict[str, Any]:
    model = Baseline(Path(folder), getattr(torch, dtype), device)
    model.generate(prompt, 2, 2, 2)  # a warm-up
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        token_ids, passes = model.generate(prompt, max_tokens, steps=max_tokens)
        seconds.append(time.perf_counter() - began)
    return {"seconds": statistics.median(seconds), "passes": passes, "token_ids": token_ids}


if __name__ == "__main__":
    print(json.dumps(time_baseline(**json.load(sys.stdin))))
