"""The card that kernels run on: its properties, the tiles tuned for it, and its launches."""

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
# Kernels are tuned at these numbers of rows. A pass takes the tiles of the next one up.
TUNED_ROWS = (16, 32, 64, 128, 256, 512, 1024)
# These cards multiply int8 at least twice as fast as 16-bit floats, and a GeForce four times.
_FAST_INT8 = {(8, 6), (8, 9), (12, 0)}
_COUNTERS = 2**15  # enough for the router of a pass of half a million rows


Tile = TypeVar("Tile")


def tuned_rows(rows: int) -> int:
    return next((each for each in TUNED_ROWS if each >= rows), TUNED_ROWS[-1])


def offsets_of(fields: Sequence[str]) -> Any:
    """Return the place of each field by its name, as constants that a kernel can use."""
    places = {name: place for place, name in enumerate(fields)}
    offsets = tl.constexpr(SimpleNamespace(**places))
    vars(offsets).update(places)  # where Triton 3.6 looks for them when it hashes a kernel
    return offsets


class Card:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        self.dtype = dtype
        self.processors = 1  # these three are for the interpreter
        self.capability = (8, 0)
        self.shared_memory = 99 * 1024
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.processors = properties.multi_processor_count
            self.capability = (properties.major, properties.minor)
            self.shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.tiles: dict[str, Any] = {}  # the winners of the races at start-up
        self.rounds_activations = False  # to int8 in groups, in passes larger than a step
        self.recorded: list[Launch] | None = None  # with a list, launches are noted and not run
        # Kernels count in these, and leave them at zero: programs by tile, and rows by expert.
        self.arrivals = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
        self.tallies = torch.zeros_like(self.arrivals)

    @property
    def has_tensor_cores(self) -> bool:
        """Triton does not use those of Turing."""
        return self.capability >= (8, 0)

    @property
    def has_fast_int8(self) -> bool:
        return self.capability in _FAST_INT8

    @property
    def has_warpgroups(self) -> bool:
        """Hopper multiplies larger tiles at once, and has the shared memory for them."""
        return self.capability[0] == 9

    def rounds(self, rows: int) -> bool:
        return self.rounds_activations and rows > STEP_ROWS

    def tile(self, key: str, candidates: Sequence[Tile]) -> Tile:
        return self.tiles.get(key) or candidates[0]

    def options(self, warps: int, stages: int) -> dict[str, int]:
        """Return the compiler's options for a kernel with a main loop."""
        options = {"num_warps": warps, "num_stages": stages}
        if not self.has_warpgroups:  # or ptxas may spill to fit programs that shared memory cannot
            options["maxnreg"] = 255
        return options

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        if self.capability >= (9, 0):  # see `wait_for_inputs`
            options["launch_pdl"] = True
        if self.recorded is None:
            kernel[tuple(grid)](*arguments, **options)
        else:
            self.recorded.append(Launch.of(kernel, arguments, options))

    def partial_sums(self, words: int) -> torch.Tensor:
        """Return room for the programs that share a tile to leave their results in."""
        return self.arrivals.new_empty(words) if words else self.arrivals


@triton.jit
def wait_for_inputs() -> None:
    """Every kernel calls this before it touches memory.

    From Hopper on, a kernel starts while the one before it is still running (programmatic
    dependent launch), which hides the latency of its launch. It must then wait here.
    """
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def arrives_last(arrivals: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program in. The last of `programs` sees the others' stores, and clears the count.

    A step has too few tiles to fill a card, so several programs may share one. Each stores its
    part, and the last adds them up in a fixed order. That needs no second launch, and unlike
    atomic additions it gives the same bits every time.
    """
    tl.debug_barrier()  # so that every thread's stores precede the one thread's atomic
    is_last = tl.atomic_add(arrivals, 1) == programs - 1
    if is_last:
        tl.store(arrivals, 0)
    return is_last
