"""These are the native matrix kernels: how each format is packed, and the call."""

from __future__ import annotations

from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from model.quant.weights import QuantizedWeight, Weight, hadamard_size

_FLOAT32, _BFLOAT16, _INT4 = range(3)  # native.c's formats
_INT8_PANEL = 16


def empty(*shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32)


def _in_panels(rows: Tensor, width: int) -> Tensor:
    """View [outputs, ...] as [panels, width, ...], with the last panel filled with zeros."""
    spare = -len(rows) % width
    padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, spare)) if spare else rows
    return padded.unflatten(0, (-1, width))


class _PanelLinear:
    """The kernel behind `run` writes whole panels of outputs, and can add to what is there."""

    def __init__(self, library: CDLL, packed: Tensor, weight: Weight, panel: int) -> None:
        self.library, self.packed = library, packed.contiguous()
        self.outputs, self.inputs = weight.shape
        self.padded = self.outputs + -self.outputs % panel

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None and self.padded == self.outputs:
            self.run(x, residual, add=True)
            return residual
        y = empty(x.shape[0], self.padded)
        self.run(x, y, add=False)
        y = y if self.padded == self.outputs else y[:, : self.outputs].contiguous()
        return y if residual is None else residual.add_(y)

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        raise NotImplementedError


class NativeLinear(_PanelLinear):
    """This kernel computes in float32. It widens bfloat16 and int4 weights as it uses them."""

    def __init__(self, library: CDLL, weight: Weight) -> None:
        width = library.panel_width()
        if isinstance(weight, QuantizedWeight):
            assert weight.offsets is not None
            # For each group, in 32-bit words: (scale, offset), then the codes, eight to a word.
            groups = torch.stack([weight.scales, weight.offsets], 2).view(torch.int32)
            codes = weight.codes.view(torch.int32).unflatten(1, (groups.shape[1], -1))
            words = torch.cat([groups, codes], 2).flatten(1)
            self.format, packed = _INT4, _in_panels(words, width).transpose(1, 2)
        elif weight.dtype == torch.bfloat16:
            halves = _in_panels(weight, width).unflatten(1, (2, -1))
            self.format, packed = _BFLOAT16, halves.permute(0, 3, 2, 1)
        else:
            self.format, packed = _FLOAT32, _in_panels(weight.float(), width).transpose(1, 2)
        super().__init__(library, packed, weight, width)

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        self.library.linear(
            x.data_ptr(), self.packed.data_ptr(), self.format, y.data_ptr(), add,
            x.shape[0], self.inputs, self.padded,
        )  # fmt: skip

    def rows(self, ids: Tensor) -> Tensor:
        rows = empty(len(ids), self.inputs)
        pointers = (tensor.data_ptr() for tensor in (self.packed, ids, rows))
        if not self.library.read_rows(*pointers, self.format, len(ids), self.inputs, self.outputs):
            raise IndexError("a token id is outside the embedding")
        return rows


class NativeInt8Linear(_PanelLinear):
    """This kernel is for AVX2, where oneDNN's cost for each call takes all that int8 gains."""

    def __init__(self, library: CDLL, weight: QuantizedWeight) -> None:
        packed = _in_panels(weight.codes.view(torch.int32), _INT8_PANEL).transpose(1, 2)
        super().__init__(library, packed, weight, _INT8_PANEL)
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in weight.codes.split(256)])
        self.scales, self.sums = (_in_panels(each, _INT8_PANEL) for each in (weight.scales, sums))
        self.hadamard_size = hadamard_size(self.inputs)

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        rows = x.shape[0]
        scratch = empty(rows, self.inputs // 4 + 1)  # each row's codes, and its scale
        self.library.linear_int8(
            x.data_ptr(), scratch.data_ptr(), self.packed.data_ptr(), self.scales.data_ptr(),
            self.sums.data_ptr(), y.data_ptr(), add, rows, self.inputs, self.padded,
            self.hadamard_size,
        )  # fmt: skip
