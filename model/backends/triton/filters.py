"""Find the smallest logit that passes `top_k`, `top_p` and `min_p`, without sorting.

That threshold is called the floor, and is found by search. Each round sums the probability mass
above several candidate thresholds (marks). It reads only the blocks whose largest logit reaches the
lowest mark. With a real model, few blocks do.
"""

import triton
import triton.language as tl

from model.backends.triton.logits import (
    NOTHING,
    SETTING,
    draw_sharpness,
    is_adjusted,
    read_block,
    setting,
    weights_of,
)

_MARKS = tl.constexpr(16)


@triton.jit
def _order(logits: tl.tensor) -> tl.tensor:
    """Map floats to integers in the same order. Adjacent floats get consecutive integers."""
    bits = logits.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _logit(order: tl.tensor) -> tl.tensor:
    return _order(order.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def next_block(tops: tl.tensor, floor: tl.tensor, after: tl.tensor) -> tl.tensor:
    """Return the next block whose maximum is at least `floor`, or `len(tops)` if none is."""
    block = tl.arange(0, tops.shape[0])
    is_next = (tops >= floor) & (tops > NOTHING) & (block > after)
    return tl.min(tl.where(is_next, block, tops.shape[0]))


@triton.jit
def _search(
    row: tl.tuple, bests: tl.tensor, floor: tl.tensor, sharpness: tl.tensor, goal: tl.tensor,
    unused_bits: tl.tensor, SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the highest floor at which the remaining tokens' weights sum to at least `goal`."""
    peak = tl.max(bests)
    low = (_order(floor) >> unused_bits).to(tl.int64)
    high = (_order(peak) >> unused_bits).to(tl.int64)
    while low < high:
        marks = tl.minimum(low + tl.cdiv(high - low, _MARKS) * (tl.arange(0, _MARKS) + 1), high)
        floors = _logit(marks << unused_bits)
        lowest = tl.min(floors)
        sums = tl.zeros([_MARKS, BLOCK // 8], tl.float32)
        block = next_block(bests, lowest, -1)
        while block < bests.shape[0]:
            _, candidates = read_block(row, block, SIZE, CAP, BLOCK)
            weights = weights_of(candidates, peak, sharpness, lowest)
            above = tl.where(candidates[None, :] >= floors[:, None], weights[None, :], 0.0)
            sums += tl.sum(tl.reshape(above, _MARKS, BLOCK // 8, 8), 2)
            block = next_block(bests, lowest, block)
        is_enough = tl.sum(sums, 1) >= goal
        low = tl.max(tl.where(is_enough, marks, low))
        high = tl.min(tl.where(is_enough, high, marks - 1))
    return tl.maximum(floor, _logit(low << unused_bits))


@triton.jit
def _mass_of_top_k(
    row: tl.tuple, bests: tl.tensor, floor: tl.tensor, sharpness: tl.tensor, top_k: tl.tensor,
    SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the total weight of the `top_k` best tokens. Ties do not count beyond `top_k`."""
    peak = tl.max(bests)
    mass = tl.zeros([BLOCK], tl.float32)
    count = tl.zeros([BLOCK], tl.float32)
    lightest = tl.full([BLOCK], 1.0, tl.float32)
    block = next_block(bests, floor, -1)
    while block < bests.shape[0]:
        _, candidates = read_block(row, block, SIZE, CAP, BLOCK)
        weights = weights_of(candidates, peak, sharpness, floor)
        passes = (candidates >= floor) & (candidates > NOTHING)
        mass += weights
        count += tl.where(passes, 1.0, 0.0)
        lightest = tl.where(passes, tl.minimum(lightest, weights), lightest)
        block = next_block(bests, floor, block)
    return tl.sum(mass) - tl.maximum(tl.sum(count) - top_k, 0.0) * tl.min(lightest)


@triton.jit
def filter_floor(
    row: tl.tuple, bests: tl.tensor, draw_masses: tl.tensor, SIZE: tl.constexpr, CAP: tl.constexpr,
    BLOCK: tl.constexpr, UNUSED_BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the smallest logit that passes the row's filters.

    As float32, raw logits have UNUSED_BITS low bits of zero, which shortens the search.
    """
    own = row[0]
    is_changed = is_adjusted(own) | (setting(own, SETTING.cfg_scale) != 0)
    is_changed |= setting(own, SETTING.schedule_temperature) != 1
    unused_bits = tl.where(is_changed | (CAP > 0), 0, UNUSED_BITS)
    top_k = setting(own, SETTING.top_k).to(tl.float32)
    top_p = setting(own, SETTING.top_p)
    min_p = setting(own, SETTING.min_p)
    sharpness = draw_sharpness(own)
    peak = tl.max(bests)
    floor = tl.full([], NOTHING, tl.float32)
    total = tl.sum(draw_masses * weights_of(bests, peak, sharpness, floor))
    if top_k > 0:
        # A lower bound: if `top_k` blocks reach a logit, then at least `top_k` tokens do.
        reaching = tl.sum(tl.where(bests[None, :] >= bests[:, None], 1.0, 0.0), 1)
        floor = tl.max(tl.where(reaching >= top_k, bests, NOTHING))
        # With a sharpness of 0, every weight is 1, so the search counts tokens.
        floor = _search(row, bests, floor, 0.0, top_k, unused_bits, SIZE, CAP, BLOCK)
        if top_p < 1:
            total = _mass_of_top_k(row, bests, floor, sharpness, top_k, SIZE, CAP, BLOCK)
    if top_p < 1:
        # A lower bound: the tokens below this have a total probability under 1 - top_p.
        floor = tl.maximum(floor, peak + tl.log((1 - top_p) / SIZE) / sharpness)
        goal = tl.maximum(top_p * total, 0.5)  # the best token has weight 1, so it always stays
        floor = _search(row, bests, floor, sharpness, goal, unused_bits, SIZE, CAP, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, peak + tl.log(min_p) / sharpness)
    return floor
