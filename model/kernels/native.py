"""The Python side of native.c. All tensors here are contiguous float32 on the CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model.architecture import Architecture
from model.kernels.plain import Attend, Kernels, Linear
from model.spans import Span


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def in_panels(weight: Tensor, width: int) -> Tensor:
    """[outputs, inputs] as [panels, width, inputs], the last panel filled with zeros."""
    spare = -len(weight) % width
    return (F.pad(weight, (0, 0, 0, spare)) if spare else weight).unflatten(0, (-1, width))


class PanelLinear(Linear):
    """A product whose kernel writes whole panels of outputs, and can add to what is there."""

    name = "native"

    def __init__(self, library: ctypes.CDLL, packed: Tensor, shape: torch.Size) -> None:
        super().__init__(packed)
        self.library = library
        self.outputs, self.inputs = shape
        self.padded = self.outputs + -self.outputs % library.panel_width()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None or self.padded != self.outputs:
            return super().forward(x, residual)
        self.run(x, residual, add=True)
        return residual

    def multiply(self, x: Tensor) -> Tensor:
        y = empty(x.shape[0], self.padded)
        self.run(x, y, add=False)
        return y if self.padded == self.outputs else y[:, : self.outputs].contiguous()

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        raise NotImplementedError


class NativeLinear(PanelLinear):
    """Float32 arithmetic. Bfloat16 weights stay so, and are widened, exactly, as they are used."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor) -> None:
        panels = in_panels(weight, library.panel_width())
        self.is_bfloat16 = weight.dtype == torch.bfloat16
        if self.is_bfloat16:
            packed = panels.unflatten(1, (2, -1)).permute(0, 3, 2, 1)
        else:
            packed = panels.float().transpose(1, 2)
        super().__init__(library, packed.contiguous(), weight.shape)

    def run(self, x: Tensor, y: Tensor, add: bool) -> None:
        self.library.linear(
            x.data_ptr(), self.weight.data_ptr(), self.is_bfloat16, y.data_ptr(), add,
            x.shape[0], self.inputs, self.padded,
        )  # fmt: skip


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def fits(self, architecture: Architecture) -> bool:
        lanes = self.library.panel_width() // 2
        return architecture.head_size % lanes == 0 and architecture.mlp_width % lanes == 0

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = torch.empty_like(x)
        self.library.rms_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *x.shape, eps)
        return y

    def rotate(self, qkv: Tensor, turns: Tensor, heads: int) -> None:
        rows, all_heads, size = qkv.shape
        self.library.rotate(
            qkv.data_ptr(), turns.data_ptr(), rows, all_heads * size, heads, size, turns.shape[2]
        )

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        y = empty(rows, width // 2)
        self.library.swiglu(gate_up.data_ptr(), y.data_ptr(), rows, width // 2)
        return y

    def attention(self, spans: Sequence[Span], pool: Tensor) -> Attend:
        _, both_heads, capacity, size = pool.shape
        layer_bytes = pool.stride(0) * pool.element_size()
        fields: list[int] = []  # native.c's Span
        row = 0
        for span in spans:
            count, slot = len(span.tokens), span.slots.start if span.slots else 0
            if span.start + count > span.keys or (span.slots and span.slots.stop > capacity):
                raise ValueError("a span lies outside its slots, or they outside the pool")
            keep = span.keep and span.slots is not None
            fields += (row, count, span.start, slot, span.keys, keep, span.causal_block)
            row += count
        table = (ctypes.c_int64 * len(fields))(*fields)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            heads = qkv.shape[1] - both_heads
            mixed = empty(row, heads * size)
            self.library.attend(
                qkv.data_ptr(), pool.data_ptr() + layer * layer_bytes, mixed.data_ptr(),
                table, len(spans), heads, both_heads // 2, size, capacity,
            )  # fmt: skip
            return mixed

        return attend
