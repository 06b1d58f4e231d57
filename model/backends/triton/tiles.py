"""The tiles that each kernel may take. Start-up races them; with no race, the first is used."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton

from model.backends.triton.card import INTERPRETED, Card
from model.backends.triton.packing import Packed


class MatmulTile(NamedTuple):
    outputs: int
    rows: int  # for experts, the most: one with few rows takes a half or a quarter of this
    inputs: int
    warps: int
    stages: int  # of the pipeline that loads ahead
    splits: int = 1  # programs that share the tile's inputs
    rounds: bool = False  # whether the activations are int8, in groups


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    channels: int  # of queries and keys in one dot; with fewer than a head has, there is a loop
    values: int  # channels of the output that one program makes
    warps: int
    stages: int
    programs: int  # for each processor, which the keys are split to reach


CUBLAS = MatmulTile(0, 0, 0, 0, 0)

# The first five fields of each tile.
Table = dict[float, list[tuple[int, int, int, int, int]]]

# By the most rows of the passes that they suit. These fit the 99 KiB of a GeForce card. None has
# more rows than outputs, for then each warp would widen all of the tile's weights.
_DENSE: Table = {
    16: [(128, 16, 128, 4, 3), (64, 16, 128, 4, 4)],
    32: [(128, 32, 128, 4, 3), (256, 32, 128, 8, 3)],
    64: [(128, 64, 64, 4, 3), (64, 64, 64, 4, 4)],
    math.inf: [(128, 128, 64, 4, 3), (128, 128, 64, 8, 3)],
}
_DENSE_IN_INT8: Table = {
    64: [(128, 64, 64, 4, 3), (64, 64, 64, 4, 4)],
    math.inf: [(128, 128, 64, 8, 3), (128, 64, 64, 4, 3)],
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
# By the rows that an expert would get if all were used alike.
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
_LEAST_STEPS = 4  # of the main loop, for each program that shares a tile
_MOST_SPLITS = 16


def _for(table: Table, rows: float) -> list[MatmulTile]:
    tiles = next(tiles for most, tiles in table.items() if rows <= most)
    return [MatmulTile(*each) for each in tiles]


def _fitted(tile: MatmulTile, weight: Packed, card: Card) -> MatmulTile:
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
    bits = weight.layout.bits or 16
    activation_bits = 8 if tile.rounds or weight.format == "int8" else 16
    stage = inputs * (tile.outputs * (bits + 1) + tile.rows * activation_bits) // 8
    buffers = card.shared_memory // stage
    # Before Hopper, the stage that is being multiplied is in registers.
    stages = min(tile.stages, buffers if card.has_warpgroups else buffers + 1)
    return tile._replace(inputs=inputs, stages=stages)


def _needs_small_tiles(card: Card) -> bool:
    return not card.has_tensor_cores or card.dtype.itemsize > 2


def _interpreted(weight: Packed, rows: int, card: Card) -> list[MatmulTile]:
    """The interpreter pays for each operation and not for each value, so its tiles are huge."""
    outputs = min(2048, max(64, triton.next_power_of_2(weight.outputs)))
    inputs = math.gcd(256, weight.inputs) if weight.layout.is_packed else 256
    rounds = card.rounds(rows) and weight.layout.has_groups
    return [MatmulTile(outputs, min(rows, 128), inputs, warps=4, stages=1, rounds=rounds)]


def dense_tiles(weight: Packed, rows: int, card: Card) -> list[MatmulTile]:
    if INTERPRETED:
        return [CUBLAS] if weight.format == "none" else _interpreted(weight, rows, card)
    if _needs_small_tiles(card):
        shapes = _for(_SMALL, rows)
    else:
        shapes = _for(_DENSE_ON_HOPPER if card.has_warpgroups else _DENSE, rows)
    if card.rounds(rows) and weight.layout.has_groups:
        shapes = [*(each._replace(rounds=True) for each in _for(_DENSE_IN_INT8, rows)), *shapes]
    tiles = []
    for shape in shapes:
        tile = _fitted(shape, weight, card)
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(weight.outputs, tile.outputs)
        most = min(_MOST_SPLITS, weight.inputs // (_LEAST_STEPS * tile.inputs))
        for waves in (2, 1, 4, 0):  # of programs over the card
            splits = max(1, min(most, waves * card.processors // count))
            tiles.append(tile._replace(splits=splits))
    if weight.format == "none":  # cuBLAS is hard to beat once a pass is bound by multiplies
        tiles = [CUBLAS, *tiles] if rows <= 256 and card.has_tensor_cores else [CUBLAS]
    return list(dict.fromkeys(tiles))


def expert_tiles(weight: Packed, rows: int, share: float, card: Card) -> list[MatmulTile]:
    """`share` is the part of a pass's rows that an expert gets on average."""
    if INTERPRETED:
        return _interpreted(weight, rows, card)
    if _needs_small_tiles(card):
        shapes = _for(_SMALL, rows)
    else:
        shapes = _for(_EXPERTS_ON_HOPPER if card.has_warpgroups else _EXPERTS, rows * share)
    if card.rounds(rows) and weight.layout.has_groups and rows * share > 4:
        shapes = [*(each._replace(rounds=True) for each in _for(_DENSE_IN_INT8, 64)), *shapes]
    return list(dict.fromkeys(_fitted(shape, weight, card) for shape in shapes))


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
        if card.capability >= (10, 0):  # where the first of those spills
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
