"""Round activations to int8, for the matmuls that multiply integers.

`--quantize int8` is W8A8: each row is rotated by a Hadamard matrix, and has one scale. The formats
with groups can take activations with a scale for every 32, where the card multiplies int8 faster.
A kernel that makes a matmul's input rounds it too, which saves a launch. The result travels with
the 16-bit tensor, as its attribute `rounded`.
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


def room_for_groups(y: Tensor, card: Card, pass_rows: int) -> Rounded | None:
    """If this pass rounds in groups, attach room for that to `y`, which a kernel is to fill."""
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
    """A NaN counts as infinite, since a maximum would hide it."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def store_groups(
    rounded: tl.tuple, values: tl.tensor, at: tl.tensor, is_row: tl.tensor, width: tl.tensor
) -> None:
    """Round float32 [rows, columns], of which `width` columns exist, and store them.

    `at` [rows] is where each row's first value belongs. Within a group the codes are stored in the
    order (octet, thread, odd, half), in which `packing.py` has put the weights' bytes.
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


@triton.jit(do_not_specialize=["count"])
def _round_groups(x: tl.tensor, rounded: tl.tuple, count: tl.tensor) -> None:
    """Groups never straddle rows, so x is read as `count` rows of one group."""
    wait_for_inputs()
    group = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    values = tl.load(x + 32 * group[:, None] + tl.arange(0, 32), (group < count)[:, None], 0.0)
    store_groups(rounded, values.to(tl.float32), 32 * group, group < count, 32)


def round_groups(x: Tensor, card: Card, pass_rows: int) -> Rounded:
    """Return x rounded in groups, which the kernel that made it may have done already."""
    if (rounded := getattr(x, "rounded", None)) and rounded.scales.ndim == 3:
        return rounded
    rounded = room_for_groups(x.detach(), card, pass_rows)
    assert rounded
    count = x.numel() // GROUP_SIZE
    card.launch(_round_groups, [triton.cdiv(count, 128)], x, rounded, count)
    return rounded


@triton.jit
def _signs(SIZE: tl.constexpr, block: tl.tensor) -> tl.tensor:
    """Give [SIZE, SIZE] with Hadamard matrices of size `block`, at most 32, down its diagonal."""
    i = tl.arange(0, SIZE)[:, None]
    j = tl.arange(0, SIZE)[None, :]
    bits = i & j & (block - 1)
    odd = (bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) & 1
    return tl.where((i ^ j) < block, 1.0 - 2.0 * odd, 0.0)


@triton.jit
def _rotated(values: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Rotate [64, 32] consecutive values in blocks of `size`: along the rows, then across them."""
    along = tl.dot(values.to(tl.float32), _signs(32, 32))
    return tl.dot(_signs(64, size // 32), along)


@triton.jit(do_not_specialize=["size"])
def _round_row(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, rounded: tl.tuple, width: tl.tensor,
    size: tl.tensor, eps: tl.tensor,
) -> None:  # fmt: skip
    """With a `weight`, x goes through the RMS norm first, and `y` gets that."""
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
    """Return x rotated and rounded by rows, which its norm may have done already."""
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
