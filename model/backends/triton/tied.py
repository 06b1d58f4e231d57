"""Use a packed LM head as the embedding table too, so that a tied matrix is held only once.

One kernel looks up rows. The other multiplies probabilities by the table, for self-conditioning.
That sums over the head's outputs, where a matmul sums over its inputs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.layouts import BLOCK_OUTPUTS
from model.backends.triton.activations import quantize_two_tiles, round_groups
from model.backends.triton.card import Card, sum_splits, wait_for_inputs
from model.backends.triton.dequant import dequantize_tile
from model.backends.triton.packing import Packed
from model.backends.triton.tile import input_start, scaled_int8_dot
from model.backends.triton.tiles import MatmulTile

_BLOCK = tl.constexpr(BLOCK_OUTPUTS)


@triton.jit
def _block_weights(
    weight: tl.tuple, block: tl.tensor, tile: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantize one tile of inputs of a block, as [64 outputs, WIDTH]."""
    base, offset = input_start(tile, 0, WIDTH)
    blocks = tl.zeros([_BLOCK], tl.int32) + block
    return dequantize_tile(weight, blocks, inputs, base, offset, WIDTH, LAYOUT, DTYPE, PTX)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _look_up(
    weight: tl.tuple, ids: tl.tensor, y: tl.tensor, inputs: tl.tensor, half: tl.tensor,
    WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [tokens, tiles of inputs]. Each program keeps one row of its token's block."""
    wait_for_inputs()
    token = tl.load(ids + tl.program_id(0)).to(tl.int32)
    within = token % half
    slot = within // 8 * 16 + token // half * 8 + within % 8
    tile = tl.program_id(1)
    weights = _block_weights(weight, slot // _BLOCK, tile, inputs, WIDTH, LAYOUT, tl.float32, False)
    is_own = tl.arange(0, _BLOCK)[:, None] == slot % _BLOCK
    row = tl.sum(tl.where(is_own, weights, 0.0), 0)
    at = tl.program_id(0).to(tl.int64) * inputs + tile * WIDTH + tl.arange(0, WIDTH)
    tl.store(y + at, row.to(y.dtype.element_ty))


def look_up(weight: Packed, ids: Tensor, card: Card) -> Tensor:
    y = ids.new_empty(len(ids), weight.inputs, dtype=card.dtype)
    width = math.gcd(256, weight.inputs)
    half = triton.cdiv(weight.outputs, 2)
    grid = len(ids), weight.inputs // width
    card.launch(_look_up, grid, weight.planes, ids, y, weight.inputs, half, width, weight.layout)
    return y


@triton.jit
def _add_group(
    sums: tl.tensor, weights: tl.tensor, x: tl.tensor, starts: tl.tensor, first: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Add the products of `weights` [inputs, 32 tokens] and those tokens' probabilities."""
    token = first + tl.arange(0, 32)
    xs = tl.load(x + starts[None, :] + token[:, None], token[:, None] < stop, 0.0)
    return tl.dot(weights, xs, sums, input_precision="ieee")


@triton.jit
def _add_int8_group(
    sums: tl.tensor, codes: tl.tensor, scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor,
    starts: tl.tensor, first: tl.tensor,
) -> tl.tensor:  # fmt: skip
    x_codes = tl.load(x + starts[None, :] + (first + tl.arange(0, 32))[:, None])
    x_scale = tl.load(x_scales + (starts + first) // 16)
    return tl.fma(scaled_int8_dot(codes, x_codes, scales), x_scale[None, :], sums)


@triton.jit(do_not_specialize=["rows"])
def _transposed_matmul(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tuple, y: tl.tensor, partial_sums: tl.tensor,
    arrivals: tl.tensor, rows: tl.tensor, inputs: tl.tensor, half: tl.tensor, outputs: tl.tensor,
    LAYOUT: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [row tiles, tiles of the head's inputs, slices of its blocks of outputs]."""
    wait_for_inputs()
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    starts = tl.minimum(row, rows - 1).to(tl.int64) * outputs
    tile = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    blocks = tl.cdiv(outputs, _BLOCK)
    sums = tl.zeros([BN, BM], tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        weights = _block_weights(weight, block, tile, inputs, BN, LAYOUT, y.dtype.element_ty, PTX)
        # A block has 32 tokens from each half of the vocabulary.
        by_half = tl.permute(tl.reshape(weights, 4, 2, 8, BN), 3, 0, 2, 1)
        lower, upper = tl.split(tl.reshape(by_half, BN, 32, 2))
        if x_scales is None:
            sums = _add_group(sums, lower, x, starts, 32 * block, half)
            sums = _add_group(sums, upper, x, starts, half + 32 * block, outputs)
        else:
            # The file's scales run along the inputs, and an int8 dot needs them along the tokens.
            lower, upper, scales = quantize_two_tiles(lower, upper)
            sums = _add_int8_group(sums, lower, scales, x, x_scales, starts, 32 * block)
            sums = _add_int8_group(sums, upper, scales, x, x_scales, starts, half + 32 * block)
    sums, is_whole = sum_splits(sums, partial_sums, arrivals)
    if is_whole:
        at = row[None, :] * inputs + (tile * BN + tl.arange(0, BN))[:, None]
        tl.store(y + at, sums.to(y.dtype.element_ty), row[None, :] < rows)


def transposed_matmul(
    weight: Packed, x: Tensor, tile: MatmulTile, card: Card, uses_ptx: bool
) -> Tensor:
    """Return x W, for x [rows, the head's outputs]."""
    rows = len(x)
    y = torch.empty(rows, weight.inputs, dtype=x.dtype, device=x.device)
    x_values, x_scales = round_groups(x, card, rows) if tile.rounds else (x, None)
    grid = [triton.cdiv(rows, tile.rows), weight.inputs // tile.outputs, tile.splits]
    words = math.prod(grid) * tile.outputs * tile.rows if tile.splits > 1 else 0
    card.launch(
        _transposed_matmul, grid, x_values, x_scales, weight.planes, y, card.partial_sums(words),
        card.arrivals, rows, weight.inputs, triton.cdiv(weight.outputs, 2), weight.outputs,
        weight.layout, tile.outputs, tile.rows, uses_ptx, **card.options(tile.warps, tile.stages),
    )  # fmt: skip
    return y
