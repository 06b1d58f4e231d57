"""How a checkpoint will run here: its number format and kernels, and whether it fits."""

from __future__ import annotations

from ctypes import CDLL
from dataclasses import dataclass, replace
from functools import partial

import torch

from model import hardware
from model.architecture import Architecture
from model.errors import LoadError
from model.kernels.compiler import native_library
from model.kernels.native import NativeKernels, NativeLinear
from model.kernels.onednn import OneDnnLinear
from model.kernels.plain import Kernels, Linear
from model.kernels.tuning import MakeLinear, fastest

_SMALL_MODEL = 20_000_000  # parameters below which 16 bits would gain nothing
_HEADROOM = 1.05  # activations and the least cache, over the weights


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    stored_as_bfloat16: bool
    device: torch.device
    dtype: torch.dtype  # of the arithmetic and the K/V pool
    eager: bool = False

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def library(self) -> CDLL | None:
        usable = self.device.type == "cpu" and self.dtype == torch.float32 and not self.eager
        return native_library() if usable else None

    @property
    def weight_bytes(self) -> int:
        """The least that the weights can take under this plan."""
        widened_on_use = self.stored_as_bfloat16 and self.library is not None
        return self.architecture.parameters * (2 if widened_on_use else self.dtype.itemsize)

    def fits(self, free_bytes: int) -> bool:
        return self.weight_bytes * _HEADROOM <= free_bytes

    def kernels(self) -> Kernels:
        if self.library and (native := NativeKernels(self.library)).fits(self.architecture):
            return native
        return Kernels()

    def choose_linear(self) -> MakeLinear:
        candidates: list[MakeLinear] = []
        if self.library:
            candidates.append(partial(NativeLinear, self.library))
        widened_bytes = self.architecture.parameters * self.dtype.itemsize
        if not candidates or 2 * widened_bytes < hardware.free_bytes(self.device):
            if self.device.type == "cpu":
                candidates.append(lambda weight: OneDnnLinear(weight.to(self.dtype)))
            candidates.append(lambda weight: Linear(weight.to(self.dtype)))
        stored = torch.bfloat16 if self.stored_as_bfloat16 else self.dtype
        return fastest(candidates, self.architecture, stored, self.dtype, self.device)


def make_plan(
    source: str,
    architecture: Architecture,
    stored_as_bfloat16: bool,
    device: torch.device,
    dtype: str = "auto",
    eager: bool = False,
) -> Plan:
    """The fastest plan that fits. If none does, the error gives a command that would."""
    free = hardware.free_bytes(device)
    plans = [
        Plan(architecture, stored_as_bfloat16, device, choice, eager)
        for choice in (
            _dtypes(architecture, device) if dtype == "auto" else [getattr(torch, dtype)]
        )
    ]
    for plan in plans:
        if plan.fits(free):
            return plan

    wanted = plans[-1]
    narrow = replace(wanted, dtype=torch.bfloat16)
    ways_out = {f"--model {source} --device {device} --dtype bfloat16": narrow.fits(free)}
    if device.type != "cpu":
        cpu_bytes = hardware.free_bytes(torch.device("cpu"))
        ways_out[f"--model {source} --device cpu"] = narrow.fits(cpu_bytes)
    flags = next((flags for flags, fits in ways_out.items() if fits), "--model demo")
    raise LoadError(
        f"not enough memory: {source} needs {wanted.weight_bytes * _HEADROOM / 1e9:.1f} GB in "
        f"{wanted.dtype_name}, but {device} has {free / 1e9:.1f} GB free. Free some, or run: "
        f"unmask serve {flags}"
    )


def _dtypes(architecture: Architecture, device: torch.device) -> list[torch.dtype]:
    """What `auto` may pick, fastest first."""
    fast_bfloat16 = hardware.has_fast_bfloat16(device)
    if architecture.parameters < _SMALL_MODEL:
        return [torch.float32]
    if device.type != "cpu":
        return [torch.bfloat16 if fast_bfloat16 else torch.float16]
    return [torch.bfloat16] if fast_bfloat16 else [torch.float32, torch.bfloat16]
