"""Describe a weight to the C kernels, and lay out its scales as `c/groups.c` reads them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.layouts import layout_of, native_scale_words
from model.quant.groups import GROUP_SIZE, GROUPED, SUPER_BLOCK, base_format
from model.quant.weights import QuantizedWeight

# These must match the enums in formats.c and groups.c.
FLOAT_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BFLOAT16_DOT = 4
_ROW_FORMATS = {"fp8": 3, "int8": 5}
_CODES = {
    name: number
    for number, name in enumerate("int4 q2 q3 q4 q5 q6 q8 fp4 table3 table4".split(), start=6)
}
_INT4_PAIRS, _AFFINE, _SYMMETRIC, _BYTE_PAIRS, _NIBBLE_PAIRS, _BYTES, _E4M3 = range(7)


def describe(format_: str | int, inputs: int, outputs: int) -> Tensor:
    """Return the C struct `Matrix` for a quantized format, or for the number of a float format."""
    if isinstance(format_, int) or format_ in _ROW_FORMATS:
        number = format_ if isinstance(format_, int) else _ROW_FORMATS[format_]
        return torch.tensor([number, inputs, outputs, *[0] * 6])

    layout = layout_of(format_)
    levels = _integer_table(format_)
    if levels:
        middle = -min(levels)
    elif layout.has_offsets and format_ != "int4":
        middle = 0
    else:
        middle = layout.middle
    codes = _CODES[f"table{layout.bits}" if layout.table else base_format(format_)]
    scaling = [_scaling(format_), native_scale_words(format_), layout.span, middle]
    table = torch.zeros(16, dtype=torch.uint8)
    table[: len(levels)] = torch.tensor(levels) + middle
    return torch.cat([torch.tensor([codes, inputs, outputs, *scaling]), table.view(torch.int64)])


def _integer_table(format_: str) -> list[int]:
    table = GROUPED[format_].table if format_ in GROUPED else ()
    return [int(2 * level if format_ == "fp4" else level) for level in table]


def _scaling(format_: str) -> int:
    layout = layout_of(format_)
    if layout.scaling == "affine":
        return _INT4_PAIRS if format_ == "int4" else _AFFINE
    if layout.scaling == "symmetric":
        return _SYMMETRIC
    if layout.has_offsets:
        return _BYTE_PAIRS if layout.span == GROUP_SIZE else _NIBBLE_PAIRS
    return _E4M3 if layout.is_float else _BYTES


def scale_words(weight: QuantizedWeight) -> Tensor:
    """Return a row's float32 scale, or int32 [outputs, super-blocks, words] for grouped scales."""
    layout = layout_of(weight.format)
    if not layout.has_groups:
        return weight.scales
    if weight.offsets is not None:
        return _by_super_block(torch.stack([weight.scales, weight.offsets], 2))

    assert weight.factors is not None
    pairs = weight.scales
    factors = weight.factors if layout.has_offsets else weight.factors[..., :1]
    if not layout.has_offsets and layout.span == GROUP_SIZE:
        pairs = pairs[..., :1]
    if layout.is_float:
        pairs = pairs.to(torch.float8_e4m3fn).view(torch.uint8)
        factors = factors / 2  # the table has twice the levels, to make them integers
    elif layout.counts_from_zero:
        pairs = pairs.to(torch.uint8)
        factors = factors.half()
    elif layout.scaling == "two-level":
        pairs = pairs.to(torch.int8)
    words = _by_super_block(pairs)
    if layout.span > GROUP_SIZE:
        words = words[..., :: layout.span // GROUP_SIZE]
    return torch.cat([factors.contiguous().view(torch.int32), words], 2)


def _by_super_block(by_group: Tensor) -> Tensor:
    outputs, groups, values = by_group.shape
    per_block = SUPER_BLOCK // GROUP_SIZE
    padded = F.pad(by_group, (0, 0, 0, -groups % per_block)).contiguous()
    return padded.view(outputs, -1, per_block * values).view(torch.int32)
