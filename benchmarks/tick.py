"""This benchmark times the worker's own share of a GPU tick: all of it but the graph's replay.

It runs on the CPU, with a replay that returns at once. So it leaves out
the pinned copy, the launch and the wait, which only a GPU can time.
"""

from __future__ import annotations

import argparse
import cProfile
import os
import pickle
import pstats
import random
import statistics
import time

os.environ["TRITON_INTERPRET"] = "1"

import torch

from api.cli.bench import machine
from benchmarks.timing import workload
from engine.worker.scheduler import Scheduler
from model.batch import Padding
from model.runtime.graphs import Graph, Output
from model.runtime.runner import DecoderRunner
from tests.support.fixtures import RANDOM_LLADA
from tests.support.models import load_runner
from tests.support.worker import Loop, job


def instant_runner() -> DecoderRunner:
    runner = load_runner(RANDOM_LLADA, kernels="triton")
    sampled = torch.tensor([[9, random.random(), 0, 0, 0] for _ in range(32)])
    output = Output(torch.empty(32, 1), sampled)
    shape = Padding(1, 32, 0)
    runner.graphs.by_shape[shape] = Graph(runner, shape, 4096, lambda _: lambda: output)
    runner.compute = lambda _: output  # a block's first step, which is eager
    return runner


def scheduler_for(runner: DecoderRunner, streamed: bool) -> Scheduler:
    loop = Loop(runner, [job(**workload(), report_steps=streamed)])
    loop.scheduler.send = pickle.dumps
    return loop.scheduler


def ticks(runner: DecoderRunner, streamed: bool, requests: int) -> list[float]:
    seconds = []
    for _ in range(requests):
        scheduler = scheduler_for(runner, streamed)
        while not scheduler.idle:
            began = time.perf_counter()
            scheduler.step()
            seconds.append(time.perf_counter() - began)
        assert len(seconds) % workload()["steps"] == 0, "a request ended early"
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    profiled, instant = parser.parse_args().profile, instant_runner()
    print(machine())
    for is_streamed in (False, True):
        times = ticks(instant, is_streamed, 50)
        print(
            f"streamed: {is_streamed}; a tick takes {1000 * statistics.median(times):.3f} ms "
            f"(median), {1000 * statistics.mean(times):.3f} ms (mean)"
        )
    if profiled:
        with cProfile.Profile() as profile:
            ticks(instant, True, 20)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(25)
