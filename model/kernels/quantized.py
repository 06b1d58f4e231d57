"""The two quantized formats, each with a plain product and with torch's own kernels.

int8 quantizes weights and activations, with one scale for each row. A few channels of a real
model's activations are hundreds of times the rest, and would leave those no precision. So both
sides are first turned by the same Hadamard matrix, which spreads such a channel over its
neighbours and leaves the product as it was. It needs no calibration data.

int4 quantizes only weights, with a scale and an offset for each group of inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from model.kernels.plain import Linear

ACTIVATION_LEVELS = 127
# Without VNNI, x86 adds products in 16 bits, and an activation is at most 255. So the weights of
# one sum may add up to 128: any two of these, and four in all but a rare row.
WEIGHT_LEVELS, _MOST_IN_A_SUM = 63, 128
GROUP = 32
_CHUNK = 2**20  # weights that are ever held in floating point at once

# (rows, levels) -> (the turned rows as int8, a float32 scale for each)
Quantize = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def hadamard_size(inputs: int) -> int:
    return math.gcd(inputs, 512)


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)


def quantize_rows(x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    size = hadamard_size(x.shape[1])
    turned = (x.float().reshape(-1, size) @ _hadamard(size, x.device)).view(x.shape)
    scales = turned.abs().amax(1).clamp_(min=1e-30) / levels
    return turned.div_(scales[:, None]).round_().to(torch.int8), scales


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _CHUNK // weight.shape[1]))


def _by_chunks(weight: Tensor, quantize: Callable[[Tensor], tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Results go straight to their place: small pieces, joined later, would fragment the heap."""
    results: list[Tensor] = []
    done = 0
    for chunk in _chunks(weight):
        parts = quantize(chunk.float())
        results = results or [part.new_empty(len(weight), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[done : done + len(chunk)] = part
        done += len(chunk)
    return results


def to_int8(weight: Tensor, quantize: Quantize = quantize_rows) -> list[Tensor]:
    """int8 [outputs, inputs], and scales [outputs]."""

    def fitting(rows: Tensor, levels: int = WEIGHT_LEVELS) -> tuple[Tensor, Tensor]:
        codes, scales = quantize(rows, levels)
        if (over := _may_overflow(codes)).any():
            codes[over], scales[over] = fitting(rows[over], levels - 4)
        return codes, scales

    return _by_chunks(weight, fitting)


def _may_overflow(codes: Tensor) -> Tensor:
    """By row. native_int8.c sums inputs 0, 1, 4 and 5 of every eight, and 2, 3, 6 and 7."""
    words = codes.view(torch.int64)  # eight codes at a time, since 8B weights pass through here
    signs = (words >> 7 & 0x0101010101010101) * 0xFF
    over = torch.zeros_like(words)
    positives, negatives = words & ~signs, (~words & signs) + (signs & 0x0101010101010101)
    for sizes in (positives, negatives):
        pairs = sizes + (sizes >> 32)
        # Two 16-bit sums, raised so that one past the limit sets its ninth bit.
        over |= (pairs & 0x00FF00FF) + (pairs >> 8 & 0x00FF00FF) + (255 - _MOST_IN_A_SUM) * 0x10001
    return (over & 0x01000100).any(1)


def to_int4(weight: Tensor) -> list[Tensor]:
    """Codes q, two to a byte with the first in the low half, and bfloat16 [outputs, groups, 2] of
    (scale, zero). A weight is (q - 8) * scale + zero."""

    def quantize(chunk: Tensor) -> tuple[Tensor, Tensor]:
        groups = chunk.unflatten(1, (-1, GROUP))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        scale = ((high - low) / 15).clamp_(min=1e-30).bfloat16()
        zero = (low + 8 * scale.float()).bfloat16()
        codes = (groups - zero).div_(scale).add_(8.5).clamp_(0, 15).to(torch.uint8).flatten(1)
        return codes[:, ::2] | codes[:, 1::2] << 4, torch.cat([scale, zero], 2)

    return _by_chunks(weight, quantize)


def _unpack(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], 2).flatten(1)


class Int8Linear(Linear):
    name = "plain int8"

    def __init__(self, weight: Tensor, quantize: Quantize = quantize_rows) -> None:
        codes, self.scales = to_int8(weight, quantize)
        super().__init__(codes)
        self.quantize = quantize

    def multiply(self, x: Tensor) -> Tensor:
        codes, scales = self.quantize(x, ACTIVATION_LEVELS)
        return self.scaled_sums(codes).mul_(scales[:, None]).to(x.dtype)

    def scaled_sums(self, codes: Tensor) -> Tensor:
        """The integer product times the weights' scales, in float32."""
        sums = [F.linear(codes.float(), chunk.float()) for chunk in _chunks(self.weight)]
        return torch.cat(sums, 1).mul_(self.scales)


class CublasInt8Linear(Int8Linear):
    name = "cuBLAS int8"

    def scaled_sums(self, codes: Tensor) -> Tensor:
        if any(size % 8 for size in self.weight.shape):  # which the kernel refuses
            return super().scaled_sums(codes)
        rows = len(codes)
        padded = F.pad(codes, (0, 0, 0, -rows % 32)) if rows % 32 else codes  # as it does few rows
        return torch._int_mm(padded, self.weight.T)[:rows] * self.scales


class OneDnnInt8Linear(Int8Linear):
    name = "oneDNN int8"

    def __init__(self, weight: Tensor, quantize: Quantize = quantize_rows) -> None:
        super().__init__(weight, quantize)
        self.weight = torch.ops.onednn.qlinear_prepack(self.weight, [32, weight.shape[1]])
        self.zeros = torch.zeros(len(weight), dtype=torch.long)

    def scaled_sums(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) ^ 128
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self.weight, self.scales, self.zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip


class Int4Linear(Linear):
    name = "plain int4"

    def __init__(self, weight: Tensor) -> None:
        codes, self.groups = to_int4(weight)
        super().__init__(codes)

    def multiply(self, x: Tensor) -> Tensor:
        chunks, products = _chunks(self.weight), []
        for codes, groups in zip(chunks, self.groups.split(len(chunks[0])), strict=True):
            scale, zero = groups.to(x.dtype).chunk(2, 2)
            levels = _unpack(codes).to(x.dtype).sub_(8).unflatten(1, (-1, GROUP))
            products.append(F.linear(x, torch.addcmul(zero, levels, scale).flatten(1)))
        return torch.cat(products, 1)


class TinyGemmInt4Linear(Int4Linear):
    """The kernel behind torchao's int4, which ships in torch. On CUDA it needs bfloat16."""

    name = "tinygemm int4"

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight)
        self.product = None
        if len(weight) % 16:  # which the kernel refuses
            return
        self.groups = self.groups.transpose(0, 1).to(dtype).contiguous()
        if weight.is_cpu:
            codes = _unpack(self.weight).int()
            self.weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
            self.product = torch.ops.aten._weight_int4pack_mm_for_cpu
        else:
            first_in_high_half = self.weight << 4 | self.weight >> 4
            tiles = math.gcd(weight.shape[1] // 16, 8)
            self.weight = torch.ops.aten._convert_weight_to_int4pack(first_in_high_half, tiles)
            self.product = torch.ops.aten._weight_int4pack_mm

    def multiply(self, x: Tensor) -> Tensor:
        if self.product is None:
            return super().multiply(x)
        return self.product(x, self.weight, GROUP, self.groups)
