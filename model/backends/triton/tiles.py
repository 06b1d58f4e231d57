"""Candidate tile sizes for each kernel. Start-up autotunes them; the first is the default."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton

from model.backends.layouts import BLOCK_OUTPUTS
from model.backends.triton.card import INTERPRETED, Card
from model.backends.triton.packing import Packed


class MatmulTile(NamedTuple):
    outputs: int
    rows: int  # for experts, a maximum: an expert with few rows uses a half or a quarter
    inputs: int
    warps: int
    stages: int  # of software pipelining
    splits: int = 1  # split-K: the programs that divide the tile's inputs
    rounds: bool = False  # whether the activations are int8, in groups


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    channels: int  # Q and K channels per dot; the kernel loops if the head is larger
    values: int  # output channels per program
    warps: int
    stages: int
    programs: int  # the target per SM, which is reached by splitting the keys


CUBLAS = MatmulTile(0, 0, 0, 0, 0)

# Maps a maximum row count to candidates, each given as the first five fields of `MatmulTile`.
Table = dict[float, list[tuple[int, int, int, int, int]]]

# Keyed by the rows of the pass. These fit in a GeForce's 99 KiB of shared memory. None has more
# rows than outputs, since each warp would then dequantize all of the tile's weights.
_DENSE: Table = {
    16: [(128, 16, 128, 4, 3), (64, 16, 128, 4, 4)],
    32: [(128, 32, 128, 4, 3), (256, 32, 128, 8, 3)],
    64: [(128, 64, 64, 4, 3), (64, 64, 64, 4, 4)],
    math.inf: [(128, 128, 64, 8, 3), (128, 64, 64, 4, 3)],  # 128 x 128 on four warps would spill
}
_DENSE_ON_HOPPER: Table = {
    16: [(64, 16, 128, 4, 4), (128, 16, 128, 4, 4)],
    32: [(64, 32, 128, 4, 4), (128, 32, 128, 4, 4), (128, 32, 128, 8, 4), (64, 32, 256, 4, 3)],
    64: [(64, 64, 128, 4, 4), (128, 64, 128, 8, 3)],
    128: [(64, 128, 64, 4, 4), (128, 128, 64, 8, 4), (64, 64, 128, 4, 4)],
    math.inf: [
        (128, 256, 64, 8, 3),
        (128, 128, 64, 8, 4),
        (64, 128, 64, 4, 4),
        (128, 128, 64, 4, 4),
    ],
}
# Keyed by the rows per expert, assuming uniform routing.
_EXPERTS: Table = {
    4: [(128, 16, 128, 4, 3), (64, 16, 128, 4, 4)],
    math.inf: [(128, 64, 64, 4, 3), (64, 64, 64, 4, 4), (128, 32, 128, 4, 3)],
}
_EXPERTS_ON_HOPPER: Table = {
    4: [(64, 16, 128, 4, 4), (128, 16, 128, 4, 3)],
    16: [(128, 64, 128, 4, 3), (64, 64, 128, 4, 3), (128, 32, 128, 4, 4), (128, 64, 64, 8, 4)],
    math.inf: [(128, 64, 128, 4, 3), (128, 128, 64, 8, 4)],
}
# Without tensor cores, or in float32, larger tiles spill registers or overflow the shared memory.
_SMALL: Table = {math.inf: [(64, 32, 64, 4, 2)]}
_MIN_STEPS = 4  # main loop iterations per split-K program
_MAX_SPLITS = 16


def _lookup(table: Table, rows: float) -> list[MatmulTile]:
    shapes = next(shapes for max_rows, shapes in table.items() if rows <= max_rows)
    return [MatmulTile(*shape) for shape in shapes]


def _int8_tiles(rows: int) -> list[MatmulTile]:
    return [tile._replace(rounds=True) for tile in _lookup(_DENSE, rows)]


def _fit(tile: MatmulTile, weight: Packed, card: Card) -> MatmulTile:
    """Adapt a tile to the weight's format and inputs."""
    inputs = tile.inputs
    if weight.layout.is_packed:
        inputs = math.gcd(inputs, weight.inputs)
    elif weight.format == "int8":
        inputs = max(inputs, 128)
    elif tile.outputs * inputs > 64 * 128:  # unquantized weights fill the shared memory sooner
        inputs = 64
    if tile.rounds and weight.layout.span < 32:  # two sums for each group take more registers
        tile = tile._replace(outputs=64, rows=64, warps=4)
    elif tile.rounds and weight.layout.has_offsets and card.capability >= (10, 0):
        tile = tile._replace(rows=64, warps=4)  # 128 rows spill registers on these GPUs
    bits = weight.layout.bits or 16
    activation_bits = 8 if tile.rounds or weight.format == "int8" else 16
    stage_bytes = inputs * (tile.outputs * (bits + 1) + tile.rows * activation_bits) // 8
    buffers = card.shared_memory // stage_bytes
    # Before Hopper, the stage being multiplied is in registers and needs no buffer.
    stages = min(tile.stages, buffers if card.has_warpgroups else buffers + 1)
    return tile._replace(inputs=inputs, stages=stages)


def _needs_small_tiles(card: Card) -> bool:
    return not card.has_tensor_cores or card.dtype.itemsize > 2


def _interpreter_tiles(weight: Packed, rows: int, card: Card) -> list[MatmulTile]:
    """Use huge tiles, since the interpreter's cost is per operation and not per value."""
    outputs = min(2048, max(64, triton.next_power_of_2(weight.outputs)))
    inputs = math.gcd(256, weight.inputs) if weight.layout.is_packed else 256
    rounds = card.rounds(rows) and weight.layout.has_groups
    return [MatmulTile(outputs, min(rows, 128), inputs, warps=4, stages=1, rounds=rounds)]


def dense_tiles(weight: Packed, rows: int, card: Card) -> list[MatmulTile]:
    if INTERPRETED:
        return [CUBLAS] if weight.format == "none" else _interpreter_tiles(weight, rows, card)
    if _needs_small_tiles(card):
        shapes = _lookup(_SMALL, rows)
    else:
        shapes = _lookup(_DENSE_ON_HOPPER if card.has_warpgroups else _DENSE, rows)
    if card.rounds(rows) and weight.layout.has_groups:
        shapes = _int8_tiles(rows) + shapes
    tiles = []
    for shape in shapes:
        tile = _fit(shape, weight, card)
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(weight.outputs, tile.outputs)
        max_splits = min(_MAX_SPLITS, weight.inputs // (_MIN_STEPS * tile.inputs))
        for waves in (2, 1, 4, 0):  # the target of programs per SM; 0 means no split-K
            splits = max(1, min(max_splits, waves * card.processors // count))
            tiles.append(tile._replace(splits=splits))
    if weight.format == "none":  # cuBLAS is hard to beat once a pass is compute-bound
        tiles = [CUBLAS, *tiles] if rows <= 256 and card.has_tensor_cores else [CUBLAS]
    return list(dict.fromkeys(tiles))


def transposed_tiles(weight: Packed, rows: int, card: Card) -> list[MatmulTile]:
    """Return tiles for x W. Its outputs are W's inputs, and each step sums a block of W's rows."""
    # In int8, each half of a block must be one whole group of the activations.
    rounds = card.rounds(rows) and weight.outputs % BLOCK_OUTPUTS == 0
    shapes = [(64, 256, 8), (128, 128, 8)] if rows > 128 else [(128, min(rows, 64), 4)]
    if rounds and rows > 128:  # the second would round each weight twice, and spill registers
        del shapes[1]
    if _needs_small_tiles(card) and not INTERPRETED:
        shapes = [(64, 32, 4)]
    tiles = []
    for outputs, tile_rows, warps in shapes:
        outputs = math.gcd(outputs, weight.inputs)
        count = triton.cdiv(rows, tile_rows) * weight.inputs // outputs
        max_splits = min(_MAX_SPLITS, weight.outputs // (_MIN_STEPS * BLOCK_OUTPUTS))
        for waves in (4, 2):
            splits = max(1, min(max_splits, waves * card.processors // count))
            tiles.append(MatmulTile(outputs, tile_rows, BLOCK_OUTPUTS, warps, 2, splits, rounds))
    return list(dict.fromkeys(tiles))


def expert_tiles(weight: Packed, rows: int, share: float, card: Card) -> list[MatmulTile]:
    """`share` is the fraction of a pass's rows that an expert gets on average."""
    if INTERPRETED:
        return _interpreter_tiles(weight, rows, card)
    if _needs_small_tiles(card):
        shapes = _lookup(_SMALL, rows)
    else:
        shapes = _lookup(_EXPERTS_ON_HOPPER if card.has_warpgroups else _EXPERTS, rows * share)
    if card.rounds(rows) and weight.layout.has_groups and rows * share > 4:
        shapes = _int8_tiles(64) + shapes
    return list(dict.fromkeys(_fit(shape, weight, card) for shape in shapes))


def attention_tiles(head_size: int, queries: int, card: Card) -> list[AttentionTile]:
    """`queries` counts the rows of a pass times the heads that share their keys."""
    size = max(16, triton.next_power_of_2(head_size))
    shapes: list[tuple[int, int, int, int, int, int]]  # all the fields but the last
    if INTERPRETED:
        shapes = [(128, 128, size, size, 4, 1)]
    elif _needs_small_tiles(card):
        shapes = [(32 if size <= 256 else 16, 16, size, size, 8, 2)]
    elif size <= 128:
        shapes = [(32, 64, size, size, 4, 3), (64, 64, size, size, 4, 3)]
        if queries > 256:
            shapes = [(128, 32, size, size, 8, 3), *shapes]
    elif size == 256:
        shapes = [(64, 32, 256, 256, 4, 3), (64, 64, 64, 256, 8, 3)]
        if card.capability >= (10, 0):  # the first shape spills registers on these GPUs
            shapes[0] = (32, 64, 256, 256, 8, 3)
        if card.has_warpgroups:
            shapes = [(64, 64, 256, 256, 4, 3), (128, 64, 256, 256, 8, 3), (64, 32, 256, 256, 4, 3)]
    else:
        shapes = [(64, 32, 64, size, 8, 3), (32, 64, 64, size, 8, 3)]
        if card.has_warpgroups:
            shapes = [
                (64, 32, size, 256, 4, 3),
                (64, 64, 128, size, 8, 3),
                (128, 64, 128, 256, 8, 3),
            ]
    return [AttentionTile(*shape, programs) for shape in shapes for programs in (2, 1, 4)]
