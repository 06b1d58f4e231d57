"""Compute a roofline bound for a step of DiffusionGemma Q4_K_M on several GPUs, without a GPU.

A kernel launch takes at least the largest of three times: bytes read / memory bandwidth, multiplies
(padding included) / peak tensor core rate, and instructions / issue rate. The launches come from a
dry run with each kernel's first tile, and the instructions are counted in the code compiled for
that GPU. The sum is a lower bound, not a measurement. A second sum also counts the bytes written,
though many of them stay in L2.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from typing import Any, NamedTuple

from tests.support.compile_ahead import describe, use_card  # first, as it sets Triton's variables

# isort: split
from benchmarks.gpu.models import GEMMA_EXPERTS_IN_USE
from tests.support.dry_run import dry_run

CONTEXT = 1024
CANVAS = 256
EXPERTS = 128
ACTIVE = 8


class Rates(NamedTuple):
    """These are for each second, from NVIDIA's data sheets, at the boost clock."""

    capability: int
    bytes: float
    multiplies: float  # in 16 bits, with float32 sums; int8 has four times as many
    instructions: float  # of one thread


CARDS = {
    "RTX 3090": Rates(86, 936e9, 35.6e12, 82 * 128 * 1.695e9),
    "RTX 4090": Rates(89, 1008e9, 82.6e12, 128 * 128 * 2.52e9),
}


class Times(NamedTuple):
    read: float
    multiply: float
    issue: float
    write: float

    @property
    def bound(self) -> float:
        return max(self.read, self.multiply, self.issue)


def rows_by_expert() -> list[int]:
    draws = random.Random(0)
    chosen = (draws.sample(range(GEMMA_EXPERTS_IN_USE), ACTIVE) for _ in range(CANVAS))
    return list(Counter(expert for row in chosen for expert in row).values())


def expert_passes(sizes: list[int]) -> list[int]:
    """Count the passes over the inputs that all experts make with each size of tile."""
    passes = [0] * len(sizes)
    for left in rows_by_expert():
        for number, size in enumerate(sizes):
            while left > (size // 2 if size != sizes[-1] else 0):
                passes[number] += 1
                left -= size
    return passes


def loop_runs(launch: Any, loops: int) -> tuple[list[float], float]:
    """Return how often each main loop's body runs, over all programs, and the code around them."""
    given = launch.arguments
    programs = math.prod(launch.grid)
    if launch.name == "_matmul":
        return [programs / launch.grid[2] * given["inputs"] / given["BK"]], programs
    if launch.name == "_transposed_matmul":
        return [programs / launch.grid[2] * given["outputs"] / 64], programs
    if launch.name == "_grouped_matmul":
        passes = [
            launch.grid[0] * n for n in expert_passes([given["BM"] >> n for n in range(loops)])
        ]
        return [each * given["inputs"] / given["BK"] for each in passes], sum(passes) / loops
    if launch.name == "_attention":
        units = CANVAS * given["HEADS"] / given["BM"] * given["SIZE"] / given["VALUES"]
        splits = max(1, given["programs"] // units)
        return [units * math.ceil((CONTEXT + CANVAS) / given["BN"])], units * splits
    if launch.name == "_route":
        return [programs * 256 / (4096 // given["BLOCK"])] * loops, programs
    return [], programs


def times_of(launch: Any, kernels: dict[Any, Any], rates: Rates) -> Times:
    read = launch.bytes - launch.written
    if launch.variant is None:  # one of torch's few small kernels
        return Times(read / rates.bytes, 0, 0, 0)
    if launch.name == "_grouped_matmul":
        read -= launch.arguments["weight"] * (1 - GEMMA_EXPERTS_IN_USE / EXPERTS)
    if launch.name == "_look_up":  # which reads one block of 64 rows for each token
        read -= launch.arguments["weight"] * (1 - 32 * CANVAS / launch.arguments["half"])
    if launch.variant not in kernels:
        kernels[launch.variant] = describe(launch.variant)
    kernel = kernels[launch.variant]
    loops = sorted(kernel["loops"], key=lambda loop: -loop["HMMA"] - loop["IMMA"])
    runs, outer_runs = loop_runs(launch, len(loops))
    # All the code outside the main loops counts as run once, its untaken branches too.
    instructions = outer_runs * (kernel["instructions"] - sum(loop.total() for loop in loops))
    multiplies = 0.0
    for loop, count in zip(loops, runs, strict=True):
        instructions += count * loop.total()
        multiplies += count * (2048 * loop["HMMA"] + 4096 / 4 * loop["IMMA"])
    return Times(
        read / rates.bytes,
        kernel["warps"] * multiplies / rates.multiplies,
        32 * kernel["warps"] * instructions / rates.instructions,
        launch.written / rates.bytes,
    )


def report(card: str, rates: Rates) -> None:
    launches: list[Any] = []
    dry_run(
        model="DiffusionGemma",
        stored="Q4_K_M",
        gigabytes=24,
        capability=divmod(rates.capability, 10),
        context=CONTEXT,
        few_graphs=True,
        on_step=lambda step, _: launches.extend(step),
    )
    use_card(rates.capability)
    kernels: dict[Any, Any] = {}
    by_kind: dict[str, list[Times]] = {}
    for launch in launches:
        kind = launch.name if launch.name.endswith(("_matmul", "_attention")) else "rest"
        by_kind.setdefault(kind, []).append(times_of(launch, kernels, rates))
    every = [each for times in by_kind.values() for each in times]
    total = sum(each.bound for each in every)
    with_writes = sum(max(each.bound, each.read + each.write) for each in every)
    print(
        f"{card}: at least {1000 * total:.1f} ms in {len(launches)} launches, "
        f"or {1000 * with_writes:.1f} ms with its writes"
    )
    for kind, times in by_kind.items():
        sums = zip(Times._fields, zip(*times, strict=True), strict=True)
        parts = ", ".join(f"{name} {1000 * sum(values):.1f}" for name, values in sums)
        print(f"  {kind:18} {1000 * sum(each.bound for each in times):5.1f} ms ({parts})")


if __name__ == "__main__":
    for name, its_rates in CARDS.items():
        report(name, its_rates)
