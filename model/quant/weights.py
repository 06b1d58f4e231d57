"""The quantized weight formats, and the reference arithmetic that defines them.

int8 is W8A8: it quantizes weights and activations, with one scale per row. Real activations have a
few outlier channels that are hundreds of times larger than the rest, which would leave the rest
with no precision. So both operands are first rotated by the same Hadamard matrix. That spreads an
outlier over its neighbours and leaves the product unchanged. It needs no calibration data.

int4 has a scale and an offset for each group of inputs. The CPU kernels quantize its activations to
int8, with one scale per 256. A GPU keeps them in 16 bits, or quantizes them in groups of 32.

fp8 quantizes only weights, to e4m3 with one scale per row.

The formats in `groups` are multiplied like int4, but with one scale per 32 activations.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from model.quant.groups import GROUP_SIZE, GROUPED, dequantize_groups, super_blocks

ACTIVATION_LEVELS = 127
FORMATS = ("int8", "fp8", "int4", *GROUPED)

# Takes rows and the largest code to use. Returns the rotated rows as int8, and a scale per row.
QuantizeRows = Callable[[Tensor, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [outputs, inputs] as plain data. Each field has a row for each output.

    int8: `codes` is int8 [outputs, inputs] of the rotated rows, and `scales` float32 [outputs].
    fp8: `codes` is the bits of e4m3 as uint8 [outputs, inputs], and `scales` float32 [outputs].
    int4: `codes` is uint8 [outputs, inputs / 2], with the earlier input in the low half. `scales`
    and `offsets` are bfloat16 [outputs, groups], and a weight is (code - 8) * scale + offset.
    The grouped formats: `codes` is uint8 [outputs, inputs * bits / 8], `scales` has the pairs as
    float16 [outputs, groups, 2], and `factors` is float32 [outputs, super-blocks, 2].
    """

    format: str
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    factors: Tensor | None = None

    @classmethod
    def of(cls, format_: str, fields: Iterable[Tensor]) -> QuantizedWeight:
        codes, scales, *third = fields
        if format_ in GROUPED:
            return cls(format_, codes, scales, factors=third[0])
        return cls(format_, codes, scales, *third)

    @property
    def fields(self) -> list[Tensor]:
        optional_fields = self.codes, self.scales, self.offsets, self.factors
        return [field for field in optional_fields if field is not None]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // code_bits(self.format)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> QuantizedWeight:
        return self._map(lambda field: field[outputs])

    def clone(self) -> QuantizedWeight:
        return self._map(torch.clone)

    def to(self, device: torch.device | str) -> QuantizedWeight:
        return self._map(lambda field: field.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        return self.of(self.format, map(change, self.fields))


Weight = Tensor | QuantizedWeight


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, QuantizedWeight) else "none"


def code_bits(format_: str) -> int:
    if format_ in GROUPED:
        return GROUPED[format_].bits
    return 4 if format_ == "int4" else 8


def plain_row_bytes(format_: str, inputs: int) -> int:
    """Return the bytes in one row of a `QuantizedWeight`."""
    code_bytes = inputs * code_bits(format_) // 8
    if format_ in ("int8", "fp8"):
        return code_bytes + 4
    factor_bytes = 0 if format_ == "int4" else 8 * super_blocks(inputs)
    return code_bytes + 4 * (inputs // GROUP_SIZE) + factor_bytes


def join_rows(pieces: Iterable[Weight], rows: int) -> Weight:
    """Concatenate pieces by rows.

    Each piece is copied into the result as it arrives. Keeping them all for one `torch.cat` would
    fragment the heap.
    """
    fields: list[Tensor] = []
    first = 0
    for piece in pieces:
        parts = [piece] if isinstance(piece, Tensor) else piece.fields
        fields = fields or [part.new_empty(rows, *part.shape[1:]) for part in parts]
        for field, part in zip(fields, parts, strict=True):
            field[first : first + len(part)] = part
        first += len(piece)
    return fields[0] if isinstance(piece, Tensor) else QuantizedWeight.of(piece.format, fields)


def unpack_int4(codes: Tensor) -> Tensor:
    """Return one uint8 code for each input, as [outputs, inputs]."""
    return torch.stack([codes & 15, codes >> 4], 2).flatten(1)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Dequantize a weight to a matrix [outputs, inputs] of `dtype`. int8 is not supported."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    assert weight.format != "int8", "its rows are rotated"
    if weight.format in GROUPED:
        return dequantize_groups(weight.format, *weight.fields).to(dtype)
    if weight.offsets is None:
        return (weight.codes.view(torch.float8_e4m3fn).float() * weight.scales[:, None]).to(dtype)
    levels = unpack_int4(weight.codes).to(dtype).sub_(8).unflatten(1, (-1, GROUP_SIZE))
    offsets = weight.offsets.to(dtype)[..., None]
    scales = weight.scales.to(dtype)[..., None]
    return torch.addcmul(offsets, levels, scales).flatten(1)


def is_finite(weight: Weight) -> bool:
    if isinstance(weight, QuantizedWeight) and weight.format == "int8":
        weight = weight.scales  # its codes are integers
    return bool(dequantize(weight, torch.float32).isfinite().all())


def hadamard_size(inputs: int) -> int:
    return math.gcd(inputs, 512)


@functools.cache
def hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)


def quantize_rows(x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Rotate and quantize x [rows, inputs]. Return int8 codes and float32 scales [rows]."""
    size = hadamard_size(x.shape[1])
    rotated = (x.float().reshape(-1, size) @ hadamard(size, x.device)).view(x.shape)
    scales = rotated.abs().amax(1).clamp_(min=1e-30) / levels
    return rotated.div_(scales[:, None]).round_().to(torch.int8), scales
