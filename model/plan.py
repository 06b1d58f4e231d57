"""How a checkpoint will run here: its number format and kernels, and whether it fits."""

from __future__ import annotations

from ctypes import CDLL
from dataclasses import dataclass, replace
from functools import partial

import torch

from model import hardware
from model.architecture import Architecture
from model.errors import LoadError
from model.kernels import native_linear, quantized
from model.kernels.compiler import native_library
from model.kernels.native import NativeKernels
from model.kernels.onednn import OneDnnLinear
from model.kernels.plain import Kernels, Linear
from model.kernels.tuning import MakeLinear, fastest

_SMALL_MODEL = 20_000_000  # parameters below which 16 bits would gain nothing
_HEADROOM = 1.05  # activations and the least cache, over the weights
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    stored_as_bfloat16: bool
    device: torch.device
    dtype: torch.dtype  # of the activations and the K/V pool
    quantize: str = "none"
    eager: bool = False

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def library(self) -> CDLL | None:
        usable = self.device.type == "cpu" and self.dtype == torch.float32 and not self.eager
        return native_library() if usable else None

    @property
    def needed_bytes(self) -> float:
        """The least memory in which this plan can run."""
        return _HEADROOM * self.weight_bytes

    @property
    def weight_bytes(self) -> float:
        stored = 2 if self.stored_as_bfloat16 else 4
        unquantized = stored if self.library else self.dtype.itemsize
        # int4 leaves the head in int8: its errors would go straight into the logits.
        layers, head = {"none": (unquantized,) * 2, "int8": (1, 1), "int4": (5 / 8, 1)}[
            self.quantize
        ]
        shape = self.architecture
        return shape.layer_parameters * layers + shape.table_parameters * (head + stored)

    def kernels(self) -> Kernels:
        if self.library and (native := NativeKernels(self.library)).fits(self.architecture):
            return native
        return Kernels()

    def choose_linear(self, quantize: str) -> MakeLinear:
        candidates = {"none": self._unquantized, "int8": self._int8, "int4": self._int4}[quantize]()
        stored = torch.bfloat16 if self.stored_as_bfloat16 else self.dtype
        return fastest(candidates, self.architecture, stored, self.dtype, self.device)

    # Each gives its format's kernels, the likeliest first and the plain one last.

    def _unquantized(self) -> list[MakeLinear]:
        native: list[MakeLinear] = []
        if self.library:
            native = [partial(native_linear.NativeLinear, self.library)]
            if 2 * replace(self, eager=True).needed_bytes > hardware.free_bytes(self.device):
                return native  # the others would keep bfloat16 weights at twice the size
        kinds = [OneDnnLinear, Linear] if self.device.type == "cpu" else [Linear]
        return [*native, *(partial(_converted, kind, self.dtype) for kind in kinds)]

    def _int8(self) -> list[MakeLinear]:
        if self.device.type != "cpu":
            return [quantized.CublasInt8Linear, quantized.Int8Linear]
        if not (self.library and hasattr(self.library, "linear_int8")):
            return [quantized.OneDnnInt8Linear, quantized.Int8Linear]
        return [
            partial(native_linear.NativeInt8Linear, self.library),
            partial(
                quantized.OneDnnInt8Linear,
                quantize=partial(native_linear.quantize_rows, self.library),
            ),
            quantized.Int8Linear,
        ]

    def _int4(self) -> list[MakeLinear]:
        native = (
            [partial(native_linear.NativeLinear, self.library, int4=True)] if self.library else []
        )
        return [
            *native,
            partial(quantized.TinyGemmInt4Linear, dtype=self.dtype),
            quantized.Int4Linear,
        ]


def _converted(kind: type[Linear], dtype: torch.dtype, weight: torch.Tensor) -> Linear:
    return kind(weight.to(dtype))


def make_plan(
    source: str,
    architecture: Architecture,
    stored_as_bfloat16: bool,
    device: torch.device,
    dtype: str = "auto",
    quantize: str = "none",
    eager: bool = False,
) -> Plan:
    """The fastest plan that fits. If none does, the error gives a command that would."""
    widths = [
        architecture.width,
        architecture.heads * architecture.head_size,
        *architecture.mlp_widths,
    ]
    if quantize != "none" and any(width % quantized.GROUP for width in widths):
        raise LoadError(
            f"--quantize needs layers whose widths divide by {quantized.GROUP}, and {source} has "
            f"{widths}. Leave it out"
        )

    def plans(device: torch.device, dtype: str, quantize: str) -> list[Plan]:
        dtypes = (
            _dtypes(architecture, device, quantize) if dtype == "auto" else [getattr(torch, dtype)]
        )
        return [Plan(architecture, stored_as_bfloat16, device, d, quantize, eager) for d in dtypes]

    def fitting(device: torch.device, dtype: str, quantize: str) -> Plan | None:
        free = hardware.free_bytes(device)
        return next((p for p in plans(device, dtype, quantize) if p.needed_bytes <= free), None)

    if plan := fitting(device, dtype, quantize):
        return plan
    ways_out = (
        f"--model {source} --device {where}" + f" --quantize {how}" * (how != "none")
        for where in (device, _CPU)
        for how in ("none", "int8", "int4")
        if fitting(where, "auto", how)
    )
    wanted = plans(device, dtype, quantize)[-1]
    raise LoadError(
        f"not enough memory: {source} needs {wanted.needed_bytes / 1e9:.1f} GB in "
        f"{wanted.dtype_name if quantize == 'none' else quantize}, but {device} has "
        f"{hardware.free_bytes(device) / 1e9:.1f} GB free. Free some, or run: "
        f"unmask serve {next(ways_out, '--model demo')}"
    )


def _dtypes(architecture: Architecture, device: torch.device, quantize: str) -> list[torch.dtype]:
    """What `auto` may pick, fastest first."""
    fast_bfloat16 = hardware.has_fast_bfloat16(device)
    if architecture.parameters < _SMALL_MODEL or (device.type == "cpu" and quantize != "none"):
        return [torch.float32]
    if device.type != "cpu":
        return [torch.bfloat16 if fast_bfloat16 else torch.float16]
    return [torch.bfloat16] if fast_bfloat16 else [torch.float32, torch.bfloat16]
