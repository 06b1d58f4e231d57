"""Route rows to experts on the device, in one launch, so that a graph can hold it.

A pair is one row's choice of one expert, numbered row * active + rank. Routing appends each pair
to its expert's list in any order, which changes no result, since a matmul treats rows apart.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import Routing
from model.backends.triton.card import Card, arrives_last, wait_for_inputs

# Scores are kept finite, so that even a row of NaN chooses experts that exist, and none twice.
_INVALID = tl.constexpr(-1e30)
_BARRED = tl.constexpr(-1e35)
_ROWS = tl.constexpr(16)  # for one program
_INPUTS = tl.constexpr(256)  # of the router, for one program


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
    """Bar the experts outside the best groups. A group's score is that of its best two experts."""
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
def _choose(
    logits: tl.tensor, expert: tl.tensor, bias: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each expert's weight, and its rank among the chosen or else -1."""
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


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["live"])
def _route(
    x: tl.tensor, router: tl.tensor, bias: tl.tensor, gains: tl.tensor, live: tl.tensor,
    routes: tl.tuple, partial_sums: tl.tensor, arrivals: tl.tensor, tallies: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [tiles of rows, splits of the inputs]. A tile's last program chooses for it."""
    wait_for_inputs()
    SPLITS: tl.constexpr = (WIDTH + _INPUTS - 1) // _INPUTS
    BK: tl.constexpr = min(64, max(16, 4096 // BLOCK))
    tile = tl.program_id(0)
    row = (tile * _ROWS + tl.arange(0, _ROWS))[:, None]
    experts = tl.arange(0, BLOCK)
    expert = experts[None, :]
    logits = tl.zeros([_ROWS, BLOCK], tl.float32)
    for step in range(_INPUTS // BK):
        k = tl.program_id(1) * _INPUTS + step * BK + tl.arange(0, BK)
        xs = tl.load(x + row * WIDTH + k[None, :], (row < rows) & (k < WIDTH)[None, :], 0.0)
        inside = (expert < SHAPE.count) & (k < WIDTH)[:, None]
        weights = tl.load(router + expert * WIDTH + k[:, None], inside, 0.0)
        logits = tl.dot(xs.to(tl.float32), weights, logits, input_precision="tf32x3")
    parts = partial_sums.to(tl.pointer_type(tl.float32)) + row * SPLITS * BLOCK + expert
    tl.store(parts + tl.program_id(1) * BLOCK, logits)
    if not arrives_last(arrivals + 1 + tile, SPLITS):
        return

    logits = tl.zeros([_ROWS, BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(parts + split * BLOCK, cache_modifier=".cg")
    scores, rank = _choose(logits, expert, bias, SHAPE)
    if gains is not None:
        scores *= tl.load(gains + expert, expert < SHAPE.count, 0.0)
    is_chosen = (rank >= 0) & (row < (rows if live is None else tl.load(live)))
    pair = row * SHAPE.active + rank
    tl.store(routes.weights + pair, scores, is_chosen)
    place = tl.atomic_add(tallies + expert + 0 * row, 1, is_chosen, sem="relaxed")
    tl.store(routes.lists + expert * rows + place, pair, is_chosen)
    if arrives_last(arrivals, tl.num_programs(0)):  # which leaves the tallies at zero again
        exists = experts < SHAPE.count
        tl.store(routes.counts + experts, tl.atomic_xchg(tallies + experts, 0, exists), exists)


def route(x: Tensor, routing: Routing, live: Tensor | None, card: Card) -> Routes:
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
    card.launch(
        _route, [tiles, splits], x, routing.router, routing.bias, routing.gains, live, routes,
        card.partial_sums(tiles * _ROWS.value * splits * block), card.arrivals, card.tallies, rows,
        width, shape, block, num_warps=8,
    )  # fmt: skip
    return routes
