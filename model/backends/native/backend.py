"""The back end that calls the C kernels. It is batch invariant: rows do not affect each other."""

from __future__ import annotations

from ctypes import CDLL
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.backends.base import EmbeddingTable, Linear, Matmul, Routing, Sampler
from model.backends.native.formats import FLOAT_FORMATS
from model.backends.native.matmuls import (
    BatchInvariantOneDnnLinear,
    NativeLinear,
    address,
    check_memory,
    empty,
)
from model.backends.native.sampler import NativeSampler
from model.backends.torch.backend import TorchBackend
from model.backends.torch.matmuls import OneDnnInt8Linear
from model.batch import Batch
from model.quant.groups import GROUP_SIZE
from model.quant.quantizer import MARGINS
from model.quant.weights import Weight
from model.sampling import Head


class NativeBackend(TorchBackend):
    name = "native"
    is_batch_invariant = True

    def __init__(self, library: CDLL, weight_dtype: torch.dtype = torch.float32) -> None:
        """Activations are float32, whatever the dtype of the weights and the KV cache."""
        super().__init__(torch.device("cpu"), torch.float32)
        self.library = library
        self.weight_dtype = weight_dtype
        self.matmuls = {format_: self.candidates(format_)[0] for format_ in self.matmuls}

    def candidates(self, format_: str) -> list[Matmul]:
        """Offer oneDNN too where it applies, since it can use AMX and our kernels do not."""
        pack = partial(NativeLinear, self.library, dtype=self.weight_dtype)
        matmuls = [Matmul("native" if format_ == "none" else f"native {format_}", pack)]
        if format_ == "int8":
            pack_int8 = partial(OneDnnInt8Linear, round_rows=self.quantize_rows)
            matmuls.append(Matmul("oneDNN int8", pack_int8))
        is_bfloat16 = format_ == "none" and self.weight_dtype == torch.bfloat16
        if is_bfloat16 and self.library.has_bfloat16_dot():
            matmuls.append(Matmul("oneDNN", BatchInvariantOneDnnLinear))
        return matmuls

    def quantize_rows(self, x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        rows, inputs = x.shape
        codes = torch.empty(rows, inputs, dtype=torch.int8)
        scales = empty(rows)
        self.library.quantize_rows(
            x.data_ptr(), codes.data_ptr(), scales.data_ptr(), rows, inputs, levels
        )
        return codes, scales

    def quantize_groups(self, x: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
        rows, inputs = x.shape
        margins = torch.tensor(MARGINS)
        codes = torch.empty(rows, inputs // 2, dtype=torch.uint8)
        scales, offsets = torch.empty(2, rows, inputs // GROUP_SIZE, dtype=torch.bfloat16)
        pointers = map(address, (x, importance, margins, codes, scales, offsets))
        self.library.quantize_int4(*pointers, len(margins), rows, inputs)
        return codes, scales, offsets

    def table(self, weight: Weight) -> EmbeddingTable:
        return NativeLinear(self.library, weight, self.weight_dtype)

    def stack(self, weight: Weight, count: int, offloaded: int = 0) -> NativeLinear:
        return NativeLinear(self.library, weight, self.weight_dtype, count)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = torch.empty_like(x)
        rows, width = x.shape
        self.library.rms_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, width, eps)
        return y

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        if isinstance(gate_up, NativeLinear):
            return gate_up.swiglu(x, gelu)
        projected = gate_up(x)
        rows, width = projected.shape
        y = empty(rows, width // 2)
        self.library.swiglu(projected.data_ptr(), y.data_ptr(), rows, width // 2, gelu)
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
        rows, all_heads, size = qkv.shape
        cache_heads, pages, _ = cache.shape  # the key heads, then the value heads
        heads = all_heads - cache_heads
        kv_heads = cache_heads // 2
        context, _, half = cos_sin.shape
        norm_count = 0 if norms is None else len(norms) // size
        if not self.library.rope(
            qkv.data_ptr(), cos_sin.data_ptr(), address(norms),
            batch.positions.data_ptr(), batch.slot_mapping.data_ptr(), cache.data_ptr(),
            FLOAT_FORMATS[cache.dtype], rows, heads, kv_heads, size, pages,
            context, half, norm_count, eps,
        ):  # fmt: skip
            raise IndexError("a position is past the model's context")

    def attention(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: Tensor,
        window: int = 0,
        only_wanted: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        rows, all_heads, size = qkv.shape
        cache_heads, pages, _ = cache.shape  # the key heads, then the value heads
        heads = all_heads - cache_heads
        kv_heads = cache_heads // 2
        output = empty(rows, heads * size)
        self.library.attend(
            qkv.data_ptr(), cache.data_ptr(), output.data_ptr(), batch.block_start.data_ptr(),
            batch.kv_end.data_ptr(), batch.extent_table.data_ptr(), batch.tables.data_ptr(),
            FLOAT_FORMATS[cache.dtype], len(batch.extents), heads, kv_heads,
            size, pages, window, only_wanted, scale or 0.0,
        )  # fmt: skip
        return output

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        residual: Tensor,
        router_input: Tensor | None = None,
        live: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(down, NativeLinear):  # calibration observes each expert separately
            return super().experts(
                x, routing, gate_up, down, residual, router_input, live, positions
            )
        shape, router, bias, gains, gelu = routing
        router_input = x if router_input is None else router_input
        status = self.library.experts(
            x.data_ptr(), router_input.data_ptr(), router.data_ptr(), address(bias), address(gains),
            gate_up.packed.data_ptr(), down.packed.data_ptr(), residual.data_ptr(),
            address(positions), gate_up.matrix.data_ptr(), down.matrix.data_ptr(), len(x),
            shape.count, shape.active, shape.groups, shape.active_groups, shape.capacity,
            shape.block_size, shape.normalized, gelu, shape.scale,
        )  # fmt: skip
        check_memory(status)
        return residual

    def sampler(self, head: Head, max_rows: int) -> Sampler:
        return NativeSampler(self.library, head)
