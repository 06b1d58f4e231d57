"""The GPU sampler. It reads its settings from the batch, so it can be captured in a CUDA graph.

`_scan` runs across the whole GPU, and summarizes each block of each row's logits. `_choose` then
runs one program per row, which works from the summaries and rereads only the few blocks that
matter. It makes one Philox draw, keyed by the seed, the position and the step. The draw picks a
block by its probability mass, and then a token within it. For a self-conditioning model,
`_probabilities` runs last.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.activations import allocate_rounded, store_groups
from model.backends.triton.card import Card, offsets_of, wait_for_inputs
from model.backends.triton.filters import filter_floor, next_block
from model.backends.triton.logits import (
    BEST,
    DRAW_MASS,
    MASS,
    MOMENT,
    NOTHING,
    RAW_BEST,
    RAW_MASS,
    RAW_TOP,
    SETTING,
    SUMMARY_FIELDS,
    TOP,
    adjust,
    draw_sharpness,
    is_candidate,
    is_sampled,
    measure_sharpness,
    open_row,
    raw_logits,
    read_block,
    setting,
    summarize,
    weights_of,
)
from model.batch import Batch
from model.sampling import MAX_TOP_LOGPROBS, SAMPLED_FIELDS, Chunk, Head, Samples
from model.settings import UNCERTAINTIES
from model.spans import MIN_LOGPROB, Prediction

_BLOCK = 2048  # logits per block
_ENTROPY = tl.constexpr(UNCERTAINTIES.index("entropy"))
_MARGIN = tl.constexpr(UNCERTAINTIES.index("margin"))
_PREDICTION = offsets_of(Prediction._fields)
_FIELDS = tl.constexpr(SAMPLED_FIELDS)
_MIN_LOGPROB = tl.constexpr(MIN_LOGPROB)
# How many low bits are always zero once a value of each dtype is converted to float32.
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}

sampler_kernel = triton.jit(
    do_not_specialize=["first", "logit_rows"],
    do_not_specialize_on_alignment=[
        "settings", "tables", "sampled_spans", "targets", "wanted", "positions",
    ],
)  # fmt: skip


@sampler_kernel
def _scan(
    logits: tl.tensor, banned: tl.tensor, settings: tl.tensor, tables: tl.tensor,
    sampled_spans: tl.tensor, summaries: tl.tensor, first: tl.tensor, logit_rows: tl.tensor,
    SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    targets: tl.tensor,
) -> None:  # fmt: skip
    """Summarize one block of one row's logits. The grid is [rows, blocks]."""
    wait_for_inputs()
    span = tl.load(sampled_spans + first + tl.program_id(0))
    if span < 0:
        return
    row = open_row(logits, banned, settings, tables, span, first, logit_rows, SIZE)
    own = row[0]
    summary = summaries + tl.program_id(0) * SUMMARY_FIELDS * BLOCKS + tl.program_id(1)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    may_be_drawn = is_candidate(row, ids, SIZE)
    z = raw_logits(row, ids, SIZE, CAP)
    if (setting(own, SETTING.top_logprobs) >= 0) | (
        tl.load(targets + first + tl.program_id(0)) >= 0
    ):
        top = tl.max(z)
        tl.store(summary + RAW_TOP * BLOCKS, top)
        tl.store(summary + RAW_MASS * BLOCKS, tl.sum(weights_of(z, top, 1.0, NOTHING)))
        tl.store(summary + RAW_BEST * BLOCKS, tl.max(tl.where(may_be_drawn, z, NOTHING)))
    z = adjust(row, z, ids)
    summarize(summary, own, z, tl.where(may_be_drawn, z, NOTHING), NOTHING, BLOCKS)


@triton.jit
def _summaries(
    summary: tl.tensor, FIELD: tl.constexpr, OTHER: tl.constexpr, COUNT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    block = tl.arange(0, BLOCKS)
    return tl.load(summary + FIELD * BLOCKS + block, block < COUNT, OTHER, cache_modifier=".cg")


@triton.jit
def _first_largest(values: tl.tensor) -> tl.tensor:
    """Return the first argmax. The index is in range even if there are NaNs."""
    place = tl.arange(0, values.shape[0])
    return tl.min(tl.where(values == tl.max(values), place, values.shape[0])) % values.shape[0]


@triton.jit
def _pick(weights: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Sample an index in proportion to `weights`, using 32 random bits."""
    place = tl.arange(0, weights.shape[0])
    mark = (bits >> 8).to(tl.float32) / 16777216.0 * tl.sum(weights)
    is_past = (tl.cumsum(weights) > mark) & (weights > 0)
    last = tl.max(tl.where(weights > 0, place, 0))  # in case rounding leaves none past the mark
    return tl.minimum(tl.min(tl.where(is_past, place, weights.shape[0])), last)


@triton.jit
def _store_top_logprobs(
    out: tl.tensor, row: tl.tuple, bests: tl.tensor, count: tl.tensor, log_total: tl.tensor,
    SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the `count` top logprobs of the raw logits, in descending order.

    `bests` holds each block's largest logit that has not been stored yet.
    """
    rows = tl.num_programs(0)
    last_id = -1
    last_logit = float("inf")
    for rank in range(count):
        block = _first_largest(bests)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        z = raw_logits(row, ids, SIZE, CAP)
        is_left = (z < last_logit) | ((z == last_logit) & (ids > last_id))
        z = tl.where(is_left & is_candidate(row, ids, SIZE), z, NOTHING)
        last_id = block * BLOCK + _first_largest(z)
        last_logit = tl.max(z)
        following = tl.max(tl.where(ids == last_id, NOTHING, z))
        bests = tl.where(tl.arange(0, bests.shape[0]) == block, following, bests)
        at = out + (_FIELDS + 2 * rank) * rows
        tl.store(at, tl.where(last_logit > NOTHING, last_id, -1).to(tl.float32))
        tl.store(at + rows, tl.maximum(last_logit - log_total, _MIN_LOGPROB))


@sampler_kernel
def _choose(
    logits: tl.tensor, banned: tl.tensor, settings: tl.tensor, tables: tl.tensor,
    sampled_spans: tl.tensor, summaries: tl.tensor, first: tl.tensor, logit_rows: tl.tensor,
    SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    targets: tl.tensor, wanted: tl.tensor, positions: tl.tensor, table: tl.tensor,
    log_totals: tl.tensor, UNUSED_BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Sample one row and store its prediction. `log_totals` is only for self-conditioning."""
    wait_for_inputs()
    COUNT: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    number = first + tl.program_id(0)
    span = tl.load(sampled_spans + number)
    if span < 0:
        return
    row = open_row(logits, banned, settings, tables, span, first, logit_rows, SIZE)
    own = row[0]
    summary = summaries + tl.program_id(0) * SUMMARY_FIELDS * BLOCKS
    blocks = tl.arange(0, BLOCKS)
    places = tl.arange(0, BLOCK)
    tops = _summaries(summary, TOP, NOTHING, COUNT, BLOCKS)
    bests = _summaries(summary, BEST, NOTHING, COUNT, BLOCKS)
    masses = _summaries(summary, MASS, 0.0, COUNT, BLOCKS)
    is_broken = tl.sum(masses) != tl.sum(masses)  # by a logit that is NaN or infinite
    is_tempered = setting(own, SETTING.tempered) != 0

    floor = tl.full([], NOTHING, tl.float32)
    has_filter = (setting(own, SETTING.top_k) > 0) | (setting(own, SETTING.top_p) < 1)
    has_filter |= setting(own, SETTING.min_p) > 0
    if (is_sampled(own) | is_tempered) & has_filter & ~is_broken:
        draw_masses = _summaries(summary, DRAW_MASS, 0.0, COUNT, BLOCKS)
        floor = filter_floor(row, bests, draw_masses, SIZE, CAP, BLOCK, UNUSED_BITS)
        kept = next_block(tops, floor, -1)
        while kept < BLOCKS:
            kept_logits, kept_candidates = read_block(row, kept, SIZE, CAP, BLOCK)
            summarize(summary + kept, own, kept_logits, kept_candidates, floor, BLOCKS)
            kept = next_block(tops, floor, kept)
        tl.debug_barrier()
        masses = _summaries(summary, MASS, 0.0, COUNT, BLOCKS)

    block = _first_largest(bests)
    z, candidates = read_block(row, block, SIZE, CAP, BLOCK)
    place = _first_largest(candidates)
    draw = block * BLOCK + place
    if is_sampled(own):
        position = tl.load(positions + tl.load(wanted + number)).to(tl.uint32)
        step = setting(own, SETTING.step).to(tl.uint32)
        for_block, for_place, _, _ = tl.philox(
            setting(own, SETTING.seed), position, step, 0 * step, 0 * step
        )
        sharpness = draw_sharpness(own)
        shares = weights_of(bests, tl.max(bests), sharpness, floor)
        drawn_block = _pick(shares * _summaries(summary, DRAW_MASS, 0.0, COUNT, BLOCKS), for_block)
        drawn_z, drawn = read_block(row, drawn_block, SIZE, CAP, BLOCK)
        drawn_place = _pick(weights_of(drawn, tl.max(drawn), sharpness, floor), for_place)
        draw = drawn_block * BLOCK + drawn_place
        if log_totals is None:
            block = drawn_block
            place = drawn_place
            z = drawn_z
    token = block * BLOCK + place

    # Sum the other tokens' weights directly, since 1 - p would lose precision.
    sharpness = measure_sharpness(own)
    least = tl.where(is_tempered, floor, NOTHING)
    top = tl.max(tops)
    shares = weights_of(tops, top, sharpness, least)
    total = tl.sum(masses * shares)
    others = tl.sum(tl.where(blocks == block, 0.0, masses * shares))
    others += tl.sum(tl.where(places == place, 0.0, weights_of(z, top, sharpness, least)))
    below = (top - tl.sum(tl.where(places == place, z, 0.0))) * sharpness
    odds_against = tl.where(is_broken, float("nan"), others * tl.exp(tl.minimum(below, 80.0)))
    uncertainty = 0.0
    if setting(own, SETTING.uncertainty) == _ENTROPY:
        moments = _summaries(summary, MOMENT, 0.0, COUNT, BLOCKS)
        moments += masses * (tops - top) * sharpness
        uncertainty = tl.log(total) - tl.sum(tl.where(shares > 0, moments * shares, 0.0)) / total
    if setting(own, SETTING.uncertainty) == _MARGIN:
        top_block = _first_largest(tops)
        top_z = read_block(row, top_block, SIZE, CAP, BLOCK)[0]
        second = tl.max(tl.where(places == _first_largest(top_z), NOTHING, top_z))
        second = tl.maximum(second, tl.max(tl.where(blocks == top_block, NOTHING, tops)))
        uncertainty = (weights_of(second, top, sharpness, least) - 1) / total
    if log_totals is not None:
        tl.store(log_totals + 2 * tl.program_id(0), top)
        tl.store(log_totals + 2 * tl.program_id(0) + 1, tl.log(total))

    out = table + tl.program_id(0)
    rows = tl.num_programs(0)
    logprob = 0.0
    target = tl.load(targets + number).to(tl.int32)
    top_logprobs = setting(own, SETTING.top_logprobs).to(tl.int32)
    if (target >= 0) | (top_logprobs >= 0):
        own_tops = _summaries(summary, RAW_TOP, NOTHING, COUNT, BLOCKS)
        own_masses = _summaries(summary, RAW_MASS, 0.0, COUNT, BLOCKS)
        own_top = tl.max(own_tops)
        log_total = own_top + tl.log(tl.sum(own_masses * tl.exp(own_tops - own_top)))
        scored = tl.where(target >= 0, target, token) + tl.arange(0, 1)
        logprob = tl.sum(raw_logits(row, scored, SIZE, CAP)) - log_total
        logprob = tl.where(target >= 0, logprob, tl.maximum(logprob, _MIN_LOGPROB))
        own_bests = _summaries(summary, RAW_BEST, NOTHING, COUNT, BLOCKS)
        _store_top_logprobs(out, row, own_bests, top_logprobs, log_total, SIZE, CAP, BLOCK)
    tl.store(out + _PREDICTION.token * rows, token.to(tl.float32))
    tl.store(out + _PREDICTION.odds_against * rows, odds_against)
    tl.store(out + _PREDICTION.uncertainty * rows, uncertainty)
    tl.store(out + _PREDICTION.logprob * rows, logprob)
    tl.store(out + _PREDICTION.draw * rows, draw.to(tl.float32))


@sampler_kernel
def _probabilities(
    logits: tl.tensor, banned: tl.tensor, settings: tl.tensor, tables: tl.tensor,
    sampled_spans: tl.tensor, log_totals: tl.tensor, first: tl.tensor, logit_rows: tl.tensor,
    SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    out: tl.tensor, rounded: tl.tuple,
) -> None:  # fmt: skip
    """Store the softmax that self-conditioning reads. The grid is [rows, blocks]."""
    wait_for_inputs()
    span = tl.load(sampled_spans + first + tl.program_id(0))
    if span < 0:
        return
    row = open_row(logits, banned, settings, tables, span, first, logit_rows, SIZE)
    start = tl.program_id(1) * BLOCK
    ids = start + tl.arange(0, BLOCK)
    top = tl.load(log_totals + 2 * tl.program_id(0))
    log_total = tl.load(log_totals + 2 * tl.program_id(0) + 1)
    shares = tl.exp(adjust(row, raw_logits(row, ids, SIZE, CAP), ids) - top - log_total)
    at = tl.program_id(0).to(tl.int64) * SIZE
    tl.store(out + at + ids, shares.to(out.dtype.element_ty), ids < SIZE)
    if rounded is not None:
        one = tl.arange(0, 1)
        store_groups(rounded, shares[None, :], at + start + one, one == 0, SIZE - start)


class TritonSampler:
    is_on_device = True

    def __init__(self, head: Head, max_rows: int, card: Card) -> None:
        self.head = head
        self.card = card
        device = card.arrivals.device
        banned = torch.tensor(head.banned, dtype=torch.long)
        is_banned = torch.zeros(head.vocab_size, dtype=torch.int8).index_fill_(0, banned, 1)
        self._banned = is_banned.to(device)
        # All CUDA graphs share this output buffer. Otherwise each would hold its own.
        self._table = torch.empty(SAMPLED_FIELDS + 2 * MAX_TOP_LOGPROBS, max_rows, device=device)

    def __call__(self, logits: Tensor, batch: Batch | None, chunk: Chunk) -> Samples:
        assert batch
        size = self.head.vocab_size
        rows = chunk.stop - chunk.first
        block = min(_BLOCK, max(32, triton.next_power_of_2(size)))
        blocks = triton.cdiv(size, block)
        padded_blocks = triton.next_power_of_2(blocks)
        fields = len(self._table)
        table = self._table.view(-1)[: fields * rows].view(fields, rows)
        summaries = table.new_empty(rows, SUMMARY_FIELDS.value, padded_blocks)
        log_totals = table.new_empty(rows, 2) if self.head.is_self_conditioning else None

        def launch(kernel: Any, grid: list[int], scratch: Tensor, *extra: Any, warps: int) -> None:
            self.card.launch(
                kernel, grid, logits, self._banned, batch.settings, batch.tables,
                batch.sampled_spans, scratch, chunk.first, len(logits), size, self.head.softcap,
                block, padded_blocks, *extra, num_warps=warps,
                enable_fp_fusion=False,  # so that all kernels compute bit-identical logits
            )  # fmt: skip

        launch(_scan, [rows, blocks], summaries, batch.targets, warps=4)
        launch(
            _choose, [rows], summaries, batch.targets, batch.wanted, batch.positions, table,
            log_totals, _UNUSED_BITS[logits.dtype], warps=8,
        )  # fmt: skip
        if log_totals is None:
            return Samples(table)
        probabilities = logits.new_empty(rows, size)
        rounded = allocate_rounded(probabilities, self.card, rows)
        launch(_probabilities, [rows, blocks], log_totals, probabilities, rounded, warps=4)
        return Samples(table, probabilities)
