"""One tile of a matmul: the main loop for each kind of arithmetic, and the epilogue.

The dense and the grouped kernel are both built from these functions. A tile is [outputs, rows], so
that the weights, which are dequantized in registers, are the tensor core's left operand. The loops
need no mask for rows or outputs: padding repeats the last one, and is not stored.
"""

import triton
import triton.language as tl

from model.backends.layouts import BLOCK_OUTPUTS
from model.backends.triton.activations import store_groups
from model.backends.triton.dequant import (
    as_int8,
    byte_gain,
    dequantize_tile,
    group_scales,
    int8_term,
    signed_bytes,
)

# The epilogues, which the `epilogue` argument selects.
STORE, ADD, SILU_GATE, GELU_GATE = range(4)
_ADD = tl.constexpr(ADD)
_SILU_GATE = tl.constexpr(SILU_GATE)
_GELU_GATE = tl.constexpr(GELU_GATE)
_BLOCK = tl.constexpr(BLOCK_OUTPUTS)
# _FLOAT_BITS is the bit pattern of _FLOAT. Adding an integer n to it gives the bits of _FLOAT + n,
# so an int32 accumulator that starts there needs only a bitcast to become a float.
_FLOAT_BITS = tl.constexpr(0x4B400000)
_FLOAT = tl.constexpr(12582912.0)


@triton.jit
def _blocks(tile: tl.tensor, matrix: tl.tensor, outputs: tl.tensor, BN: tl.constexpr) -> tl.tensor:
    """Return the block of each of a tile's outputs, in a packed stack of matrices."""
    blocks = tl.cdiv(outputs, _BLOCK)
    own = tl.minimum(tile * (BN // _BLOCK) + tl.arange(0, BN) // _BLOCK, blocks - 1)
    return matrix * blocks + own


@triton.jit
def _plain_rows(
    tile: tl.tensor, matrix: tl.tensor, outputs: tl.tensor, BN: tl.constexpr
) -> tl.tensor:
    """Return the row of each of a tile's outputs, in the order that packing would give them."""
    place = tile * BN + tl.arange(0, BN)
    row = place // 16 * 8 + place % 8 + place // 8 % 2 * tl.cdiv(outputs, 2)
    return matrix.to(tl.int64) * outputs + tl.minimum(row, outputs - 1)


@triton.jit
def accumulate(
    x: tl.tensor, x_scales: tl.tensor, x_rows: tl.tensor, weight: tl.tuple, matrix: tl.tensor,
    tile: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, first: tl.tensor, stop: tl.tensor,
    LAYOUT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, RAGGED: tl.constexpr,
    STAGES: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return float32 [BN, rows]: the sums over the inputs from `first` to `stop`.

    `x_scales` is None unless x is int8. RAGGED means that BK does not divide `inputs`, which
    is allowed only for weights that are not packed.
    """
    starts = x_rows.to(tl.int64) * inputs
    if not LAYOUT.is_packed:
        rows = _plain_rows(tile, matrix, outputs, BN)
        sums = _plain_sums(x + starts, weight.codes + rows * inputs, first, stop, BK, RAGGED)
        if LAYOUT.scaling == "row":
            sums *= tl.load(weight.scales + rows)[:, None] * tl.load(x_scales + x_rows)[None, :]
    elif x_scales is not None:
        block = _blocks(tile, matrix, outputs, BN)
        pairs = x_scales + x_rows.to(tl.int64) * (inputs // 16)
        sums = _integer_sums(
            x + starts, pairs, weight, block, inputs, first, stop, LAYOUT, BK, STAGES, PTX
        )
    else:
        block = _blocks(tile, matrix, outputs, BN)
        sums = _widened_sums(x + starts, weight, block, inputs, first, stop, LAYOUT, BK, PTX)
        if LAYOUT.scaling == "row":
            sums *= tl.load(weight.scales + block * _BLOCK + tl.arange(0, BN) % _BLOCK)[:, None]
    return sums


@triton.jit
def _plain_sums(
    x: tl.tensor, w: tl.tensor, first: tl.tensor, stop: tl.tensor, BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    TYPE: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros([w.shape[0], x.shape[0]], TYPE)
    for start in range(first, stop, BK):
        k = tl.multiple_of(start, BK) + tl.arange(0, BK)
        if RAGGED:
            weights = tl.load(w[:, None] + k[None, :], k[None, :] < stop, 0)
            xs = tl.load(x[None, :] + k[:, None], k[:, None] < stop, 0)
        else:
            weights = tl.load(w[:, None] + k[None, :])
            xs = tl.load(x[None, :] + k[:, None])
        sums = tl.dot(weights, xs, sums, input_precision="ieee", out_dtype=TYPE)
    return sums.to(tl.float32)


@triton.jit
def input_start(
    step: tl.tensor, WITHIN: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the input index WITHIN a loop step, split into a multiple of 64 and an offset."""
    if BK >= 64:
        return step * BK, WITHIN
    else:
        return step // 2 * 64, step % 2 * 32


@triton.jit
def _widened_sums(
    x: tl.tensor, weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, first: tl.tensor,
    stop: tl.tensor, LAYOUT: tl.constexpr, BK: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # With two dots per iteration, Triton gives each warp separate outputs. With one, several warps
    # would dequantize the same weights.
    WIDTH: tl.constexpr = max(BK // 2, 32)
    xs = x[None, :] + tl.arange(0, WIDTH)[:, None]
    sums = tl.zeros([block.shape[0], x.shape[0]], tl.float32)
    for step in range(first // BK, stop // BK):
        for part in tl.static_range(BK // WIDTH):
            base, offset = input_start(step, part * WIDTH, BK)
            weights = dequantize_tile(
                weight, block, inputs, base, offset, WIDTH, LAYOUT, x.dtype.element_ty, PTX
            )
            sums = tl.dot(weights, tl.load(xs + (base + offset)), sums, input_precision="ieee")
    return sums


@triton.jit
def scaled_int8_dot(weights: tl.tensor, x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the float32 dot of int8 [outputs, 32] and [32, rows], times `scale` [outputs, 1]."""
    raised = tl.full([weights.shape[0], x.shape[1]], _FLOAT_BITS, tl.int32)
    raised = tl.dot(weights, x, raised, out_dtype=tl.int32)
    return tl.fma(raised.to(tl.float32, bitcast=True), scale, -_FLOAT * scale)


@triton.jit
def _integer_sums(
    x: tl.tensor, x_pairs: tl.tensor, weight: tl.tuple, block: tl.tensor, inputs: tl.tensor,
    first: tl.tensor, stop: tl.tensor, LAYOUT: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply the weights' integer codes by int8 activations, and scale each group's sum."""
    BN: tl.constexpr = block.shape[0]
    BM: tl.constexpr = x.shape[0]
    xs = x[None, :] + tl.arange(0, 32)[:, None]
    x_pairs = x_pairs[:, None] + tl.arange(0, 2)[None, :]
    sums = tl.zeros([BN, BM], tl.float32)
    for step in tl.range(first // BK, stop // BK, num_stages=STAGES):
        for group in tl.static_range(BK // 32):
            base, offset = input_start(step, 32 * group, BK)
            words = signed_bytes(weight, block, inputs, base + offset, LAYOUT, PTX)
            x_codes = tl.load(xs + (base + offset))
            x_scale, x_sum = tl.split(tl.load(x_pairs + (step * (BK // 16) + 2 * group)))
            for number in tl.static_range(32 // min(LAYOUT.span, 32)):
                if LAYOUT.span == 16:
                    own, scale = int8_term(
                        words, weight, block, inputs, base, offset, number, LAYOUT
                    )
                else:
                    own = words
                    scale, addend = group_scales(weight, block, inputs, base, offset, 32, LAYOUT)
                scale = scale.to(tl.float32) * (1 / byte_gain(LAYOUT))
                term = scaled_int8_dot(as_int8(own, PTX), x_codes, scale)
                if LAYOUT.has_offsets and LAYOUT.span > 16:
                    term = tl.fma(addend.to(tl.float32), x_sum[None, :], term)
                sums = tl.fma(term, x_scale[None, :], sums)
    return sums


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, is_gelu: tl.tensor) -> tl.tensor:
    """Return act(gate) * up, with act(x) = x * sigmoid(y).

    For SiLU, y is x. For tanh GELU, y is a cubic in x.
    """
    y = tl.where(is_gelu, gate * (1.5957691216 + 0.0713548163 * gate * gate), gate)
    fade = tl.exp(-tl.abs(y))  # this cannot overflow
    return gate * tl.where(gate < 0, fade, 1.0) / (1.0 + fade) * up


@triton.jit
def store(
    sums: tl.tensor, y: tl.tensor, rounded: tl.tuple, y_rows: tl.tensor, is_row: tl.tensor,
    stride: tl.tensor, tile: tl.tensor, half: tl.tensor, rest: tl.tensor, epilogue: tl.tensor,
) -> None:  # fmt: skip
    """Apply the epilogue and store a tile of a matrix with `half + rest` outputs.

    A gated result is also quantized into `rounded`, if that is given.
    """
    BN: tl.constexpr = sums.shape[0]
    BM: tl.constexpr = sums.shape[1]
    by_half = tl.permute(tl.reshape(sums, BN // 16, 2, 8, BM), 3, 0, 2, 1)
    lower, upper = tl.split(tl.reshape(by_half, BM, BN // 2, 2))
    first = tile * (BN // 2)
    column = first + tl.arange(0, BN // 2)[None, :]
    starts = y_rows.to(tl.int64) * stride
    at = y + starts[:, None] + column
    in_lower = is_row[:, None] & (column < half)
    if epilogue >= _SILU_GATE:
        values = gated(lower, upper, epilogue == _GELU_GATE)
        tl.store(at, values.to(y.dtype.element_ty), in_lower)
        if rounded is not None:
            store_groups(rounded, values, starts + first, is_row, half - first)
    else:
        in_upper = is_row[:, None] & (column < rest)
        if epilogue == _ADD:
            lower += tl.load(at, in_lower, 0.0).to(tl.float32)
            upper += tl.load(at + half, in_upper, 0.0).to(tl.float32)
        tl.store(at, lower.to(y.dtype.element_ty), in_lower)
        tl.store(at + half, upper.to(y.dtype.element_ty), in_upper)
