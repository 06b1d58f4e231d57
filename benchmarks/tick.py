"""Time the worker's CPU overhead in a GPU tick: everything except the CUDA graph replay.

That covers the scheduler, the lane and its update rule, building the batch, reading the predictions
and pickling the report. It runs on the CPU with a replay that returns at once, so it leaves out the
pinned-memory copy, the launch and the synchronization, which need a GPU to time.
"""

from __future__ import annotations

import argparse
import cProfile
import functools
import os
import pickle
import pstats
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import torch

from api.cli.bench import machine
from engine.messages import Job
from engine.worker.scheduler import Scheduler
from model.backends.triton.backend import TritonBackend
from model.backends.triton.card import Card
from model.batch import Bucket
from model.checkpoint.files import Checkpoint
from model.kv_cache import cache_shape
from model.runtime.graphs import buckets_up_to
from model.runtime.runner import DecoderRunner
from model.sampling import SAMPLED_FIELDS
from tests.support.fixtures import real_shape
from tests.support.worker import Loop, job

CPU = torch.device("cpu")
CACHE_TOKENS = 16384
CONTEXTS = {"LLaDA-8B": 128, "DiffusionGemma": 8000}


def instant_runner(model: str) -> DecoderRunner:
    """Return a runner at the model's real shape, which has no weights and no cache."""
    with tempfile.TemporaryDirectory() as parent:
        family = Checkpoint(real_shape(Path(parent, model), model)).family
    shape = family.architecture
    assert shape
    network: Any = SimpleNamespace(
        architecture=shape,
        backend=TritonBackend(Card(CPU, torch.bfloat16)),
        device=CPU,
        embedding=SimpleNamespace(is_on_host=False),
        split_experts=[],
        norm=SimpleNamespace(weight=torch.empty(0, dtype=torch.bfloat16)),
    )
    cache: Any = SimpleNamespace(shape=cache_shape(shape, CACHE_TOKENS))
    runner: Any = DecoderRunner(network, cache)
    runner.family = family
    runner.graphs.make_buffer(runner, Bucket(1024, 256))
    for bucket in buckets_up_to(Bucket(1024, 256)):
        table = torch.rand(SAMPLED_FIELDS, bucket.wanted)
        table[0] = table[-1] = torch.randint(100, 100_000, [bucket.wanted])
        runner.graphs.replays[bucket] = functools.partial(lambda each: each, table)
    return runner


def request_for(runner: Any, model: str) -> Job:
    prompt = range(100, 100 + CONTEXTS[model])
    if model == "LLaDA-8B":
        return job(prompt, 128, 32)
    own = {name: value for name, value in runner.family.defaults.items() if name != "block_length"}
    return job(prompt, 256, 256, **own)


def ticks(runner: DecoderRunner, request: Job, count: int, profile: Any = None) -> list[float]:
    """Return the seconds of the ticks that follow a block's first step."""
    seconds = []
    for _ in range(count):
        scheduler: Scheduler = Loop(runner, [request], CACHE_TOKENS).scheduler
        scheduler.send = pickle.dumps  # type: ignore[assignment]
        while not scheduler.idle:
            lane: Any = scheduler.running.get(request.key)
            if not lane or not lane.predictions:
                scheduler.step()
                continue
            began = time.perf_counter()
            profile.runcall(scheduler.step) if profile else scheduler.step()
            seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    is_profiled = parser.parse_args().profile
    print(machine())
    for model, context in CONTEXTS.items():
        runner = instant_runner(model)
        request = request_for(runner, model)
        for is_streamed in (False, True):
            seconds = ticks(runner, replace(request, report_steps=is_streamed), 20)
            print(
                f"{model}, {context} tokens of context, {'' if is_streamed else 'not '}streamed: "
                f"{1000 * statistics.median(seconds):.3f} ms (median of {len(seconds)})"
            )
    if is_profiled:
        profile = cProfile.Profile()
        ticks(runner, request, 20, profile)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(30)


if __name__ == "__main__":
    main()
