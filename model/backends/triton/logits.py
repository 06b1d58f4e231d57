"""Read one block of a row's logits as the sampler sees them, and summarize it.

The head's logits are never changed in memory. Guidance, the cap, penalties and biases are applied
in float32 whenever a block is read, so the model's own stay at hand for logprobs and constraints.
"""

import triton
import triton.language as tl

from model import settings
from model.backends.triton.card import offsets_of
from model.sampling import BARRED_LOGIT
from model.spans import COLDEST

NOTHING = tl.constexpr(-1e30)  # a logit with no weight, with which arithmetic stays finite
_COLDEST = tl.constexpr(COLDEST)
_BARRED_LOGIT = tl.constexpr(BARRED_LOGIT)
SETTING = offsets_of(settings.Settings._fields)
_WORDS = tl.constexpr(len(settings.Settings._fields))
_FLOATS = tl.constexpr(settings.FLOAT_SETTINGS)
_IS_BARRED = tl.constexpr(settings.IS_BARRED)
_IS_IN_PROMPT = tl.constexpr(settings.IS_IN_PROMPT)
_ONE_COUNT = tl.constexpr(settings.ONE_COUNT)

# The summary of a block has these fields. A weight is e ** ((logit - top) * sharpness).
TOP = tl.constexpr(0)  # the largest logit
MASS = tl.constexpr(1)  # the sum of the weights by which confidence is measured
MOMENT = tl.constexpr(2)  # the sum of each of those weights times its logarithm
BEST = tl.constexpr(3)  # the largest logit of a token that is not banned
DRAW_MASS = tl.constexpr(4)  # the sum of the weights by which a token is drawn, relative to BEST
OWN_TOP = tl.constexpr(5)  # these three are of the model's own logits, for logprobs
OWN_MASS = tl.constexpr(6)
OWN_BEST = tl.constexpr(7)
SUMMARY_FIELDS = tl.constexpr(8)


@triton.jit
def setting(own: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    word = tl.load(own + FIELD)
    return word.to(tl.float64, bitcast=True).to(tl.float32) if FIELD < _FLOATS else word


@triton.jit
def is_sampled(own: tl.tensor) -> tl.tensor:
    """This holds even at a temperature that float32 cannot tell from zero."""
    return tl.load(own + SETTING.temperature).to(tl.float64, bitcast=True) != 0


@triton.jit
def draw_sharpness(own: tl.tensor) -> tl.tensor:
    return 1 / tl.where(
        is_sampled(own), tl.maximum(setting(own, SETTING.temperature), _COLDEST), 1.0
    )


@triton.jit
def measure_sharpness(own: tl.tensor) -> tl.tensor:
    return tl.where(setting(own, SETTING.tempered) != 0, draw_sharpness(own), 1.0)


@triton.jit
def open_row(
    logits: tl.tensor, banned: tl.tensor, all_settings: tl.tensor, tables: tl.tensor,
    span: tl.tensor, first: tl.tensor, logit_rows: tl.tensor, SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return what the other functions need to read this program's row, which is of that `span`."""
    own = all_settings + span * _WORDS
    own_logits = logits + tl.program_id(0).to(tl.int64) * SIZE
    # A chunk holds both spans whole, or else the same part of each and nothing more.
    unconditional = own_logits + tl.minimum(setting(own, SETTING.wanted), logit_rows // 2) * SIZE
    place = first + tl.program_id(0) - setting(own, SETTING.first_wanted)
    return own, own_logits, unconditional, banned, tables + setting(own, SETTING.adjustments), place


@triton.jit
def own_logits(row: tl.tuple, ids: tl.tensor, SIZE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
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
    """Apply the biases and penalties, as `torch/adjustments.py` does, and the schedule."""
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
        if place < setting(own, SETTING.barred_rows):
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
    z = adjust(row, own_logits(row, ids, SIZE, CAP), ids)
    return z, tl.where(is_candidate(row, ids, SIZE), z, NOTHING)


@triton.jit
def weights_of(z: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A logit below `floor` has no weight. A NaN gives a NaN."""
    return tl.where((z < floor) | (z <= NOTHING), 0.0, tl.exp((z - top) * sharpness))


@triton.jit
def summarize(
    summary: tl.tensor, own: tl.tensor, z: tl.tensor, candidates: tl.tensor, floor: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the first five fields. `floor` is the least logit that passes the filters."""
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
