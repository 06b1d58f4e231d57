"""Each span's sampling settings as numbers in a batch, for a sampler that runs on the device."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model.spans import Adjustment, Span

UNCERTAINTIES = (None, "entropy", "margin")
# An adjusted token's facts are one word: these two flags, and above them its count in the reply.
IS_BARRED, IS_IN_PROMPT, ONE_COUNT = 1, 2, 4
_UNADJUSTED = Adjustment((), (), (), 0.0, 0.0, 1.0, (), (), 0)


class Settings(NamedTuple):
    """Each is one 64-bit word. The floats come first."""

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
    uncertainty: int  # its place in UNCERTAINTIES
    top_logprobs: int  # or -1 for no logprobs at all
    first_wanted: int  # the place of its first wanted row among all of the pass
    wanted: int  # how many it has
    barred_rows: int
    # From this word of the batch's tables on lie the adjusted tokens in ascending order, then their
    # facts, then their biases, and then the draft.
    adjustments: int
    adjusted_tokens: int
    draft_tokens: int


FLOAT_SETTINGS = Settings._fields.index("top_k")
_WORDS = struct.Struct(f"{FLOAT_SETTINGS}d{len(Settings._fields) - FLOAT_SETTINGS}q")


def describe_sampling(
    spans: Sequence[Span], tables: array[int]
) -> tuple[array[int], array[int], array[int]]:
    """Return the settings, and each wanted row's span and target. Append adjustments to `tables`.

    The span is -1 for a row that is not sampled, and so is the target of one that has none.
    """
    settings = array("q")
    sampled_spans = array("q")
    targets = array("q")
    for number, span in enumerate(spans):
        sampling = span.sampling
        how = span.adjustment or _UNADJUSTED
        adjustments = len(tables)
        adjusted_tokens = _describe_adjustment(how, tables) if span.adjustment else 0
        own = Settings(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            schedule_temperature=sampling.schedule_temperature,
            cfg_scale=span.cfg_scale,
            presence=how.presence,
            frequency=how.frequency,
            repetition=how.repetition,
            top_k=sampling.top_k,
            seed=sampling.seed,
            step=span.step,
            tempered=sampling.tempered,
            uncertainty=UNCERTAINTIES.index(sampling.uncertainty),
            top_logprobs=-1 if span.top_logprobs is None else span.top_logprobs,
            first_wanted=len(targets),
            wanted=len(span.wanted),
            barred_rows=how.barred_rows,
            adjustments=adjustments,
            adjusted_tokens=adjusted_tokens,
            draft_tokens=len(how.draft),
        )
        settings.frombytes(_WORDS.pack(*own))
        is_unconditional = number > 0 and spans[number - 1].cfg_scale
        sampled_spans += array("q", [-1 if is_unconditional else number]) * len(span.wanted)
        targets += array("q", span.targets) or array("q", [-1]) * len(span.wanted)
    return settings, sampled_spans, targets


def _describe_adjustment(how: Adjustment, tables: array[int]) -> int:
    """Append it to `tables`, and return the number of tokens that it changes."""
    bias = dict(how.bias)
    lists = how.written, how.prompt, how.barred, tuple(bias)
    written, prompt, barred, biased = (np.array(each, np.int64) for each in lists)
    tokens = np.unique(np.concatenate([written, prompt, barred, biased]))
    facts = ONE_COUNT * np.bincount(tokens.searchsorted(written), minlength=len(tokens))
    facts[tokens.searchsorted(prompt)] |= IS_IN_PROMPT
    facts[tokens.searchsorted(barred)] |= IS_BARRED
    biases = np.zeros(len(tokens))
    biases[tokens.searchsorted(biased)] = list(bias.values())
    for column in (tokens, facts, biases):
        tables.frombytes(column.tobytes())
    tables.extend(how.draft)
    return len(tokens)
