"""Time one forward pass in every format, and compare with llama.cpp and the CPU's peak rates.

A pass starts from an empty KV cache and computes one row of logits, as in llama-bench. The
single-row case is 16 steps of a causal reply.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.checkpoints import smol
from benchmarks.harness import machine
from benchmarks.llama_cpp import LlamaCpp
from model.backends.native import compiler
from model.checkpoint.files import Checkpoint
from model.runtime.fitting import make_plan
from model.runtime.footprint import Footprint
from model.runtime.plan import Plan
from model.runtime.runner import DecoderRunner
from model.spans import Grid, Span
from tests.support.models import load_runner, pages

ROWS = (1, 32, 256)
OURS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
THEIRS = ("F16", "BF16", "Q8_0", "Q4_K_M", "Q4_0", "IQ4_NL")


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def pass_seconds(runner: DecoderRunner, rows: int) -> float:
    spans = [
        Span(range(100, 100 + rows), at, [at + rows - 1], pages(at + rows), True, Grid(1))
        for at in range(16 if rows == 1 else 1)
    ]
    return seconds_of(lambda: [runner.run([span]) for span in spans]) / len(spans)


class Limits:
    """This runs the loops of peak.c."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as built:
            flags = [compiler.HOST, *compiler.FLAGS, "-fopenmp", f"-I{compiler.SOURCE.parent}"]
            source = Path(__file__).with_name("peak.c")
            subprocess.run(["cc", *flags, source, "-o", built.name], check=True)
            self.library = ctypes.CDLL(built.name)
        self.library.multiply_bytes.restype = ctypes.c_double
        self.memory = torch.ones(2**28)

    def byte_matmuls_a_second(self) -> float:
        began = time.perf_counter()
        count = self.library.multiply_bytes(ctypes.c_int64(3 * 10**7), 1, (ctypes.c_int32 * 16)())
        return count / (time.perf_counter() - began)

    def bytes_a_second(self) -> float:
        arguments = ctypes.c_void_p(self.memory.data_ptr()), ctypes.c_int64(self.memory.nbytes)
        return self.memory.nbytes / seconds_of(partial(self.library.read_bytes, *arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="1.7B", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    folder = smol(options.size)
    limits = Limits()
    peaks = []
    reads = []
    shape = Checkpoint(folder).architecture
    plan = Plan(shape, True, torch.device("cpu"))
    print(f"{machine()}\n--dtype auto is {make_plan('smol', plan).dtype_name}")
    for kind in THEIRS if options.llama_cpp else ():  # first, while there is memory to make them
        LlamaCpp(options.llama_cpp).file(folder, kind)
    runners = {name: load_runner(folder, cache_tokens=256, **each) for name, each in OURS.items()}
    size = {
        name: Footprint(
            Plan(shape, True, plan.device, quantize=each.get("quantize", "none"))
        ).step_bytes
        for name, each in OURS.items()
    }

    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        for rows, repeats in zip(ROWS, (3, 5, 1), strict=True):
            for name in list(runners) * repeats:
                times[name, rows].append(pass_seconds(runners[name], rows))
            peaks.append(limits.byte_matmuls_a_second())
            reads.append(limits.bytes_a_second())
        for kind in THEIRS if options.llama_cpp else ():
            seconds, size[f"llama.cpp {kind}"] = LlamaCpp(options.llama_cpp).passes(folder, kind)
            for rows in ROWS:
                times[f"llama.cpp {kind}", rows].append(seconds[rows])

    median = {key: statistics.median(each) for key, each in times.items()}
    for name in size:
        columns = "".join(f"{1000 * median[name, rows]:8.1f} ms for {rows}" for rows in ROWS)
        rate = size[name] / median[name, 1] / 1e9
        print(f"{name:18}{size[name] / 1e9:5.2f} GB{columns}, one row at {rate:.1f} GB/s")
    # After the last layer's attention, only the wanted row goes on.
    last = [shape.parameters()[f"layers.0.{name}"].size for name in ("out", "gate_up", "down")]
    matmuls = 32 * shape.sizes["matrix"] - 31 * sum(last) + shape.sizes["embedding"]
    peak = statistics.median(peaks)
    print(
        f"peaks: {statistics.median(reads) / 1e9:.1f} GB/s, {peak / 1e9:.0f} G byte matmuls/s. "
        f"32 rows in int8 take {median['int8', 32] * peak / matmuls:.2f} times the peak's time"
    )


if __name__ == "__main__":
    main()
