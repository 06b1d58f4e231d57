"""These are torch's matrix kernels for each format, beside a plain matmul that defines it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import STEP_ROWS
from model.quant.groups import GROUP_SIZE
from model.quant.quantizer import rows_at_once
from model.quant.weights import (
    ACTIVATION_LEVELS,
    QuantizedWeight,
    QuantizeRows,
    quantize_rows,
    unpack_int4,
    widen,
)


class TorchLinear:
    """A subclass gives `multiply`. None is an nn.Module, whose calls are felt in a step."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        matmul = self.multiply(x)
        return matmul if residual is None else residual.add_(matmul)

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class DenseLinear(TorchLinear):
    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class OneDnnLinear(TorchLinear):
    """oneDNN's operations are private to torch, and may be absent."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), STEP_ROWS)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")


def _pieces(weight: QuantizedWeight) -> Iterator[QuantizedWeight]:
    outputs, inputs = weight.shape
    count = rows_at_once(inputs, weight.codes.device)
    return (weight[first : first + count] for first in range(0, outputs, count))


class Int8Linear(TorchLinear):
    def __init__(self, weight: QuantizedWeight, round_rows: QuantizeRows = quantize_rows) -> None:
        self.weight, self.round_rows = weight, round_rows

    def multiply(self, x: Tensor) -> Tensor:
        codes, scales = self.round_rows(x, ACTIVATION_LEVELS)
        return self.scaled_sums(codes).mul_(scales[:, None]).to(x.dtype)

    def scaled_sums(self, codes: Tensor) -> Tensor:
        """Give the integer matmul times the weight's scales, in float32."""
        sums = [F.linear(codes.float(), piece.codes.float()) for piece in _pieces(self.weight)]
        return torch.cat(sums, 1).mul_(self.weight.scales)


class CublasInt8Linear(Int8Linear):
    def scaled_sums(self, codes: Tensor) -> Tensor:
        if any(size % 8 for size in self.weight.shape):  # which the kernel refuses
            return super().scaled_sums(codes)
        rows = len(codes)
        padded = F.pad(codes, (0, 0, 0, -rows % 32)) if rows % 32 else codes  # as it does few rows
        return torch._int_mm(padded, self.weight.codes.T)[:rows] * self.weight.scales


class OneDnnInt8Linear(Int8Linear):
    def __init__(self, weight: QuantizedWeight, round_rows: QuantizeRows = quantize_rows) -> None:
        outputs, inputs = weight.shape
        self.packed = torch.ops.onednn.qlinear_prepack(weight.codes, [STEP_ROWS, inputs])
        self.scales, self.zeros = weight.scales, torch.zeros(outputs, dtype=torch.long)
        self.round_rows = round_rows

    def scaled_sums(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) ^ 128
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self.packed, self.scales, self.zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip


class WideningLinear(TorchLinear):
    """This is the plain matmul for all formats but int8, which widens a few rows at a time."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight = weight

    def multiply(self, x: Tensor) -> Tensor:
        matmuls = [F.linear(x, widen(piece, x.dtype)) for piece in _pieces(self.weight)]
        return torch.cat(matmuls, 1)


class TinyGemmLinear(TorchLinear):
    """This is the kernel behind torchao's int4, which ships in torch. On CUDA it needs bfloat16."""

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
    is_refused = weight.shape[0] % 16
    return WideningLinear(weight) if is_refused else TinyGemmLinear(weight, dtype)
