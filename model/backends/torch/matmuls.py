"""torch's matmul kernels for each weight format, and the slow references that define them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.base import Linear
from model.batch import STEP_ROWS
from model.quant.groups import GROUP_SIZE
from model.quant.quantizer import rows_per_chunk
from model.quant.weights import (
    ACTIVATION_LEVELS,
    QuantizedWeight,
    QuantizeRows,
    Weight,
    dequantize,
    quantize_rows,
    unpack_int4,
)


class TorchLinear:
    """Subclasses implement `multiply`. They avoid nn.Module, whose call overhead slows a step."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.multiply(x)
        return y if residual is None else residual.add_(y)

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class DenseLinear(TorchLinear):
    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)

    def transposed(self, x: Tensor) -> Tensor:
        return x @ self.weight


class OneDnnLinear(TorchLinear):
    """A matmul through oneDNN. These ops are private to torch, and some builds lack them."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), STEP_ROWS)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")


def _row_chunks(weight: QuantizedWeight) -> Iterator[QuantizedWeight]:
    outputs, inputs = weight.shape
    count = rows_per_chunk(inputs, weight.codes.device)
    return (weight[first : first + count] for first in range(0, outputs, count))


class Int8Linear(TorchLinear):
    def __init__(self, weight: QuantizedWeight, round_rows: QuantizeRows = quantize_rows) -> None:
        self.weight = weight
        self.round_rows = round_rows

    def multiply(self, x: Tensor) -> Tensor:
        codes, scales = self.round_rows(x, ACTIVATION_LEVELS)
        return self.scaled_sums(codes).mul_(scales[:, None]).to(x.dtype)

    def scaled_sums(self, codes: Tensor) -> Tensor:
        """Return the integer matmul times the weight's scales, in float32."""
        sums = [F.linear(codes.float(), chunk.codes.float()) for chunk in _row_chunks(self.weight)]
        return torch.cat(sums, 1).mul_(self.weight.scales)


class CublasInt8Linear(Int8Linear):
    def scaled_sums(self, codes: Tensor) -> Tensor:
        if any(size % 8 for size in self.weight.shape):  # the kernel needs multiples of 8
            return super().scaled_sums(codes)
        rows = len(codes)
        # The kernel also rejects small row counts, so pad to a multiple of 32.
        padded = F.pad(codes, (0, 0, 0, -rows % 32)) if rows % 32 else codes
        return torch._int_mm(padded, self.weight.codes.T)[:rows] * self.weight.scales


class OneDnnInt8Linear(Int8Linear):
    def __init__(self, weight: QuantizedWeight, round_rows: QuantizeRows = quantize_rows) -> None:
        outputs, inputs = weight.shape
        self.packed = torch.ops.onednn.qlinear_prepack(weight.codes, [STEP_ROWS, inputs])
        self.scales = weight.scales
        self.zeros = torch.zeros(outputs, dtype=torch.long)
        self.round_rows = round_rows

    def scaled_sums(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) ^ 128
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self.packed, self.scales, self.zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip


class DequantizingLinear(TorchLinear):
    """The reference matmul for quantized formats other than int8.

    It dequantizes a few rows of the weight at a time.
    """

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight = weight

    def multiply(self, x: Tensor) -> Tensor:
        results = [F.linear(x, dequantize(chunk, x.dtype)) for chunk in _row_chunks(self.weight)]
        return torch.cat(results, 1)


class DequantizingTable(DequantizingLinear):
    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight)
        self.dtype = dtype

    def rows(self, ids: Tensor) -> Tensor:
        return dequantize(self.weight[ids], self.dtype)

    def transposed(self, x: Tensor) -> Tensor:
        sums = x.new_zeros(len(x), self.weight.shape[1], dtype=torch.float32)
        first = 0
        for chunk in _row_chunks(self.weight):
            sums += x[:, first : first + len(chunk)] @ dequantize(chunk, x.dtype)
            first += len(chunk)
        return sums.to(x.dtype)


class OffloadedLinear(TorchLinear):
    """An expert whose weight stays in the host's memory, and is copied for each call."""

    def __init__(self, weight: Weight, pack: Callable[[Weight], Linear]) -> None:
        self.weight = weight.to("cpu")
        self.pack = pack

    def multiply(self, x: Tensor) -> Tensor:
        return self.pack(self.weight.to(x.device))(x)


class TinyGemmLinear(TorchLinear):
    """The kernel behind torchao's int4, which ships in torch. On CUDA it needs bfloat16."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        assert weight.offsets is not None
        codes = weight.codes
        self.groups = torch.stack([weight.scales.T, weight.offsets.T], 2).to(dtype).contiguous()
        if codes.is_cpu:
            unpacked = unpack_int4(codes).int()
            self.packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpacked, 1)
            self.matmul = torch.ops.aten._weight_int4pack_mm_for_cpu
        else:
            first_in_high_half = codes << 4 | codes >> 4
            tiles = math.gcd(weight.shape[1] // 16, 8)
            self.packed = torch.ops.aten._convert_weight_to_int4pack(first_in_high_half, tiles)
            self.matmul = torch.ops.aten._weight_int4pack_mm

    def multiply(self, x: Tensor) -> Tensor:
        return self.matmul(x, self.packed, GROUP_SIZE, self.groups)


def pack_for_tinygemm(weight: QuantizedWeight, dtype: torch.dtype) -> TorchLinear:
    if weight.shape[0] % 16:  # tinygemm needs a multiple of 16 outputs
        return DequantizingLinear(weight)
    return TinyGemmLinear(weight, dtype)
