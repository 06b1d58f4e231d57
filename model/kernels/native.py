"""A layer's other operations on native.c. All tensors here are contiguous float32 on the CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from model.architecture import Architecture
from model.kernels.plain import Attend, Kernels
from model.spans import Span


def empty(*shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32)


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def fits(self, architecture: Architecture) -> bool:
        lanes = self.library.panel_width() // 2
        return all(size % lanes == 0 for size in (architecture.head_size, *architecture.mlp_widths))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = torch.empty_like(x)
        self.library.rms_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *x.shape, eps)
        return y

    def norm_heads(
        self, qkv: Tensor, weights: Tensor, heads: int, kv_heads: int, eps: float
    ) -> None:
        rows, _, size = qkv.shape
        self.library.norm_heads(
            qkv.data_ptr(), weights.data_ptr(), rows, heads, kv_heads, size, eps
        )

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
        every_row: list[int] = []  # native.c's Span
        wanted_rows: list[int] = []
        row = 0
        for span in spans:
            count, slot = len(span.tokens), span.slots.start if span.slots else 0
            if span.stop > span.keys or (span.slots and span.slots.stop > capacity):
                raise ValueError("a span lies outside its slots, or they outside the pool")
            keep = span.keep and span.slots is not None
            fields = (row, count, span.start, slot, span.keys, keep, *(span.grid or (0, 0)))
            wanted = span.wanted or [span.start]
            first, end = min(wanted) - span.start, max(wanted) - span.start + 1
            if first < 0 or end > count:
                raise ValueError("a wanted position lies outside its span")
            every_row += (*fields, 0, count)
            wanted_rows += (*fields, first, end)
            row += count
        tables = [(ctypes.c_int64 * len(rows))(*rows) for rows in (every_row, wanted_rows)]
        last_layer = pool.shape[0] - 1

        def attend(layer: int, qkv: Tensor) -> Tensor:
            heads = qkv.shape[1] - both_heads
            mixed = empty(row, heads * size)
            self.library.attend(
                qkv.data_ptr(), pool.data_ptr() + layer * layer_bytes, mixed.data_ptr(),
                tables[layer == last_layer], len(spans), heads, both_heads // 2, size, capacity,
            )  # fmt: skip
            return mixed

        return attend
