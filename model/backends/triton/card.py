"""The GPU that kernels run on: its properties, its autotuned tiles, and kernel launches."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from model.backends.triton.compiler import Launch
from model.batch import STEP_ROWS

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Kernels are tuned at these row counts. A pass rounds its row count up to the next of them.
TUNED_ROWS = (16, 32, 64, 128, 256, 512, 1024)
# Compute capabilities whose int8 is at least 2x as fast as 16-bit floats (4x on a GeForce).
_FAST_INT8 = {(8, 6), (8, 9), (12, 0)}
_COUNTERS = 2**15  # enough for the router of a pass of half a million rows


Tile = TypeVar("Tile")


def tuned_rows(rows: int) -> int:
    return next((tuned for tuned in TUNED_ROWS if tuned >= rows), TUNED_ROWS[-1])


def offsets_of(fields: Sequence[str]) -> Any:
    """Return each field's index as an attribute of a constexpr, for use inside kernels."""
    indices = {name: index for index, name in enumerate(fields)}
    offsets = tl.constexpr(SimpleNamespace(**indices))
    vars(offsets).update(indices)  # where Triton 3.6 looks for them when it hashes a kernel
    return offsets


class Card:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the activation dtype."""
        self.dtype = dtype
        # These three defaults are for Triton's interpreter.
        self.processors = 1  # streaming multiprocessors (SMs)
        self.capability = (8, 0)
        self.shared_memory = 99 * 1024
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.processors = properties.multi_processor_count
            self.capability = (properties.major, properties.minor)
            self.shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.tiles: dict[str, Any] = {}  # the autotuned tile for each tuning key
        self.rounds_activations = False  # to int8 in groups, in passes larger than a step
        self.recorded: list[Launch] | None = None  # if set, launches are recorded here, not run
        # Atomic counters, which kernels reset to zero after use. `arrivals` counts the finished
        # programs of each tile, and `tallies` the rows routed to each expert.
        self.arrivals = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
        self.tallies = torch.zeros_like(self.arrivals)
        # Offloaded experts are copied here before they run. All layers share it.
        self.staging = torch.empty(0, dtype=torch.uint8, device=device)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton can use tensor cores here. It does not use Turing's."""
        return self.capability >= (8, 0)

    @property
    def has_fast_int8(self) -> bool:
        return self.capability in _FAST_INT8

    @property
    def has_warpgroups(self) -> bool:
        """Whether this is Hopper, which multiplies larger tiles and has more shared memory."""
        return self.capability[0] == 9

    def rounds(self, rows: int) -> bool:
        """Whether a pass with this many rows may quantize its activations in groups."""
        return self.rounds_activations and rows > STEP_ROWS

    def tile(self, key: str, candidates: Sequence[Tile]) -> Tile:
        return self.tiles.get(key) or candidates[0]

    def options(self, warps: int, stages: int) -> dict[str, int]:
        """Return the compiler's options for a kernel with a main loop."""
        options = {"num_warps": warps, "num_stages": stages}
        if not self.has_warpgroups:
            # Otherwise ptxas may spill registers for an occupancy that shared memory rules out.
            options["maxnreg"] = 255
        return options

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        if self.capability >= (9, 0):  # see `wait_for_inputs`
            options["launch_pdl"] = True
        if self.recorded is None:
            kernel[tuple(grid)](*arguments, **options)
        else:
            self.recorded.append(Launch.of(kernel, arguments, options))

    def reserve_staging(self, size: int) -> None:
        """This may move the buffer, so it must come before any graph is captured."""
        if size > len(self.staging):
            self.staging = self.staging.new_empty(size)

    def partial_sums(self, words: int) -> torch.Tensor:
        """Return a workspace for the partial results of programs that split a tile."""
        return self.arrivals.new_empty(words) if words else self.arrivals


@triton.jit
def wait_for_inputs() -> None:
    """Wait for the previous kernel. Every kernel must call this before it touches memory.

    From Hopper on, a kernel starts while the previous one is still running (programmatic dependent
    launch), which hides the launch latency.
    """
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def arrives_last(arrivals: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program as finished, and return whether it is the last of `programs`.

    The last program sees the others' stores, and resets the counter.

    A step has too few tiles to fill a GPU, so several programs may split one (split-K). Each stores
    its partial result, and the last sums them in a fixed order. That needs no second launch, and
    unlike atomic adds it is deterministic.
    """
    tl.debug_barrier()  # so that every thread's stores precede the one thread's atomic
    is_last = tl.atomic_add(arrivals, 1) == programs - 1
    if is_last:
        tl.store(arrivals, 0)
    return is_last


@triton.jit
def sum_splits(
    sums: tl.tensor, partial_sums: tl.tensor, arrivals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add up a tile over the grid's third axis. Return the sums, and whether they are complete."""
    BN: tl.constexpr = sums.shape[0]
    BM: tl.constexpr = sums.shape[1]
    splits = tl.num_programs(2)
    is_whole = splits == 1
    if splits > 1:
        slot = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        within = tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
        parts = partial_sums.to(tl.pointer_type(tl.float32)) + slot * splits * BN * BM + within
        tl.store(parts + tl.program_id(2) * BN * BM, sums)
        is_whole = arrives_last(arrivals + slot, splits)
        if is_whole:
            sums = tl.zeros([BN, BM], tl.float32)
            for other in range(splits):
                sums += tl.load(parts + other * BN * BM, cache_modifier=".cg")
    return sums, is_whole
