"""These kernels work row by row: the norm, int8's rounding, SwiGLU, and RoPE with the K/V store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.batch import Batch
from model.quant.weights import ACTIVATION_LEVELS, hadamard_size
from model.spans import SINK_PAGE

_TILE = 4096  # values for one program
_SINK = tl.constexpr(SINK_PAGE)
_LEVELS = tl.constexpr(ACTIVATION_LEVELS)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    at = row.to(tl.int64)[:, None] * WIDTH + channel[None, :]
    inside = (row < rows)[:, None] & (channel < WIDTH)[None, :]
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + channel, channel < WIDTH, 0.0).to(tl.float32)[None, :]
    tl.store(y + at, values.to(y.dtype.element_ty), inside)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (rows, width), y = x.shape, torch.empty_like(x)
    block = triton.next_power_of_2(width)
    each = max(1, _TILE // block)
    _norm[triton.cdiv(rows, each),](x, weight, y, rows, eps, width, block, each, num_warps=8)
    return y


@triton.jit
def _signs(SIZE: tl.constexpr, block: tl.tensor) -> tl.tensor:
    """Give [SIZE, SIZE] with Hadamard matrices of size `block`, at most 32, down its diagonal."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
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
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    width: tl.tensor, size: tl.tensor, eps: tl.tensor, NORM: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * width
    tile = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    factor = 1.0
    if NORM:
        squares = tl.zeros([64, 32], tl.float32)
        for first in range(0, width, 2048):
            wide = tl.load(x + row + first + tile, first + tile < width, 0.0).to(tl.float32)
            squares += wide * wide
        factor = tl.rsqrt(tl.sum(squares) / width + eps)
    peaks, scale = tl.zeros([64, 32], tl.float32), 0.0
    for is_rounding in tl.static_range(2):  # the first sweep finds the scale
        for first in range(0, width, 2048):
            at, inside = row + first + tile, first + tile < width
            values = tl.load(x + at, inside, 0.0)
            if NORM:
                gains = tl.load(weight + first + tile, inside, 0.0).to(tl.float32)
                values = (values.to(tl.float32) * factor * gains).to(values.dtype)
            rotated = _rotated(values, size)
            if is_rounding:
                tl.store(codes + at, tl.floor(rotated / scale + 0.5).to(tl.int8), inside)
                if NORM:
                    tl.store(y + at, values, inside)
            else:  # a maximum would hide a NaN
                peaks = tl.maximum(
                    peaks, tl.where(rotated == rotated, tl.abs(rotated), float("inf"))
                )
        scale = tl.maximum(tl.max(peaks), 1e-30) / _LEVELS
    tl.store(scales + tl.program_id(0), scale * tl.rsqrt(size.to(tl.float32)))


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Give int8's codes [rows, width] and scales [rows] for x, unless its norm has made them."""
    return getattr(x, "rounded", None) or _round(x, None, None, 0.0)


def norm_and_round(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Give the norm, which carries its own rounding to the int8 matmul that follows it."""
    y = torch.empty_like(x)
    y.rounded = _round(x, weight, y, eps)  # type: ignore[attr-defined]
    return y


def _round(x: Tensor, weight: Tensor | None, y: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
    size = hadamard_size(width)
    _round_row[rows,](x, weight, y, codes, scales, width, size, eps, y is not None, num_stages=1)
    return codes, scales


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, is_gelu: tl.tensor) -> tl.tensor:
    """Both gates are x * sigmoid(y). SiLU's y is x, and that of GELU's tanh form is a cubic."""
    y = tl.where(is_gelu, gate * (1.5957691216 + 0.0713548163 * gate * gate), gate)
    fade = tl.exp(-tl.abs(y))  # which cannot overflow
    return gate * tl.where(gate < 0, fade, 1.0) / (1.0 + fade) * up


@triton.jit(do_not_specialize=["rows", "gelu"])
def _swiglu(
    gate_up: tl.tensor, y: tl.tensor, rows: tl.tensor, width: tl.tensor, gelu: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    at, inside = gate_up + row * 2 * width + channel, (row < rows) & (channel < width)
    gate, up = tl.load(at, inside, 0.0), tl.load(at + width, inside, 0.0)
    result = gated(gate.to(tl.float32), up.to(tl.float32), gelu != 0)
    tl.store(y + row * width + channel, result.to(y.dtype.element_ty), inside)


def swiglu(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(rows, width)
    _swiglu[triton.cdiv(rows, 16), triton.cdiv(width, 128)](
        gate_up, y, rows, width, int(gelu), 16, 128
    )
    return y


@triton.jit(
    do_not_specialize=["count", "pages", "context"],
    do_not_specialize_on_alignment=["positions", "slot_mapping"],
)
def _rope(
    qkv: tl.tensor, cos_sin: tl.tensor, norms: tl.tensor, positions: tl.tensor, slot_mapping: tl.tensor,
    cache: tl.tensor, count: tl.tensor, pages: tl.tensor, context: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, EACH: tl.constexpr, NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes EACH of the `count` heads of all rows."""
    index = (tl.program_id(0) * EACH + tl.arange(0, EACH))[:, None]
    row, head = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    channel = tl.arange(0, BLOCK)[None, :]
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    inside, is_value = (index < count) & (channel < SIZE), head >= HEADS + KV_HEADS
    rotates = inside & (channel < 2 * HALF) & ~is_value
    own = qkv + index.to(tl.int64) * SIZE
    x = tl.load(own + channel, inside, 0.0).to(tl.float32)
    other = tl.load(own + partner, rotates, 0.0).to(tl.float32)
    if norms is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        part = (head >= HEADS).to(tl.int32) + is_value.to(tl.int32)
        gains, is_normed = norms + part * SIZE, part < NORMED
        gain = tl.load(gains + channel, inside & is_normed, 0.0).to(tl.float32)
        x = tl.where(is_normed, x * factor * gain, x)
        other *= factor * tl.load(gains + partner, rotates, 0.0).to(tl.float32)
    position = tl.minimum(tl.load(positions + row, index < count, 0), context - 1)
    angle = cos_sin + position * 2 * HALF + channel % HALF
    cos, sin = tl.load(angle, rotates, 1.0), tl.load(angle + HALF, rotates, 0.0)
    result = (x * cos + tl.where(channel < HALF, -other, other) * sin).to(qkv.dtype.element_ty)
    tl.debug_barrier()  # another thread may still be reading this one's partner
    tl.store(own + channel, result, inside if NORMED > 2 else inside & ~is_value)
    page = tl.load(slot_mapping + row, index < count, _SINK)
    is_kept = inside & (head >= HEADS) & (page != _SINK)
    tl.store(cache + ((head - HEADS).to(tl.int64) * pages + page) * SIZE + channel, result, is_kept)


def rope(
    qkv: Tensor, cos_sin: Tensor, norms: Tensor | None, eps: float, batch: Batch, cache: Tensor
) -> None:
    (rows, all_heads, size), (both_heads, pages, _) = qkv.shape, cache.shape
    (context, _, half), block = cos_sin.shape, triton.next_power_of_2(size)
    count, each = rows * all_heads, _TILE // block
    _rope[triton.cdiv(count, each),](
        qkv, cos_sin, norms, batch.positions, batch.slot_mapping, cache, count, pages, context, eps,
        all_heads - both_heads, both_heads // 2, size, half, block, each,
        0 if norms is None else len(norms) // size, num_warps=8,
    )  # fmt: skip
