"""The native back end calls native.c. It computes in float32, on the CPU."""

from __future__ import annotations

from ctypes import CDLL
from functools import partial

import torch
from torch import Tensor

from model.backends.base import Linear, Product, Table
from model.backends.native.products import NativeInt8Linear, NativeLinear, empty
from model.backends.torch.backend import TorchBackend
from model.batch import Batch
from model.families.architecture import Architecture
from model.quant.weights import hadamard_size


class NativeBackend(TorchBackend):
    name = "native"

    def __init__(self, library: CDLL) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.library, self.has_int8 = library, hasattr(library, "linear_int8")

    def misfit(self, architecture: Architecture) -> str | None:
        """Say why its operations cannot run that model, if they cannot. Its products always can."""
        lanes = self.library.panel_width() // 2
        if any(size % lanes for size in (architecture.head_size, *architecture.mlp_widths)):
            return f"its head size and MLP widths must divide by {lanes}"
        return None

    def candidates(self, format_: str) -> list[Product]:
        name = "native" if format_ == "none" else f"native {format_}"
        kind = NativeInt8Linear if format_ == "int8" else NativeLinear
        has_own = format_ in ("none", "int4") or (format_ == "int8" and self.has_int8)
        return [
            *[Product(name, partial(kind, self.library))] * has_own,
            *super().candidates(format_),
        ]

    def quantize_rows(self, x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        if not self.has_int8:
            return super().quantize_rows(x, levels)
        rows, inputs = x.shape
        codes, scales = torch.empty(rows, inputs, dtype=torch.int8), empty(rows)
        pointers = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        self.library.quantize(*pointers, rows, inputs, hadamard_size(inputs), levels)
        return codes, scales

    def table(self, weight: Tensor) -> Table:
        return NativeLinear(self.library, weight)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = torch.empty_like(x)
        self.library.rms_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *x.shape, eps)
        return y

    def swiglu(self, x: Tensor, gate_up: Linear) -> Tensor:
        both = gate_up(x)
        rows, width = both.shape
        y = empty(rows, width // 2)
        self.library.swiglu(both.data_ptr(), y.data_ptr(), rows, width // 2)
        return y

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        (rows, all_heads, size), (kv_heads, pages, _) = qkv.shape, cache.shape
        context, _, half = cos_sin.shape
        if not self.library.rope(
            qkv.data_ptr(), cos_sin.data_ptr(), None if norms is None else norms.data_ptr(),
            batch.positions.data_ptr(), batch.stores.data_ptr(), cache.data_ptr(),
            rows, all_heads - kv_heads, kv_heads // 2, size, pages, context, half, eps,
        ):  # fmt: skip
            raise IndexError("a position is past the model's context")

    def attention(
        self, qkv: Tensor, batch: Batch, cache: Tensor, window: int = 0, only_wanted: bool = False
    ) -> Tensor:
        (rows, all_heads, size), (kv_heads, pages, _) = qkv.shape, cache.shape
        output = empty(rows, (all_heads - kv_heads) * size)
        self.library.attend(
            qkv.data_ptr(), cache.data_ptr(), output.data_ptr(), batch.floors.data_ptr(),
            batch.seen.data_ptr(), batch.spans.data_ptr(), batch.pages.data_ptr(),
            len(batch.extents), all_heads - kv_heads, kv_heads // 2, size, pages, window,
            only_wanted,
        )  # fmt: skip
        return output
