"""Quantize activations to int8 for the integer matmuls.

`--quantize int8` is W8A8: each row is rotated by a Hadamard matrix, and has one scale. On GPUs with
fast int8, the grouped formats can use int8 activations too, with one scale per 32 values. To save a
launch, the kernel that produces a matmul's input also quantizes it. The result is attached to the
16-bit tensor as its attribute `rounded`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.card import Card, wait_for_inputs
from model.quant.groups import GROUP_SIZE
from model.quant.weights import ACTIVATION_LEVELS, hadamard_size

_LEVELS = tl.constexpr(ACTIVATION_LEVELS)


class Rounded(NamedTuple):
    codes: Tensor  # int8 [rows, width]
    scales: Tensor  # float32 [rows], or [rows, groups, 2] with each group's scale and sum of codes


def allocate_rounded(y: Tensor, card: Card, pass_rows: int) -> Rounded | None:
    """Attach buffers for a group-quantized copy of `y`, which the caller's kernel must fill.

    Return None if this pass does not quantize activations, or the width is not whole groups.
    """
    rows, width = y.shape
    if not card.rounds(pass_rows) or width % GROUP_SIZE:
        return None
    scales = y.new_empty(rows, width // GROUP_SIZE, 2, dtype=torch.float32)
    y.rounded = Rounded(torch.empty_like(y, dtype=torch.int8), scales)  # type: ignore[attr-defined]
    return y.rounded  # type: ignore[attr-defined]


@triton.jit
def _nearest(levels: tl.tensor) -> tl.tensor:
    return tl.floor(levels + 0.5)


@triton.jit
def _sizes(values: tl.tensor) -> tl.tensor:
    """Return absolute values, with NaN mapped to infinity so that a maximum cannot hide it."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def store_groups(
    rounded: tl.tuple, values: tl.tensor, at: tl.tensor, is_row: tl.tensor, width: tl.tensor
) -> None:
    """Quantize float32 [rows, columns] in groups of 32, and store the first `width` columns.

    `at` [rows] is the offset of each row's first value. Within a group, the codes are stored in the
    order (octet, thread, odd, half), to match the byte order of the weights in `packing.py`.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    groups = tl.reshape(values, ROWS, COLUMNS // 32, 32)
    scales = tl.maximum(tl.max(_sizes(groups), 2), 1e-30) / _LEVELS
    levels = _nearest(groups * (1 / scales)[:, :, None])
    by_half = tl.reshape(levels.to(tl.int8), ROWS, COLUMNS // 32, 2, 16)
    codes = tl.reshape(tl.permute(by_half, 0, 1, 3, 2), ROWS, COLUMNS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = tl.multiple_of(at, 32)
    tl.store(rounded.codes + at[:, None] + column, codes, is_row[:, None] & (column < width))
    group = tl.arange(0, COLUMNS // 32)[None, :]
    pair = rounded.scales + 2 * ((at // 32)[:, None] + group)
    inside = is_row[:, None] & (32 * group < width)
    tl.store(pair, scales, inside)
    tl.store(pair + 1, tl.sum(levels, 2), inside)


@triton.jit
def _in_stored_order(values: tl.tensor) -> tl.tensor:
    """Reorder [rows, 32] as `store_groups` does, in float32."""
    by_half = tl.reshape(values, values.shape[0], 2, 16)
    return tl.reshape(tl.permute(by_half, 0, 2, 1), values.shape[0], 32).to(tl.float32)


@triton.jit
def _to_int8(values: tl.tensor, gain: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
    return tl.fma(values, gain, 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantize_two_tiles(
    first: tl.tensor, second: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Quantize two finite [rows, 32]. Return their codes, and a scale for each row.

    The tiles share their scales, since a maximum across threads takes many instructions.
    """
    first = _in_stored_order(first)
    second = _in_stored_order(second)
    sizes = tl.maximum(tl.abs(first), tl.abs(second))
    largest = tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-30)
    gain = tl.fdiv(tl.full([1, 1], _LEVELS, tl.float32), largest)
    return _to_int8(first, gain), _to_int8(second, gain), largest * (1 / _LEVELS)


@triton.jit(do_not_specialize=["count"])
def _round_groups(x: tl.tensor, rounded: tl.tuple, count: tl.tensor) -> None:
    """Quantize x as `count` rows of one group each, since groups never cross rows."""
    wait_for_inputs()
    group = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    values = tl.load(x + 32 * group[:, None] + tl.arange(0, 32), (group < count)[:, None], 0.0)
    store_groups(rounded, values.to(tl.float32), 32 * group, group < count, 32)


def round_groups(x: Tensor, card: Card, pass_rows: int) -> Rounded:
    """Quantize x in groups, or reuse the result if the kernel that produced x already did."""
    if (rounded := getattr(x, "rounded", None)) and rounded.scales.ndim == 3:
        return rounded
    rounded = allocate_rounded(x.detach(), card, pass_rows)
    assert rounded
    count = x.numel() // GROUP_SIZE
    card.launch(_round_groups, [triton.cdiv(count, 128)], x, rounded, count)
    return rounded


@triton.jit
def _signs(SIZE: tl.constexpr, block: tl.tensor) -> tl.tensor:
    """Return a block-diagonal [SIZE, SIZE] of Hadamard matrices of size `block`, at most 32."""
    i = tl.arange(0, SIZE)[:, None]
    j = tl.arange(0, SIZE)[None, :]
    bits = i & j & (block - 1)
    odd = (bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) & 1
    return tl.where((i ^ j) < block, 1.0 - 2.0 * odd, 0.0)


@triton.jit
def _rotated(values: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Apply a Hadamard transform of block `size` to 2,048 consecutive values, as [64, 32].

    It factors into a transform within each row and a transform across rows.
    """
    along = tl.dot(values.to(tl.float32), _signs(32, 32))
    return tl.dot(_signs(64, size // 32), along)


@triton.jit(do_not_specialize=["size"])
def _round_row(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, rounded: tl.tuple, width: tl.tensor,
    size: tl.tensor, eps: tl.tensor,
) -> None:  # fmt: skip
    """Rotate and quantize one row. With a `weight`, RMS-normalize it first and store that in y."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64) * width
    tile = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    factor = 1.0
    if weight is not None:
        squares = tl.zeros([64, 32], tl.float32)
        for first in range(0, width, 2048):
            wide = tl.load(x + row + first + tile, first + tile < width, 0.0).to(tl.float32)
            squares += wide * wide
        factor = tl.rsqrt(tl.sum(squares) / width + eps)
    peaks = tl.zeros([64, 32], tl.float32)
    scale = 0.0
    for is_rounding in tl.static_range(2):  # the first sweep finds the scale
        for first in range(0, width, 2048):
            at = row + first + tile
            inside = first + tile < width
            values = tl.load(x + at, inside, 0.0)
            if weight is not None:
                gains = tl.load(weight + first + tile, inside, 0.0).to(tl.float32)
                values = (values.to(tl.float32) * factor * gains).to(values.dtype)
            rotated = _rotated(values, size)
            if is_rounding:
                tl.store(rounded.codes + at, _nearest(rotated / scale).to(tl.int8), inside)
                if weight is not None:
                    tl.store(y + at, values, inside)
            else:
                peaks = tl.maximum(peaks, _sizes(rotated))
        scale = tl.maximum(tl.max(peaks), 1e-30) / _LEVELS
    tl.store(rounded.scales + tl.program_id(0), scale * tl.rsqrt(size.to(tl.float32)))


def round_rows(x: Tensor, card: Card) -> Rounded:
    """Rotate x and quantize it per row, or reuse the result if the norm kernel already did."""
    if (rounded := getattr(x, "rounded", None)) and rounded.scales.ndim == 1:
        return rounded
    return _round(x, None, None, 0.0, card)


def norm_and_round_rows(x: Tensor, weight: Tensor, eps: float, card: Card) -> Tensor:
    y = torch.empty_like(x)
    y.rounded = _round(x, weight, y, eps, card)  # type: ignore[attr-defined]
    return y


def _round(x: Tensor, weight: Tensor | None, y: Tensor | None, eps: float, card: Card) -> Rounded:
    rows, width = x.shape
    rounded = Rounded(torch.empty_like(x, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32))
    size = hadamard_size(width)
    card.launch(_round_row, [rows], x, weight, y, rounded, width, size, eps, num_stages=1)
    return rounded
