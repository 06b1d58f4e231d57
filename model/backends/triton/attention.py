"""Paged flash attention for any mix of spans in one launch. It reads the KV cache in place.

Query heads that share K/V are folded into the rows, so each key is read once for all of them. The
programs work out their assignments on the device from the batch's extents, so one CUDA graph serves
any spans. If there are too few query tiles to fill the GPU, the keys are split too (split-KV).
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.activations import allocate_rounded, store_groups
from model.backends.triton.card import Card, arrives_last, offsets_of, tuned_rows, wait_for_inputs
from model.backends.triton.tiles import AttentionTile, attention_tiles
from model.batch import MAX_GRAPH_SPANS, Batch, Extent

_MIN_KEYS = tl.constexpr(128)  # per program, when the keys are split
_MAX_SPLITS = tl.constexpr(16)
_SPANS = tl.constexpr(MAX_GRAPH_SPANS)  # the maximum per launch
_FIELDS = tl.constexpr(len(Extent._fields))
_NO_SCORE = tl.constexpr(-1e30)  # stands in for -inf, so that arithmetic stays finite
_EXTENT = offsets_of(Extent._fields)


@triton.jit
def _queries_of(
    extent: tl.tensor, exists: tl.tensor, only_wanted: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and end of the range of a span's queries that must be computed."""
    first = tl.load(extent + _EXTENT.first_wanted, exists, 0) * only_wanted
    last_field = tl.where(only_wanted != 0, _EXTENT.end_wanted, _EXTENT.rows)
    end = tl.load(extent + last_field, exists, 0)
    return first.to(tl.int32) * GROUP, end.to(tl.int32) * GROUP


@triton.jit
def _scores(
    queries: tl.tensor, keys: tl.tensor, SIZE: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Return QKᵀ for a large head, whose queries do not fit in registers and must be reloaded."""
    scores = tl.zeros([queries.shape[0], keys.shape[0]], tl.float32)
    for first in range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        q = _load_heads(queries, channel, SIZE)
        scores = tl.dot(q, tl.trans(_load_heads(keys, channel, SIZE)), scores, "ieee")
    return scores


@triton.jit
def _load_heads(heads: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    at = heads[:, None] + channel[None, :]
    if tl.constexpr(SIZE) % channel.shape[0] == 0:
        values = tl.load(at)
    else:
        values = tl.load(at, channel[None, :] < SIZE, 0.0)
    return values


@triton.jit
def _combine(
    out: tl.tensor, rounded: tl.tuple, parts: tl.tensor, count: tl.tensor, at: tl.tensor,
    is_query: tl.tensor, width: tl.tensor, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the split-KV partial results of a tile, and store the output.

    Each partial result holds the row maxima, the softmax denominators, then the weighted values.
    """
    BM: tl.constexpr = at.shape[0]
    PART: tl.constexpr = BM * (VALUES + 2)
    AT_ONCE: tl.constexpr = min(VALUES, 128)
    lane = tl.arange(0, BM)
    number = tl.arange(0, _MAX_SPLITS)[None, :]
    tops_at = parts + number * PART + lane[:, None]
    tops = tl.load(tops_at, number < count, _NO_SCORE, cache_modifier=".cg")
    top = tl.max(tops, 1)
    totals = tl.load(tops_at + BM, number < count, 0.0, cache_modifier=".cg")
    total = tl.sum(totals * tl.exp2(tops - top[:, None]), 1)
    for first in range(0, VALUES, AT_ONCE):
        within = 2 * BM + lane[:, None] * VALUES + first + tl.arange(0, AT_ONCE)[None, :]
        sums = tl.zeros([BM, AT_ONCE], tl.float32)
        for other in tl.range(count, loop_unroll_factor=2):
            part = parts + other * PART
            share = tl.exp2(tl.load(part + lane, cache_modifier=".cg") - top)
            sums += tl.load(part + within, cache_modifier=".cg") * share[:, None]
        _store(out, rounded, sums, total, at + first, is_query, width - first)


@triton.jit(
    do_not_specialize=["span_count", "pages", "window", "only_wanted", "programs"],
    do_not_specialize_on_alignment=["block_start", "kv_end", "extents", "tables"],
)
def _attention(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, rounded: tl.tuple, block_start: tl.tensor,
    kv_end: tl.tensor, extents: tl.tensor, tables: tl.tensor, partial_sums: tl.tensor,
    arrivals: tl.tensor, span_count: tl.tensor, pages: tl.tensor, window: tl.tensor,
    only_wanted: tl.tensor, programs: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    CHANNELS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """One unit of work is a tile of queries, for one K/V head and VALUES output channels."""
    wait_for_inputs()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ROW: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    PIECES: tl.constexpr = (SIZE + VALUES - 1) // VALUES
    spans = tl.arange(0, _SPANS)
    firsts, ends = _queries_of(extents + spans * _FIELDS, spans < span_count, only_wanted, GROUP)
    tile_counts = tl.cdiv(ends - firsts, BM)
    tile_ends = tl.cumsum(tile_counts)
    tiles = tl.sum(tile_counts)
    units = tiles * (KV_HEADS * PIECES)
    splits = tl.minimum(tl.maximum(programs // tl.maximum(units, 1), 1), _MAX_SPLITS)

    # LICM is off, since addresses hoisted out of this loop would take the inner loop's registers.
    for item in tl.range(tl.program_id(0), units * splits, tl.num_programs(0), disable_licm=True):
        unit = item % units
        split = item // units
        tile = unit % tiles
        kv_head = unit // tiles // PIECES
        first_value = unit // tiles % PIECES * VALUES
        # One reduction counts both the earlier spans (`% _SPANS`) and their tiles (`// _SPANS`).
        before = tl.sum(tl.where(tile_ends <= tile, tile_counts * _SPANS + 1, 0))
        extent = extents + before % _SPANS * _FIELDS
        first, end = _queries_of(extent, item >= 0, only_wanted, GROUP)
        first += (tile - before // _SPANS) * BM
        first_row = tl.load(extent + _EXTENT.row).to(tl.int32)
        start = tl.load(extent + _EXTENT.start).to(tl.int32)
        stop = tl.load(extent + _EXTENT.stop).to(tl.int32)
        table = tables + tl.load(extent + _EXTENT.table)

        query = tl.minimum(first + tl.arange(0, BM), end - 1)  # padding repeats the last query
        row = first_row + query // GROUP
        # A query sees the keys in [lowest, limit). Neither bound decreases from row to row.
        lowest = _lowest(block_start + row, window)
        limit = tl.load(kv_end + row).to(tl.int32)
        low = _lowest(block_start + first_row + first // GROUP, window)
        high = tl.load(kv_end + first_row + (tl.minimum(first + BM, end) - 1) // GROUP).to(tl.int32)
        each = tl.maximum(tl.cdiv(high - low, splits * BN) * BN, _MIN_KEYS)
        used = tl.cdiv(high - low, each)
        if split < used:
            queries = qkv + row.to(tl.int64) * ROW + (kv_head * GROUP + query % GROUP) * SIZE
            if CHANNELS >= SIZE:
                q = _load_heads(queries, tl.arange(0, CHANNELS), SIZE)
            # The span's own keys are read from `qkv`, by position. All others come from the cache.
            fresh = qkv + (first_row - start).to(tl.int64) * ROW + (HEADS + kv_head) * SIZE
            cached = cache + kv_head * pages.to(tl.int64) * SIZE
            to_values = KV_HEADS * pages.to(tl.int64) * SIZE
            top = tl.full([BM], _NO_SCORE, tl.float32)
            total = tl.zeros([BM], tl.float32)
            sums = tl.zeros([BM, VALUES], tl.float32)
            for block in range(low + split * each, tl.minimum(low + (split + 1) * each, high), BN):
                key = block + tl.arange(0, BN)
                read = tl.minimum(key, high - 1)
                is_own = (read >= start) & (read < stop)
                own = fresh + read.to(tl.int64) * ROW
                paged = cached + tl.load(table + read) * SIZE
                keys = tl.where(is_own, own, paged)
                values = tl.where(is_own, own + KV_HEADS * SIZE, paged + to_values)
                if SIZE % 8 == 0:  # the compiler loses the alignment in `where`
                    keys = tl.multiple_of(keys, 16)
                    values = tl.multiple_of(values, 16)
                if CHANNELS >= SIZE:
                    k = _load_heads(keys, tl.arange(0, CHANNELS), SIZE)
                    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                else:
                    scores = _scores(queries, keys, SIZE, CHANNELS)
                v = _load_heads(values, first_value + tl.arange(0, VALUES), SIZE)
                visible = (key[None, :] >= lowest[:, None]) & (key[None, :] < limit[:, None])
                scores = tl.where(visible, scores * scale, float("-inf"))
                best = tl.maximum(top, tl.max(scores, 1))
                weights = tl.exp2(scores - best[:, None])
                fade = tl.exp2(top - best)
                sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], "ieee")
                total = total * fade + tl.sum(weights, 1)
                top = best

            at = (row.to(tl.int64) * HEADS + kv_head * GROUP + query % GROUP) * SIZE + first_value
            is_query = first + tl.arange(0, BM) < end
            if used == 1:
                _store(out, rounded, sums, total, at, is_query, SIZE - first_value)
            else:
                PART: tl.constexpr = BM * (VALUES + 2)
                parts = partial_sums.to(tl.pointer_type(tl.float32)) + unit * splits * PART
                lane = tl.arange(0, BM)
                part = parts + split * PART
                tl.store(part + lane, top)
                tl.store(part + BM + lane, total)
                tl.store(part + 2 * BM + lane[:, None] * VALUES + tl.arange(0, VALUES), sums)
                if arrives_last(arrivals + unit, used):
                    _combine(out, rounded, parts, used, at, is_query, SIZE - first_value, VALUES)


@triton.jit
def _lowest(block_start: tl.tensor, window: tl.tensor) -> tl.tensor:
    return tl.where(window > 0, tl.maximum(tl.load(block_start).to(tl.int32) - window + 1, 0), 0)


@triton.jit
def _store(
    out: tl.tensor, rounded: tl.tuple, sums: tl.tensor, total: tl.tensor, at: tl.tensor,
    is_query: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    channel = tl.arange(0, sums.shape[1])[None, :]
    values = sums * (1 / total)[:, None]
    inside = is_query[:, None] & (channel < width)
    tl.store(out + at[:, None] + channel, values.to(out.dtype.element_ty), inside)
    if rounded is not None:
        store_groups(rounded, values, at, is_query, width)


def attention_choice(qkv: Tensor, cache: Tensor, card: Card) -> tuple[str, list[AttentionTile]]:
    """Return the tuning key for these shapes, and the candidate tiles."""
    rows, all_heads, size = qkv.shape
    heads = all_heads - len(cache)
    kv_heads = len(cache) // 2
    rows = tuned_rows(rows)
    key = f"attention, {heads}/{kv_heads} heads of {size}, {rows} rows"
    return key, attention_tiles(size, rows * heads // kv_heads, card)


def attention(
    qkv: Tensor,
    batch: Batch,
    cache: Tensor,
    window: int,
    only_wanted: bool,
    scale: float | None,
    card: Card,
) -> Tensor:
    rows, all_heads, size = qkv.shape
    cache_heads, pages, _ = cache.shape
    heads = all_heads - cache_heads
    kv_heads = cache_heads // 2
    tile = card.tile(*attention_choice(qkv, cache, card))
    programs = tile.programs * card.processors
    units = triton.cdiv(rows * heads, tile.queries) * triton.cdiv(size, tile.values)
    partial_sums = card.partial_sums(programs * tile.queries * (tile.values + 2))
    out = qkv.new_empty(rows, heads * size)
    rounded = allocate_rounded(out, card, rows) if size % 32 == 0 else None
    log2_scale = math.log2(math.e) * (scale or size**-0.5)  # the kernel uses exp2
    for extents in batch.extent_table.split(_SPANS.value * _FIELDS.value):
        span_count = len(extents) // _FIELDS.value
        card.launch(
            _attention, [max(programs, units)], qkv, cache, out, rounded, batch.block_start,
            batch.kv_end, extents, batch.tables, partial_sums, card.arrivals, span_count, pages,
            window, int(only_wanted), programs, log2_scale, heads, kv_heads, size, tile.queries,
            tile.keys, tile.channels, tile.values,
            **card.options(tile.warps, tile.stages),
        )  # fmt: skip
    return out
