"""Experts run as grouped matmuls. Rows are routed on the device, so a graph can hold them.

A pair is one row's choice of one expert, numbered row * active + rank. Routing appends each pair
to its expert's list in any order, which changes no result, since a matmul treats rows apart.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import Routing
from model.backends.triton.matmuls import (
    GELU,
    SILU,
    STEP_TILES,
    UNGATED,
    Packed,
    accumulate,
    scaled,
    tile_outputs,
    write,
)
from model.backends.triton.rows import round_rows

# Scores are kept finite, so that even a row of NaN chooses experts that exist, and none twice.
_INVALID, _BARRED = tl.constexpr(-1e30), tl.constexpr(-1e35)


@triton.jit(do_not_specialize=["rows"])
def _router_logits(
    x: tl.tensor, router: tl.tensor, logits: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 16 + tl.arange(0, 16)
    is_row, is_expert = (row < rows)[:, None], (expert < COUNT)[None, :]
    sums = tl.zeros([32, 16], tl.float32)
    for first in range(0, WIDTH, 64):
        k = first + tl.arange(0, 64)
        xs = tl.load(x + row[:, None] * WIDTH + k[None, :], is_row & (k < WIDTH)[None, :], 0.0)
        w = tl.load(
            router + expert[None, :] * WIDTH + k[:, None], is_expert & (k < WIDTH)[:, None], 0.0
        )
        sums = tl.dot(xs.to(tl.float32), w, sums, input_precision="tf32x3")
    tl.store(logits + row[:, None] * COUNT + expert[None, :], sums, is_row & is_expert)
    if tl.program_id(0) == 0:
        tl.store(counts + expert, 0, expert < COUNT)


@triton.jit
def _first_best(scores: tl.tensor, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores, 1)[:, None]
    return best, tl.min(tl.where(scores == best, lane, 2**30), 1)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor, bias: tl.tensor, gains: tl.tensor, weights: tl.tensor, lists: tl.tensor,
    counts: tl.tensor, rows: tl.tensor, scale: tl.tensor, COUNT: tl.constexpr, ACTIVE: tl.constexpr,
    GROUPS: tl.constexpr, ACTIVE_GROUPS: tl.constexpr, NORMALIZED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    exists = expert < COUNT
    z = tl.load(logits + row * COUNT + expert, (row < rows) & exists, 0.0)
    if bias is None:
        scores = tl.where(
            exists, tl.exp(z - tl.max(tl.where(exists, z, _INVALID), 1)[:, None]), 0.0
        )
        scores /= tl.sum(scores, 1)[:, None]
        ranks = scores
    else:
        scores = tl.sigmoid(tl.maximum(z, -80.0, propagate_nan=tl.PropagateNan.ALL))
        ranks = scores + tl.load(bias + expert, exists, 0.0)
    ranks = tl.where(exists, tl.where(ranks == ranks, ranks, _INVALID), float("-inf"))

    if ACTIVE_GROUPS < GROUPS:  # a group's score is that of its best two experts
        group = expert // (COUNT // GROUPS)
        group_scores = tl.full([ROWS, BLOCK], _BARRED, tl.float32)
        for number in range(GROUPS):
            own = tl.where(group == number, ranks, _BARRED)
            best, leader = _first_best(own, expert)
            both = best + tl.max(tl.where(expert == leader, _INVALID, own), 1)[:, None]
            group_scores = tl.where(group == number, both, group_scores)
        admitted = tl.where(exists, _BARRED, ranks)
        for _ in range(ACTIVE_GROUPS):
            is_winner = group == _first_best(group_scores, group)[1]
            admitted = tl.where(is_winner, ranks, admitted)
            group_scores = tl.where(is_winner, _BARRED, group_scores)
        ranks = admitted

    rank = tl.full([ROWS, BLOCK], -1, tl.int32)
    for number in range(ACTIVE):
        is_next = expert == _first_best(ranks, expert)[1]
        rank, ranks = tl.where(is_next, number, rank), tl.where(is_next, float("-inf"), ranks)
    if NORMALIZED:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0), 1)[:, None] + 1e-20
    if gains is not None:
        scores *= tl.load(gains + expert, exists, 0.0)
    scores *= scale
    is_chosen, pair = (rank >= 0) & (row < rows), row * ACTIVE + rank
    tl.store(weights + pair, scores, is_chosen)
    place = tl.atomic_add(counts + expert + 0 * row, 1, is_chosen, sem="relaxed")
    tl.store(lists + expert * rows + place, pair, is_chosen)


@triton.jit(do_not_specialize=["rows", "pairs_in_a_row", "gate_kind"])
def _grouped_matmul(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, y: tl.tensor,
    lists: tl.tensor, counts: tl.tensor, rows: tl.tensor, pairs_in_a_row: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor, half: tl.tensor, gate_kind: tl.tensor,
    FORMAT: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    tile, expert, height = tl.program_id(0), tl.program_id(1), tl.num_programs(1) * outputs
    n, n_live = tile_outputs(tile, half, outputs, BN)
    n, count = n + expert * outputs, tl.load(counts + expert)
    for first in range(0, count, BM):
        live = first + tl.arange(0, BM) < count
        pair = tl.load(lists + expert * rows + first + tl.arange(0, BM), live, 0)
        m = pair // pairs_in_a_row
        sums = accumulate(
            x, m, live, codes, scales, n, n_live, height, inputs, 0, inputs, FORMAT, BN, BM, BK
        )
        result = scaled(sums, x_scales, m, live, scales, n, n_live, FORMAT)
        write(result, y, pair, live, tile, half, outputs, gate_kind, False, BN, BM)


@triton.jit(do_not_specialize=["rows"])
def _add_weighted(
    outputs: tl.tensor, weights: tl.tensor, residual: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ACTIVE: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * 8 + tl.arange(0, 8)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * 128 + tl.arange(0, 128))[None, :]
    inside, sums = (row < rows) & (channel < WIDTH), tl.zeros([8, 128], tl.float32)
    for rank in tl.static_range(ACTIVE):
        output = tl.load(outputs + (row * ACTIVE + rank) * WIDTH + channel, inside, 0.0)
        sums += output.to(tl.float32) * tl.load(weights + row * ACTIVE + rank, row < rows, 0.0)
    at = residual + row * WIDTH + channel
    sums += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, sums.to(residual.dtype.element_ty), inside)


def experts(
    x: Tensor, routing: Routing, gate_up: Packed, down: Packed, residual: Tensor, routed: Tensor
) -> Tensor:
    (rows, width), (shape, router, bias, gains, gelu) = x.shape, routing
    count, active = shape.count, shape.active
    logits, weights = router.new_empty(rows, count), router.new_empty(rows, active)
    counts, lists = (x.new_empty(count * size, dtype=torch.int32) for size in (1, rows))
    grid = triton.cdiv(rows, 32), triton.cdiv(count, 16)
    _router_logits[grid](routed, router, logits, counts, rows, width, count)
    block = triton.next_power_of_2(count)
    each = max(1, 512 // block)
    _route[triton.cdiv(rows, each),](
        logits, bias, gains, weights, lists, counts, rows, shape.scale, count, active, shape.groups,
        shape.active_groups, shape.normalized, block, each,
    )  # fmt: skip

    def matmul(x: Tensor, weight: Packed, gate_kind: int) -> Tensor:
        outputs, tile = weight.outputs // count, STEP_TILES[weight.format]
        half = triton.cdiv(outputs, 2)
        y = x.new_empty(rows * active, half if gate_kind else outputs)
        x, x_scales = round_rows(x) if weight.format == "int8" else (x, None)
        _grouped_matmul[triton.cdiv(half, tile.outputs // 2), count](
            x, x_scales, weight.codes, weight.scales, y, lists, counts, rows,
            active if gate_kind else 1, weight.inputs, outputs, half, gate_kind, weight.format,
            *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return y

    outputs = matmul(matmul(x, gate_up, GELU if gelu else SILU), down, UNGATED)
    grid = triton.cdiv(rows, 8), triton.cdiv(width, 128)
    _add_weighted[grid](outputs, weights, residual, rows, width, active)
    return residual
