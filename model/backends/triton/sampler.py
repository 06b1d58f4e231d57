"""This sampler takes one pass over each row of logits, with its settings read from the batch.

Its noise is Philox, keyed by the seed and counted by token, position and step. Only `top_k` and
`top_p` take further passes, which search for their cut-off instead of sorting. For a
model that conditions itself, logits are capped as they are read, and a last pass leaves their
probabilities in their place.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.batch import SETTINGS, UNCERTAINTIES, Batch
from model.spans import SAMPLED_FIELDS

_NOTHING = tl.constexpr(-1e30)  # a logit with no weight, with which arithmetic stays finite
_COLDEST = tl.constexpr(1e-6)
_WAYS = tl.constexpr(8)  # that each pass of a search divides its range into
_SETTINGS = tl.constexpr(SETTINGS.size // 8)
_FIELDS = tl.constexpr(SAMPLED_FIELDS)
_ENTROPY, _MARGIN = (tl.constexpr(UNCERTAINTIES.index(name)) for name in ("entropy", "margin"))
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of its float32


@triton.jit
def _order(logits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Give integers in the logits' order, which are consecutive for neighbouring values."""
    bits = logits.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> SHIFT


@triton.jit
def _read(
    row: tl.tensor,
    ids: tl.tensor,
    size: tl.tensor,
    schedule_temperature: tl.tensor,
    CAP: tl.constexpr,
) -> tl.tensor:
    logits = tl.load(row + ids, ids < size, 0.0).to(tl.float32)
    if CAP > 0:
        fade = tl.exp(tl.abs(logits) * (-2 / CAP))
        logits = (1 - fade) / (1 + fade) * tl.where(logits < 0, -CAP, CAP) / schedule_temperature
    return tl.where(ids < size, logits, float("-inf"))


@triton.jit
def _candidates(
    row: tl.tensor, banned: tl.tensor, ids: tl.tensor, size: tl.tensor, schedule_temperature: tl.tensor,
    CAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    logits = _read(row, ids, size, schedule_temperature, CAP)
    is_candidate = (tl.load(banned + ids, ids < size, 1) == 0) & (logits > _NOTHING)
    return tl.where(is_candidate, logits, _NOTHING)


@triton.jit
def _search(
    row: tl.tensor, banned: tl.tensor, size: tl.tensor, floor: tl.tensor, peak: tl.tensor,
    sharpness: tl.tensor, goal: tl.tensor, schedule_temperature: tl.tensor, CAP: tl.constexpr,
    BLOCK: tl.constexpr, SHIFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raise `floor` as far as the candidates from it on still weigh `goal`."""
    low, high = floor.to(tl.int64), _order(peak, SHIFT).to(tl.int64)
    while low < high:
        marks = tl.minimum(low + tl.cdiv(high - low, _WAYS) * (tl.arange(0, _WAYS) + 1), high)
        sums = tl.zeros([_WAYS, BLOCK], tl.float32)
        for first in range(0, size, BLOCK):
            logits = _candidates(
                row, banned, first + tl.arange(0, BLOCK)[None, :], size, schedule_temperature, CAP
            )
            is_above = _order(logits, SHIFT) >= marks.to(tl.int32)[:, None]
            sums += tl.where(is_above, tl.exp((logits - peak) * sharpness), 0.0)
        is_enough = tl.sum(sums, 1) >= goal
        low = tl.max(tl.where(is_enough, marks, low))
        high = tl.min(tl.where(is_enough, high, marks - 1))
    return low.to(tl.int32)


@triton.jit
def _filter(
    row: tl.tensor, banned: tl.tensor, size: tl.tensor, floor: tl.tensor, top_k: tl.tensor,
    top_p: tl.tensor, sharpness: tl.tensor, schedule_temperature: tl.tensor, CAP: tl.constexpr,
    BLOCK: tl.constexpr, SHIFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Give the order of the least logit that passes both filters."""
    lanes, peaks = tl.arange(0, BLOCK), tl.full([BLOCK], _NOTHING, tl.float32)
    for first in range(0, size, BLOCK):
        peaks = tl.maximum(
            peaks, _candidates(row, banned, first + lanes, size, schedule_temperature, CAP)
        )
    peak = tl.max(peaks)
    if top_k > 0:  # with no sharpness, each candidate weighs one
        floor = _search(
            row, banned, size, floor, peak, 0.0, top_k, schedule_temperature, CAP, BLOCK, SHIFT
        )
    if top_p < 1:
        mass, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        tied = tl.zeros([BLOCK], tl.float32)
        for first in range(0, size, BLOCK):
            logits = _candidates(row, banned, first + lanes, size, schedule_temperature, CAP)
            order, weight = _order(logits, SHIFT), tl.exp((logits - peak) * sharpness)
            mass += tl.where(order > floor, weight, 0.0)
            count += tl.where(order > floor, 1.0, 0.0)
            tied = tl.where(order == floor, weight, tied)
        # Of the logits that tie for the last of `top_k` places, only those that have one count.
        total = tl.sum(mass) + tl.maximum(top_k - tl.sum(count), 0.0) * tl.max(tied)
        goal = tl.maximum(top_p * total, 0.5)  # the peak alone weighs one
        floor = _search(
            row, banned, size, floor, peak, sharpness, goal, schedule_temperature, CAP, BLOCK, SHIFT
        )
    return floor


@triton.jit
def _winner(scores: tl.tensor, tokens: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.min(tl.where(scores == tl.max(scores), tokens, size)), size - 1)


@triton.jit(
    do_not_specialize=["first_row"],
    do_not_specialize_on_alignment=["settings", "picks", "out"],
)
def _sample(
    logits: tl.tensor, banned: tl.tensor, settings: tl.tensor, picks: tl.tensor, out: tl.tensor,
    first_row: tl.tensor, size: tl.tensor, CAP: tl.constexpr, BLOCK: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    pick = picks + 3 * (first_row + tl.program_id(0))
    span, position, target = tl.load(pick), tl.load(pick + 1), tl.load(pick + 2)
    if span < 0:  # padding
        return
    own, row = settings + span * _SETTINGS, logits + tl.program_id(0).to(tl.int64) * size
    temperature = tl.load(own).to(tl.float64, bitcast=True).to(tl.float32)
    top_p = tl.load(own + 1).to(tl.float64, bitcast=True).to(tl.float32)
    top_k, seed, step = tl.load(own + 2).to(tl.float32), tl.load(own + 3), tl.load(own + 4)
    is_tempered, uncertainty = tl.load(own + 5) != 0, tl.load(own + 6)
    schedule_temperature = tl.load(own + 7).to(tl.float64, bitcast=True).to(tl.float32)
    is_sampled = tl.load(own) != 0  # even at a temperature that float32 cannot hold
    sharpness = 1 / tl.where(is_sampled, tl.maximum(temperature, _COLDEST), 1.0)
    floor = _order(tl.full([], _NOTHING, tl.float32), SHIFT)
    if (is_sampled | is_tempered) & ((top_k > 0) | (top_p < 1)):
        floor = _filter(
            row,
            banned,
            size,
            floor,
            top_k,
            top_p,
            sharpness,
            schedule_temperature,
            CAP,
            BLOCK,
            SHIFT,
        )
    sharpness = tl.where(is_tempered, sharpness, 1.0)

    # Each lane keeps its best candidate, and of all its logits the top two, the weight of all but
    # the top relative to the top's, and the sum of each weight times its logarithm.
    lanes, zeros = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    best, token = tl.full([BLOCK], float("-inf"), tl.float32), lanes
    highest, likeliest = best, lanes  # these two are as those, but with no noise
    top, second, rest, moment = zeros + _NOTHING, zeros + _NOTHING, zeros, zeros
    for first in range(0, size, BLOCK):
        ids = first + lanes
        raw = _read(row, ids, size, schedule_temperature, CAP)
        z = tl.where(raw > _NOTHING, raw, _NOTHING)
        passes = _order(z, SHIFT) >= floor
        score = z
        if is_sampled:
            counter = ids.to(tl.uint32)
            zero = counter * 0
            bits = tl.philox(
                seed, counter, zero + position.to(tl.uint32), zero + step.to(tl.uint32), zero
            )[0]
            uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
            score = z - temperature * tl.log(-tl.log(uniform))
        is_candidate = tl.load(banned + ids, ids < size, 1) == 0
        if CAP > 0:
            likeliest = tl.where(is_candidate & (z > highest), ids, likeliest)
            highest = tl.where(is_candidate, tl.maximum(z, highest), highest)
        is_better = passes & (score > best) & is_candidate
        best, token = tl.where(is_better, score, best), tl.where(is_better, ids, token)

        z = tl.where(is_tempered & ~passes, _NOTHING, z)
        high, low = tl.maximum(top, z), tl.minimum(top, z)
        gap = (low - high) * sharpness
        weight = tl.exp(gap)
        moment = tl.where(z > top, (moment + gap * (1 + rest)) * weight, moment + gap * weight)
        rest = tl.where(z > top, (1 + rest) * weight, rest + weight)
        rest = tl.where(raw < float("inf"), rest, float("nan"))
        top, second = high, tl.maximum(second, low)

    draw = _winner(best, token, size)
    chosen = _winner(highest, likeliest, size) if CAP > 0 else draw
    peak = tl.max(top)
    is_peak = lanes == tl.min(tl.where(top == peak, lanes, BLOCK))
    gaps = (top - peak) * sharpness
    others = tl.sum(tl.where(is_peak, rest, (1 + rest) * tl.exp(gaps)))
    total = 1 + others
    below = (
        peak - (tl.max(highest) if CAP > 0 else tl.load(row + chosen).to(tl.float32))
    ) * sharpness
    odds = tl.where(below == 0, others, total * tl.exp(tl.minimum(below, 80.0)) - 1)
    entropy = tl.log(total) - tl.sum((moment + gaps * (1 + rest)) * tl.exp(gaps)) / total
    margin = (tl.exp((tl.max(tl.where(is_peak, second, top)) - peak) * sharpness) - 1) / total
    logprob = tl.load(row + target, target >= 0, 0.0).to(tl.float32) - peak - tl.log(total)
    fields = out + _FIELDS * (first_row + tl.program_id(0))
    tl.store(fields, chosen.to(tl.float32))
    tl.store(fields + 1, odds)
    tl.store(
        fields + 2,
        tl.where(uncertainty == _ENTROPY, entropy, tl.where(uncertainty == _MARGIN, margin, 0.0)),
    )
    tl.store(fields + 3, tl.where(target >= 0, logprob, 0.0))
    tl.store(fields + 4, draw.to(tl.float32))
    if CAP > 0:
        for first in range(0, size, BLOCK):
            ids = first + lanes
            share = tl.exp(_read(row, ids, size, schedule_temperature, CAP) - peak) / total
            tl.store(row + ids, share.to(logits.dtype.element_ty), ids < size)


class TritonSampler:
    def __init__(
        self, banned: Sequence[int], vocab_size: int, device: torch.device, softcap: float = 0.0
    ) -> None:
        self._softcap = softcap
        flags = torch.zeros(vocab_size, dtype=torch.int8)
        self._banned = flags.index_fill_(0, torch.tensor(banned, dtype=torch.long), 1).to(device)

    def __call__(self, logits: Tensor, batch: Batch, first: int, out: Tensor) -> None:
        (rows, size), shift = logits.shape, 0 if self._softcap else _UNUSED_BITS[logits.dtype]
        _sample[rows,](
            logits, self._banned, batch.settings, batch.picks, out, first, size, self._softcap,
            min(2048, triton.next_power_of_2(size)), shift, num_warps=16,
        )  # fmt: skip
