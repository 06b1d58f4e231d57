"""MoE routing on the device, so that it can be captured in a CUDA graph.

A pair is one row's choice of one expert, numbered row * active + rank. Routing appends each pair to
its expert's list in arbitrary order. That changes no result, since the rows of a matmul are
independent. Routing takes one launch, or two for a router that selects experts per block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import Routing
from model.backends.triton.card import Card, arrives_last, wait_for_inputs

# Scores are kept finite, so that even a row of NaN selects valid and distinct experts.
_INVALID = tl.constexpr(-1e30)
_BARRED = tl.constexpr(-1e35)
_ROWS = tl.constexpr(16)  # per program
_INPUTS = tl.constexpr(256)  # router input channels per program


class Routes(NamedTuple):
    weights: Tensor  # float32 [rows, active]
    lists: Tensor  # int32 [experts, rows]: each expert's pairs
    counts: Tensor  # int32 [experts]: the lengths of those lists


@triton.jit
def _first_best(scores: tl.tensor, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores, 1)[:, None]
    return best, tl.min(tl.where(scores == best, lane, 2**30), 1)[:, None]


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, expert: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Mask the experts outside the best groups. A group's score is the sum of its top two."""
    group = expert // (COUNT // GROUPS)
    group_scores = tl.full(ranks.shape, _BARRED, tl.float32)
    for number in tl.static_range(GROUPS):
        own = tl.where(group == number, ranks, _BARRED)
        best, leader = _first_best(own, expert)
        both = best + tl.max(tl.where(expert == leader, _INVALID, own), 1)[:, None]
        group_scores = tl.where(group == number, both, group_scores)
    admitted = tl.where(expert < COUNT, _BARRED, ranks)
    for _ in range(ACTIVE_GROUPS):
        is_winner = group == _first_best(group_scores, group)[1]
        admitted = tl.where(is_winner, ranks, admitted)
        group_scores = tl.where(is_winner, _BARRED, group_scores)
    return admitted


@triton.jit
def _within_capacity(
    ranks: tl.tensor, expert: tl.tensor, is_live: tl.tensor, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Mask all but the top CAPACITY experts, ranked by their best score in this block of rows."""
    best = tl.max(tl.where(is_live, ranks, float("-inf")), 0)[None, :]
    is_admitted = expert < 0
    for _ in range(CAPACITY):
        is_next = expert == _first_best(best, expert)[1]
        is_admitted |= is_next
        best = tl.where(is_next, float("-inf"), best)
    return tl.where(is_admitted, ranks, float("-inf"))


@triton.jit
def _choose(
    logits: tl.tensor, expert: tl.tensor, is_live: tl.tensor, bias: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each expert's routing weight, and its rank among the chosen (-1 if not chosen)."""
    exists = expert < SHAPE.count
    if bias is None:
        peak = tl.max(tl.where(exists, logits, _INVALID), 1)[:, None]
        scores = tl.where(exists, tl.exp(logits - peak), 0.0)
        scores /= tl.sum(scores, 1)[:, None]
        ranks = scores
    else:
        scores = tl.sigmoid(tl.maximum(logits, -80.0, propagate_nan=tl.PropagateNan.ALL))
        ranks = scores + tl.load(bias + expert, exists, 0.0)
    ranks = tl.where(exists, tl.where(ranks == ranks, ranks, _INVALID), float("-inf"))
    if SHAPE.capacity > 0:
        ranks = _within_capacity(ranks, expert, is_live, SHAPE.capacity)
    if SHAPE.active_groups < SHAPE.groups:
        ranks = _in_best_groups(ranks, expert, SHAPE.count, SHAPE.groups, SHAPE.active_groups)
    rank = tl.full(ranks.shape, -1, tl.int32)
    for number in range(SHAPE.active):
        is_next = expert == _first_best(ranks, expert)[1]
        rank = tl.where(is_next, number, rank)
        ranks = tl.where(is_next, float("-inf"), ranks)
    if SHAPE.normalized:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0), 1)[:, None] + 1e-20
    return scores * SHAPE.scale, rank


@triton.jit
def _assign(
    parts: tl.tensor, row: tl.tensor, is_live: tl.tensor, bias: tl.tensor, gains: tl.tensor,
    routes: tl.tuple, tallies: tl.tensor, rows: tl.tensor, SPLITS: tl.constexpr,
    SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the rows' partial router logits, choose experts, and append to the experts' lists."""
    expert = tl.arange(0, BLOCK)[None, :]
    logits = tl.zeros([row.shape[0], BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        own = parts + (row * SPLITS + split) * BLOCK + expert
        logits += tl.load(own, is_live, 0.0, cache_modifier=".cg")
    scores, rank = _choose(logits, expert, is_live, bias, SHAPE)
    if gains is not None:
        scores *= tl.load(gains + expert, expert < SHAPE.count, 0.0)
    is_chosen = (rank >= 0) & is_live
    pair = row * SHAPE.active + rank
    tl.store(routes.weights + pair, scores, is_chosen)
    place = tl.atomic_add(tallies + expert + 0 * row, 1, is_chosen, sem="relaxed")
    tl.store(routes.lists + expert * rows + place, pair, is_chosen)


@triton.jit
def _publish_counts(
    routes: tl.tuple, arrivals: tl.tensor, tallies: tl.tensor, COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Have the last program to finish copy `tallies` to `routes.counts` and reset them."""
    if arrives_last(arrivals, tl.num_programs(0)):
        experts = tl.arange(0, BLOCK)
        exists = experts < COUNT
        tl.store(routes.counts + experts, tl.atomic_xchg(tallies + experts, 0, exists), exists)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["live"])
def _route(
    x: tl.tensor, router: tl.tensor, bias: tl.tensor, gains: tl.tensor, live: tl.tensor,
    routes: tl.tuple, partial_sums: tl.tensor, arrivals: tl.tensor, tallies: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [row tiles, split-K slices]. A tile's last program chooses its experts."""
    wait_for_inputs()
    SPLITS: tl.constexpr = (WIDTH + _INPUTS - 1) // _INPUTS
    BK: tl.constexpr = min(64, max(16, 4096 // BLOCK))
    tile = tl.program_id(0)
    row = (tile * _ROWS + tl.arange(0, _ROWS))[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    logits = tl.zeros([_ROWS, BLOCK], tl.float32)
    for step in range(_INPUTS // BK):
        k = tl.program_id(1) * _INPUTS + step * BK + tl.arange(0, BK)
        xs = tl.load(x + row * WIDTH + k[None, :], (row < rows) & (k < WIDTH)[None, :], 0.0)
        inside = (expert < SHAPE.count) & (k < WIDTH)[:, None]
        weights = tl.load(router + expert * WIDTH + k[:, None], inside, 0.0)
        logits = tl.dot(xs.to(tl.float32), weights, logits, input_precision="tf32x3")
    parts = partial_sums.to(tl.pointer_type(tl.float32))
    tl.store(parts + (row * SPLITS + tl.program_id(1)) * BLOCK + expert, logits)
    if SHAPE.capacity == 0:
        if arrives_last(arrivals + 1 + tile, SPLITS):
            is_live = row < (rows if live is None else tl.load(live))
            _assign(parts, row, is_live, bias, gains, routes, tallies, rows, SPLITS, SHAPE, BLOCK)
            _publish_counts(routes, arrivals, tallies, SHAPE.count, BLOCK)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["live", "positions"])
def _route_blocks(
    positions: tl.tensor, bias: tl.tensor, gains: tl.tensor, live: tl.tensor, routes: tl.tuple,
    partial_sums: tl.tensor, arrivals: tl.tensor, tallies: tl.tensor, rows: tl.tensor,
    SPLITS: tl.constexpr, SHAPE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [rows]. The program of a block's first row routes the whole block."""
    wait_for_inputs()
    first = tl.program_id(0)
    live_rows = rows if live is None else tl.load(live)
    if (first < live_rows) & (tl.load(positions + first) % SHAPE.block_size == 0):
        offset = tl.arange(0, BLOCK_ROWS)[:, None]
        row = first + offset
        # A short block is followed by the start of another, whose rows fail this offset check.
        position = tl.load(positions + row, row < live_rows, 0)
        is_live = (row < live_rows) & (position % SHAPE.block_size == offset)
        parts = partial_sums.to(tl.pointer_type(tl.float32))
        _assign(parts, row, is_live, bias, gains, routes, tallies, rows, SPLITS, SHAPE, BLOCK)
    _publish_counts(routes, arrivals, tallies, SHAPE.count, BLOCK)


def route(
    x: Tensor, routing: Routing, live: Tensor | None, positions: Tensor | None, card: Card
) -> Routes:
    rows, width = x.shape
    shape = routing.shape
    routes = Routes(
        weights=routing.router.new_empty(rows, shape.active),
        lists=x.new_empty(shape.count, rows, dtype=torch.int32),
        counts=x.new_empty(shape.count, dtype=torch.int32),
    )
    block = max(16, triton.next_power_of_2(shape.count))
    tiles = triton.cdiv(rows, _ROWS.value)
    splits = triton.cdiv(width, _INPUTS.value)
    partial_sums = card.partial_sums(tiles * _ROWS.value * splits * block)
    card.launch(
        _route, [tiles, splits], x, routing.router, routing.bias, routing.gains, live, routes,
        partial_sums, card.arrivals, card.tallies, rows, width, shape, block, num_warps=8,
    )  # fmt: skip
    if shape.capacity:
        card.launch(
            _route_blocks, [rows], positions, routing.bias, routing.gains, live, routes,
            partial_sums, card.arrivals, card.tallies, rows, splits, shape,
            triton.next_power_of_2(shape.block_size), block, num_warps=8,
        )  # fmt: skip
    return routes
