"""Encode each span's sampling settings into the batch, for samplers that run on the device."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model.spans import Adjustment, Span

UNCERTAINTIES = (None, "entropy", "margin")
# Each adjusted token has one word of flags: these two bits, and above them the number of times that
# the token occurs in the output.
IS_SUPPRESSED = 1
IS_IN_PROMPT = 2
COUNT_UNIT = 4
_UNADJUSTED = Adjustment(
    written=(),
    draft=(),
    prompt=(),
    presence=0.0,
    frequency=0.0,
    repetition=1.0,
    bias=(),
    barred=(),
    suppressed_rows=0,
)


class Settings(NamedTuple):
    """One span's sampling settings. Each field is a 64-bit word, and the floats come first."""

    temperature: float
    top_p: float
    min_p: float
    schedule_temperature: float
    cfg_scale: float
    presence: float
    frequency: float
    repetition: float
    top_k: int
    seed: int
    step: int
    tempered: int
    uncertainty: int  # an index into UNCERTAINTIES
    top_logprobs: int  # or -1 for no logprobs at all
    first_wanted: int  # the index of the span's first wanted row within the pass
    wanted: int  # the number of wanted rows
    suppressed_rows: int
    # An offset into `Batch.tables`. Stored there in order: the adjusted tokens (ascending), their
    # flag words, their biases, and the draft tokens.
    adjustments: int
    adjusted_tokens: int
    draft_tokens: int


FLOAT_SETTINGS = Settings._fields.index("top_k")
_WORDS = struct.Struct(f"{FLOAT_SETTINGS}d{len(Settings._fields) - FLOAT_SETTINGS}q")


def describe_sampling(
    spans: Sequence[Span], tables: array[int]
) -> tuple[array[int], array[int], array[int]]:
    """Return the settings, and each wanted row's span index and target token.

    The span index is -1 for a row that is not sampled, and the target is -1 for a row without one.
    Adjustments are appended to `tables`.
    """
    settings = array("q")
    sampled_spans = array("q")
    targets = array("q")
    for number, span in enumerate(spans):
        sampling = span.sampling
        adjustment = span.adjustment or _UNADJUSTED
        adjustments_offset = len(tables)
        adjusted_tokens = _describe_adjustment(adjustment, tables) if span.adjustment else 0
        span_settings = Settings(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            schedule_temperature=sampling.schedule_temperature,
            cfg_scale=span.cfg_scale,
            presence=adjustment.presence,
            frequency=adjustment.frequency,
            repetition=adjustment.repetition,
            top_k=sampling.top_k,
            seed=sampling.seed,
            step=span.step,
            tempered=sampling.tempered,
            uncertainty=UNCERTAINTIES.index(sampling.uncertainty),
            top_logprobs=-1 if span.top_logprobs is None else span.top_logprobs,
            first_wanted=len(targets),
            wanted=len(span.wanted),
            suppressed_rows=adjustment.suppressed_rows,
            adjustments=adjustments_offset,
            adjusted_tokens=adjusted_tokens,
            draft_tokens=len(adjustment.draft),
        )
        settings.frombytes(_WORDS.pack(*span_settings))
        is_unconditional = number > 0 and spans[number - 1].cfg_scale
        sampled_spans += array("q", [-1 if is_unconditional else number]) * len(span.wanted)
        if len(span.targets):
            targets += array("q", span.targets)
        else:
            targets += array("q", [-1]) * len(span.wanted)
    return settings, sampled_spans, targets


def _describe_adjustment(adjustment: Adjustment, tables: array[int]) -> int:
    """Append the adjustment to `tables`, and return the number of tokens that it affects."""
    bias = dict(adjustment.bias)
    id_lists = adjustment.written, adjustment.prompt, adjustment.barred, tuple(bias)
    written, prompt, barred, biased = (np.array(ids, np.int64) for ids in id_lists)
    tokens = np.unique(np.concatenate([written, prompt, barred, biased]))
    flags = COUNT_UNIT * np.bincount(tokens.searchsorted(written), minlength=len(tokens))
    flags[tokens.searchsorted(prompt)] |= IS_IN_PROMPT
    flags[tokens.searchsorted(barred)] |= IS_SUPPRESSED
    biases = np.zeros(len(tokens))
    biases[tokens.searchsorted(biased)] = list(bias.values())
    for column in (tokens, flags, biases):
        tables.frombytes(column.tobytes())
    tables.extend(adjustment.draft)
    return len(tokens)
