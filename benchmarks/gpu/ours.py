"""Measure one model in one format, through the worker's own start-up, runner and scheduler."""

from __future__ import annotations

import random
import statistics
import sys
import time
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.models import MODELS, Workload
from benchmarks.gpu.weights import load
from engine.messages import Job
from engine.worker.loaded import LoadedModel
from model.backends.triton.routing import Routes, route
from model.runtime.runner import DecoderRunner
from model.spans import FIRST_PAGE, Sampling, Span
from tests.support.worker import Loop, job


class Phases:
    """Time the start-up by the topics that it reports."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._topic = "importing"
        self._since = time.monotonic()

    def __call__(self, detail: str) -> None:
        now = time.monotonic()
        self.seconds[self._topic] += now - self._since  # type: ignore[assignment]
        self._topic = detail.partition(":")[0].partition(" /")[0]
        self._since = now

    def __str__(self) -> str:
        return ", ".join(f"{topic} {s:.0f} s" for topic, s in self.seconds.items() if s > 0.5)


def median_seconds(work: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def step_span(runner: DecoderRunner, workload: Workload) -> Span:
    """Return a step in the middle of a block, over a cache of random keys."""
    shape = runner.network.architecture
    keys = workload.context + workload.block
    for layer in runner.cache.layers:
        layer[:, FIRST_PAGE : FIRST_PAGE + keys].normal_()
    runner.cache.step_state[2 * FIRST_PAGE : 2 * (FIRST_PAGE + keys)].normal_()
    pages = range(FIRST_PAGE, FIRST_PAGE + keys)
    tokens = random.Random(0).choices(range(shape.vocab_size), k=workload.block)
    span = Span(tokens, workload.context, range(workload.context, keys), array("q", pages))
    span.window_pages = span.pages or () if shape.window else ()
    if shape.is_self_conditioning:
        span.sampling = Sampling(1.0, uncertainty="entropy", schedule_temperature=0.6)
        span.reads_step_state = True
    return span


def experts_in_use(runner: DecoderRunner, span: Span) -> float:
    """Return the mean number in a layer, which decides the bytes that the step must read."""
    counts = []

    def counting(*arguments: Any) -> Routes:
        routes = route(*arguments)
        counts.append(int(routes.counts.count_nonzero()))
        return routes

    with mock.patch("model.backends.triton.backend.route", counting):
        runner.logits([span])
    return statistics.mean(counts)


def by_kernel(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Return each launch's name and seconds. Kernels overlap, so one counts from the last's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    ends = [events[0].time_range.start, *(event.time_range.end for event in events)]
    return [
        (each.name, (each.time_range.end - end) / 1e6)
        for each, end in zip(events, ends, strict=False)
    ]


def kind_of(kernel: str) -> str:
    if kernel.startswith("_"):
        return kernel
    return (
        "cuBLAS"
        if any(word in kernel for word in ("nvjet", "gemm", "cublas", "cutlass"))
        else "torch"
    )


def report_step(loaded: LoadedModel, workload: Workload, bytes_per_second: float) -> None:
    runner = loaded.runner
    assert isinstance(runner, DecoderRunner)
    shape = runner.network.architecture
    span = step_span(runner, workload)
    read_bytes = float(loaded.info.step_bytes)
    in_use = ""
    if shape.experts:
        used = experts_in_use(runner, span)
        in_use = f", {used:.0f} experts in use"
        read_bytes -= (1 - used / shape.experts.count) * expert_bytes(runner)
    runner.run([span])
    seconds = median_seconds(lambda: runner.run([span]), 30)
    read = read_bytes / bytes_per_second
    print(
        f"  a step of {workload.block} rows after {workload.context} tokens{in_use}: "
        f"{1000 * seconds:.2f} ms, {seconds / read:.2f}x the {1000 * read:.2f} ms of reading "
        f"{read_bytes / 1e9:.1f} GB of weights"
    )
    launches = by_kernel(lambda: runner.run([span]))
    counts = Counter(kind_of(name) for name, _ in launches)
    totals = {kind: sum(s for name, s in launches if kind_of(name) == kind) for kind in counts}
    for kind in sorted(totals, key=totals.__getitem__, reverse=True):
        print(f"    {kind:18} {counts[kind]:4} launches {1000 * totals[kind]:7.2f} ms")


def expert_bytes(runner: DecoderRunner) -> int:
    layers: Any = runner.network.layers
    pairs = [getattr(layer, "experts", None) or _stacks_of(layer.mlp) for layer in layers]
    planes = (plane for pair in pairs for stack in pair for plane in stack.weight.planes)
    return sum(plane.nbytes for plane in planes if plane is not None)


def _stacks_of(mlp: Any) -> tuple[Any, ...]:
    return (mlp.gate_up, mlp.down) if hasattr(mlp, "routing") else ()


def request(loaded: LoadedModel, workload: Workload, key: int) -> Job:
    fields: dict[str, Any] = {"steps": workload.steps}
    if "max_denoising_steps" in loaded.info.method.fields:
        fields = {
            name: value for name, value in loaded.info.defaults.items() if name != "block_length"
        }
        fields["max_denoising_steps"] = workload.steps
    return job(workload.prompt_ids(key), workload.tokens, workload.block, key=key, **fields)


def report_requests(loaded: LoadedModel, workload: Workload) -> None:
    def serve(clients: int) -> Loop:
        jobs = [request(loaded, workload, key) for key in range(clients)]
        limits = loaded.info.cache_tokens, 16, loaded.token_budget
        return Loop(loaded.runner, jobs, *limits, make_lane=loaded.make_lane).run()

    passes = serve(1).nfe[0]
    seconds = median_seconds(lambda: serve(1), 3)
    print(
        f"  a request: {seconds:.3f} s in {passes} passes, {workload.tokens / seconds:.0f} tokens/s"
    )
    seconds = median_seconds(lambda: serve(16), 1)
    print(f"  16 clients: {16 * workload.tokens / seconds:.0f} tokens/s")


def main(model: str, how: str, bytes_per_second: float) -> LoadedModel:
    phases = Phases()
    loaded = load(model, how, phases)
    phases("")
    print(f"  {loaded.info.kernels}; {phases}")
    with torch.inference_mode():
        report_step(loaded, MODELS[model], bytes_per_second)
    report_requests(loaded, MODELS[model])
    return loaded


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
