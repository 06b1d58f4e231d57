"""Read one block of a row's logits with all adjustments applied, and summarize it.

The raw logits are never modified in memory. Guidance, the soft cap, penalties and biases are
applied in float32 on every read, so the raw logits stay available for logprobs and constraints.

In these kernels, `own` points to the `Settings` of the row's span, and sharpness is the inverse of
a temperature.
"""

import triton
import triton.language as tl

from model import settings
from model.backends.triton.card import offsets_of
from model.sampling import SUPPRESSED_LOGIT
from model.spans import MIN_TEMPERATURE

NOTHING = tl.constexpr(-1e30)  # stands in for a logit of -inf, so that arithmetic stays finite
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
_BARRED_LOGIT = tl.constexpr(SUPPRESSED_LOGIT)
SETTING = offsets_of(settings.Settings._fields)
_WORDS = tl.constexpr(len(settings.Settings._fields))
_FLOATS = tl.constexpr(settings.FLOAT_SETTINGS)
_IS_BARRED = tl.constexpr(settings.IS_SUPPRESSED)
_IS_IN_PROMPT = tl.constexpr(settings.IS_IN_PROMPT)
_ONE_COUNT = tl.constexpr(settings.COUNT_UNIT)

# The summary of a block has these fields. A weight is e ** ((logit - top) * sharpness).
TOP = tl.constexpr(0)  # the largest logit
MASS = tl.constexpr(1)  # the sum of the weights that confidence is computed from
MOMENT = tl.constexpr(2)  # the sum of each of those weights times its logarithm
BEST = tl.constexpr(3)  # the largest logit of a token that is not banned
DRAW_MASS = tl.constexpr(4)  # the sum of the sampling weights, relative to BEST
# TOP, MASS and BEST again, before biases, penalties and temperature. Logprobs use these.
RAW_TOP = tl.constexpr(5)
RAW_MASS = tl.constexpr(6)
RAW_BEST = tl.constexpr(7)
SUMMARY_FIELDS = tl.constexpr(8)


@triton.jit
def setting(own: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    word = tl.load(own + FIELD)
    return word.to(tl.float64, bitcast=True).to(tl.float32) if FIELD < _FLOATS else word


@triton.jit
def is_sampled(own: tl.tensor) -> tl.tensor:
    """Whether the temperature is nonzero. This tests in float64, as float32 could underflow."""
    return tl.load(own + SETTING.temperature).to(tl.float64, bitcast=True) != 0


@triton.jit
def draw_sharpness(own: tl.tensor) -> tl.tensor:
    return 1 / tl.where(
        is_sampled(own), tl.maximum(setting(own, SETTING.temperature), _MIN_TEMPERATURE), 1.0
    )


@triton.jit
def measure_sharpness(own: tl.tensor) -> tl.tensor:
    return tl.where(setting(own, SETTING.tempered) != 0, draw_sharpness(own), 1.0)


@triton.jit
def open_row(
    logits: tl.tensor, banned: tl.tensor, all_settings: tl.tensor, tables: tl.tensor,
    span: tl.tensor, first: tl.tensor, logit_rows: tl.tensor, SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the tuple through which other functions read this program's row of `span`."""
    own = all_settings + span * _WORDS
    row_logits = logits + tl.program_id(0).to(tl.int64) * SIZE
    # Under guidance, a chunk has either the whole conditional and unconditional spans, or the same
    # part of each and nothing else.
    unconditional = row_logits + tl.minimum(setting(own, SETTING.wanted), logit_rows // 2) * SIZE
    place = first + tl.program_id(0) - setting(own, SETTING.first_wanted)
    return own, row_logits, unconditional, banned, tables + setting(own, SETTING.adjustments), place


@triton.jit
def raw_logits(row: tl.tuple, ids: tl.tensor, SIZE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """Return the raw logits: after guidance and the soft cap, but before `adjust`."""
    own, logits, unconditional, _, _, _ = row
    z = tl.load(logits + ids, ids < SIZE, 0.0).to(tl.float32)
    cfg_scale = setting(own, SETTING.cfg_scale)
    if cfg_scale != 0:
        other = tl.load(unconditional + ids, ids < SIZE, 0.0).to(tl.float32)
        z = other + (cfg_scale + 1) * (z - other)
    if CAP > 0:  # CAP * tanh(z / CAP)
        fade = tl.exp(tl.abs(z) * (-2 / CAP))
        z = (1 - fade) / (1 + fade) * tl.where(z < 0, -CAP, CAP)
    return tl.where((ids >= SIZE) | (z < NOTHING), NOTHING, z)


@triton.jit
def is_adjusted(own: tl.tensor) -> tl.tensor:
    return setting(own, SETTING.adjusted_tokens) + setting(own, SETTING.draft_tokens) > 0


@triton.jit
def adjust(row: tl.tuple, z: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Apply biases and penalties like `torch/adjustments.py`, then `schedule_temperature`."""
    own, _, _, _, tokens, place = row
    if is_adjusted(own):
        count = setting(own, SETTING.adjusted_tokens).to(tl.int32)
        # A binary search finds each id among the tokens that are adjusted.
        at = tl.zeros(ids.shape, tl.int32)
        left = count
        while left > 1:
            at = tl.where(tl.load(tokens + at + left // 2) <= ids, at + left // 2, at)
            left -= left // 2
        is_listed = tl.load(tokens + at, at < count, -1) == ids
        facts = tl.load(tokens + count + at, is_listed, 0).to(tl.int32)
        bias = tl.load(tokens + 2 * count + at, is_listed, 0).to(tl.float64, bitcast=True)
        uses = facts // _ONE_COUNT
        for earlier in range(tl.minimum(place, setting(own, SETTING.draft_tokens))):
            uses += tl.where(tl.load(tokens + 3 * count + earlier) == ids, 1, 0)
        z += bias.to(tl.float32)
        repetition = setting(own, SETTING.repetition)
        is_seen = (uses > 0) | (facts & _IS_IN_PROMPT != 0)
        z = tl.where(is_seen, tl.where(z > 0, z / repetition, z * repetition), z)
        z -= setting(own, SETTING.frequency) * uses + tl.where(
            uses > 0, setting(own, SETTING.presence), 0.0
        )
        if place < setting(own, SETTING.suppressed_rows):
            z = tl.where(facts & _IS_BARRED != 0, _BARRED_LOGIT, z)
    z *= 1 / setting(own, SETTING.schedule_temperature)
    return tl.where(z < NOTHING, NOTHING, z)


@triton.jit
def is_candidate(row: tl.tuple, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    _, _, _, banned, _, _ = row
    return tl.load(banned + ids, ids < SIZE, 1) == 0


@triton.jit
def read_block(
    row: tl.tuple, block: tl.tensor, SIZE: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's adjusted logits, and the same with NOTHING for the banned tokens."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    z = adjust(row, raw_logits(row, ids, SIZE, CAP), ids)
    return z, tl.where(is_candidate(row, ids, SIZE), z, NOTHING)


@triton.jit
def weights_of(z: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Return unnormalized probabilities, which are 0 below `floor`. NaN propagates."""
    return tl.where((z < floor) | (z <= NOTHING), 0.0, tl.exp((z - top) * sharpness))


@triton.jit
def summarize(
    summary: tl.tensor, own: tl.tensor, z: tl.tensor, candidates: tl.tensor, floor: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the first five fields. `floor` is the smallest logit that passes the filters."""
    is_tempered = setting(own, SETTING.tempered) != 0
    sharpness = measure_sharpness(own)
    top = tl.max(z)
    best = tl.max(candidates)
    weights = weights_of(z, top, sharpness, tl.where(is_tempered, floor, NOTHING))
    tl.store(summary + TOP * BLOCKS, top)
    tl.store(summary + MASS * BLOCKS, tl.sum(weights))
    tl.store(summary + BEST * BLOCKS, best)
    if setting(own, SETTING.uncertainty) != 0:
        tl.store(summary + MOMENT * BLOCKS, tl.sum(weights * (z - top)) * sharpness)
    if is_sampled(own) | is_tempered:
        draw_mass = tl.sum(weights_of(candidates, best, draw_sharpness(own), floor))
        tl.store(summary + DRAW_MASS * BLOCKS, draw_mass)
