"""This is flash attention over the page table, read in place, for one row or for thousands.

The heads that share K/V are folded into the rows, so each key is read once for all of them.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.card import Card, arrives_last
from model.batch import STEP_ROWS, Batch, Extent

_LEAST_SPLIT = tl.constexpr(256)  # keys
_FIELDS = tl.constexpr(len(Extent._fields))


@triton.jit(
    do_not_specialize=["pages", "window", "only_wanted", "splits"],
    do_not_specialize_on_alignment=["block_start", "kv_end", "spans", "tables"],
)
def _attention(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, block_start: tl.tensor, kv_end: tl.tensor,
    spans: tl.tensor, tables: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, pages: tl.tensor,
    window: tl.tensor, only_wanted: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MAY_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ROW: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    kv_head, split = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    extent = spans + tl.program_id(2) * _FIELDS  # its fields are those of `Extent`, in order
    first_row, start, stop = tl.load(extent), tl.load(extent + 2), tl.load(extent + 3)
    table = tables + tl.load(extent + 4)
    first = (tl.load(extent + 7) * only_wanted * GROUP).to(tl.int32) + tl.program_id(0) * BM
    end = (tl.load(extent + tl.where(only_wanted != 0, 8, 1)) * GROUP).to(tl.int32)
    if first >= end:
        return

    query = tl.minimum(first + tl.arange(0, BM), end - 1)  # spare lanes repeat the last query
    row, head = first_row + query // GROUP, kv_head * GROUP + query % GROUP
    # A query sees the keys from `lowest` to below `limit`.
    limit = tl.load(kv_end + row).to(tl.int32)
    lowest = tl.where(window > 0, tl.maximum(tl.load(block_start + row) - window + 1, 0), 0).to(
        tl.int32
    )
    low, high = tl.min(lowest), tl.max(limit)
    each = tl.maximum(tl.cdiv(high, splits * BN) * BN, _LEAST_SPLIT)
    used = tl.cdiv(high, each)
    if split >= used:
        return

    channel = tl.arange(0, BD)[None, :]
    q = tl.load(qkv + (row * ROW + head * SIZE)[:, None] + channel, channel < SIZE, 0.0)
    fresh = qkv + (first_row - start) * ROW + (HEADS + kv_head) * SIZE  # by position
    cached, to_values = cache + kv_head * pages.to(tl.int64) * SIZE, KV_HEADS * pages.to(tl.int64)
    top, total = tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)
    sums = tl.zeros([BM, BD], tl.float32)
    for block in range(
        tl.maximum(split * each, low // BN * BN), tl.minimum((split + 1) * each, high), BN
    ):
        key = block + tl.arange(0, BN)
        live, is_own = (key >= low) & (key < high), (key >= start) & (key < stop)
        page, own = tl.load(table + key, live, 0), fresh + key.to(tl.int64) * ROW
        keys_at = tl.where(is_own, own, cached + page * SIZE)
        values_at = tl.where(is_own, own + KV_HEADS * SIZE, cached + (page + to_values) * SIZE)
        inside = live[:, None] & (channel < SIZE)
        if SIZE % 8 == 0:  # the compiler cannot see this through `where`, and would load singly
            keys_at, values_at = tl.multiple_of(keys_at, 16), tl.multiple_of(values_at, 16)
        k = tl.load(keys_at[:, None] + channel, inside, 0.0)
        v = tl.load(values_at[:, None] + channel, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        visible = (key[None, :] >= lowest[:, None]) & (key[None, :] < limit[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        best = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - best[:, None]), tl.exp2(top - best)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        top, total = best, total * fade + tl.sum(weights, 1)

    is_whole = used == 1
    if MAY_SPLIT:
        if used > 1:
            slot = (tl.program_id(2) * KV_HEADS + kv_head) * tl.num_programs(0) + tl.program_id(0)
            PART: tl.constexpr = BM * (BD + 2)  # the tops, the totals, and then the sums
            part = parts.to(tl.pointer_type(tl.float32)) + slot * splits * PART
            lane = tl.arange(0, BM)
            within = 2 * BM + lane[:, None] * BD + channel
            tl.store(part + split * PART + lane, top)
            tl.store(part + split * PART + BM + lane, total)
            tl.store(part + split * PART + within, sums)
            is_whole = arrives_last(arrivals + slot, used)
            if is_whole:
                top, total = tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32)
                sums = tl.zeros([BM, BD], tl.float32)
                for other in range(used):
                    its = part + other * PART
                    its_top = tl.load(its + lane, cache_modifier=".cg")
                    joint = tl.maximum(top, its_top)
                    ours, theirs = tl.exp2(top - joint), tl.exp2(its_top - joint)
                    total = total * ours + tl.load(its + BM + lane, cache_modifier=".cg") * theirs
                    sums *= ours[:, None]
                    sums += tl.load(its + within, cache_modifier=".cg") * theirs[:, None]
                    top = joint
    if is_whole:
        at = out + ((row * HEADS + head) * SIZE)[:, None] + channel
        is_real = (first + tl.arange(0, BM) < end)[:, None] & (channel < SIZE)
        tl.store(at, (sums / total[:, None]).to(out.dtype.element_ty), is_real)


def attention(
    qkv: Tensor,
    batch: Batch,
    cache: Tensor,
    window: int,
    only_wanted: bool,
    scale: float | None,
    card: Card,
) -> Tensor:
    (rows, all_heads, size), (both_heads, pages, _) = qkv.shape, cache.shape
    heads, kv_heads, spans = all_heads - both_heads, both_heads // 2, len(batch.extents)
    longest = max(span.rows for span in batch.extents)
    channels = max(16, triton.next_power_of_2(size))
    is_step = longest <= STEP_ROWS  # which takes small tiles, and splits its keys among programs
    is_tight = channels * qkv.element_size() > 256 or not card.has_tensor_cores
    # These tiles fit every card's shared memory, and up to a head size of 128 its registers.
    queries, keys, warps = (32, 16, 8) if is_tight else (32, 64, 4) if is_step else (128, 32, 8)
    if channels > 256 and not card.has_tensor_cores:
        queries = 16
    tiles = triton.cdiv(longest * heads // kv_heads, queries)
    splits = card.splits(tiles * kv_heads * spans) if is_step else 1
    parts = card.parts(splits, tiles * kv_heads * spans * queries * (channels + 2))
    scale = math.log2(math.e) * (scale or size**-0.5)
    out = qkv.new_empty(rows, heads * size)
    _attention[tiles, splits * kv_heads, spans](
        qkv, cache, out, batch.block_start, batch.kv_end, batch.spans, batch.pages, parts,
        card.arrivals, pages, window, int(only_wanted), splits, scale,
        heads, kv_heads, size, channels, queries, keys, is_step,
        num_warps=warps, num_stages=2 if channels > 256 else 3, maxnreg=255,
    )  # fmt: skip
    return out
