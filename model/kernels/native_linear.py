"""Matrix products on native.c: how each weight format is packed, and the call."""

from __future__ import annotations

from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from model.kernels import quantized
from model.kernels.native import empty
from model.kernels.plain import Linear

_FLOAT32, _BFLOAT16, _INT4 = range(3)  # native.c's formats
_INT8_PANEL = 16


def _in_panels(rows: Tensor, width: int) -> Tensor:
    """[outputs, ...] as [panels, width, ...], the last panel filled with zeros."""
    spare = -len(rows) % width
    padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, spare)) if spare else rows
    return padded.unflatten(0, (-1, width))


class _PanelLinear(Linear):
    """A product whose kernel writes whole panels of outputs, and can add to what is there."""

    def __init__(self, library: CDLL, packed: Tensor, shape: torch.Size, panel: int) -> None:
        super().__init__(packed.contiguous())
        self.library = library
        self.outputs, self.inputs = shape
        self.padded = self.outputs + -self.outputs % panel

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None or self.padded != self.outputs:
            return super().__call__(x, residual)
        self.run(x, residual, add=True)
        return residual

    def multiply(self, x: Tensor) -> Tensor:
        y = empty(x.shape[0], self.padded)
        self.run(x, y, add=False)
        return y if self.padded == self.outputs else y[:, : self.outputs].contiguous()

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        raise NotImplementedError


class NativeLinear(_PanelLinear):
    """Float32 arithmetic. Bfloat16 and int4 weights stay so, and are widened as they are used."""

    def __init__(self, library: CDLL, weight: Tensor, int4: bool = False) -> None:
        width = library.panel_width()
        if int4:
            # For each group, in 32-bit words: (scale, zero), then the codes, eight to a word.
            codes, groups = (part.view(torch.int32) for part in quantized.to_int4(weight))
            words = torch.cat([groups, codes.unflatten(1, (groups.shape[1], -1))], 2).flatten(1)
            self.format, packed = _INT4, _in_panels(words, width).transpose(1, 2)
        elif weight.dtype == torch.bfloat16:
            halves = _in_panels(weight, width).unflatten(1, (2, -1))
            self.format, packed = _BFLOAT16, halves.permute(0, 3, 2, 1)
        else:
            self.format, packed = _FLOAT32, _in_panels(weight.float(), width).transpose(1, 2)
        super().__init__(library, packed, weight.shape, width)
        self.name = "native int4" if int4 else "native"

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        self.library.linear(
            x.data_ptr(), self.weight.data_ptr(), self.format, y.data_ptr(), add,
            x.shape[0], self.inputs, self.padded,
        )  # fmt: skip


def quantize_rows(library: CDLL, x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """As `quantized.quantize_rows`, in one pass."""
    rows, inputs = x.shape
    codes, scales = torch.empty(rows, inputs, dtype=torch.int8), empty(rows)
    size = quantized.hadamard_size(inputs)
    library.quantize(x.data_ptr(), codes.data_ptr(), scales.data_ptr(), rows, inputs, size, levels)
    return codes, scales


class NativeInt8Linear(_PanelLinear):
    """For AVX2, where oneDNN's cost for each call takes away all that int8 gains on a step."""

    name = "native int8"

    def __init__(self, library: CDLL, weight: Tensor) -> None:
        codes, scales = quantized.to_int8(weight, lambda x, top: quantize_rows(library, x, top))
        packed = _in_panels(codes.view(torch.int32), _INT8_PANEL).transpose(1, 2)
        super().__init__(library, packed, weight.shape, _INT8_PANEL)
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in codes.split(256)])
        self.scales, self.sums = _in_panels(scales, _INT8_PANEL), _in_panels(sums, _INT8_PANEL)
        self.hadamard_size = quantized.hadamard_size(self.inputs)

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        rows = x.shape[0]
        scratch = empty(rows, self.inputs // 4 + 1)  # each row's codes, and its scale
        self.library.linear_int8(
            x.data_ptr(), scratch.data_ptr(), self.weight.data_ptr(), self.scales.data_ptr(),
            self.sums.data_ptr(), y.data_ptr(), add, rows, self.inputs, self.padded,
            self.hadamard_size,
        )  # fmt: skip
