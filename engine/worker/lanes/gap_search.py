"""Find the size of one gap, by asking the model about the text near it.

The best size is the one at which the model is most confident of the fill, and also predicts the
given tokens that follow it. Without the second term, a fill may run on into the given text. If no
size up to 16 leads to those tokens, the model writes 16 tokens, and the search goes on after them.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, TypeVar

from engine.canvas import OPEN
from engine.messages import GapSize
from model.spans import Prediction

SIZES_PER_ROUND = 16
_FOLLOWING_TOKENS = 3  # given tokens after the gap that are scored. Two recur too often in a list
# Those tokens may be hard to predict at every size, so each can cost a size only this much.
_MIN_LOGPROB = -2.0
_CONFIDENCE_WEIGHT = 2.0
_FITS = -8.0  # the logprob of those tokens, above which the search looks no further
_SURE = 0.9  # while writing, a step commits every token of this confidence
_MIN_MEAN_CONFIDENCE = 0.8  # below this, the model is making its text up
_MIN_TOKENS_TO_JUDGE = 4


class Probe(NamedTuple):
    """A question about the positions between two texts. OPEN stands for a mask."""

    before: list[int]
    inside: list[int]
    after: list[int]
    targets: Sequence[int] = ()  # one for each of `inside`, if their logprobs are needed
    is_context: bool = False  # if so, it asks nothing, and only shows the model the whole text


Result = TypeVar("Result")
# A search yields the probes for a pass, and is sent their predictions.
Search = Generator[list[Probe], Sequence[Sequence[Prediction]], Result]


def find_size(before: list[int], after: list[int], limit: int) -> Search[GapSize]:
    if not after:  # only the model's own stop token can end this fill
        return GapSize(limit, is_cut=True)
    written: list[int] = []
    best_short_size = 0
    while len(written) < limit:
        text = before + written
        count = min(SIZES_PER_ROUND, limit - len(written))
        yield [Probe(text, [OPEN] * count, after, is_context=True)]
        trials = yield from _try_sizes(text, after, count)
        best = len(written) + len(max(trials, key=lambda trial: trial.score).fill)
        if any(sum(trial.following) > _FITS for trial in trials):
            return GapSize(best)
        best_short_size = best_short_size or best
        if not (more := (yield from _write(text, after, count))):
            return GapSize(best_short_size)
        written += more
    return GapSize(limit, is_cut=True)


class _Trial(NamedTuple):
    fill: Sequence[Prediction]
    following: list[float]  # the logprobs of the given tokens after it

    @property
    def score(self) -> float:
        mean_logprob = -fmean(math.log1p(row.odds_against) for row in self.fill)
        fit = sum(max(logprob, _MIN_LOGPROB) for logprob in self.following)
        return _CONFIDENCE_WEIGHT * mean_logprob + fit


def _try_sizes(before: list[int], after: list[int], count: int) -> Search[list[_Trial]]:
    """Ask twice for each size up to `count`: with the gap masked, and the next tokens too."""
    scored = after[:-1] or after  # the last token stays visible, since it may end the text
    following = list(takewhile(OPEN.__ne__, scored[:_FOLLOWING_TOKENS]))
    probes = []
    for size in range(1, count + 1):
        targets = [0] * size + following
        probes.append(Probe(before, [OPEN] * size, after))
        probes.append(Probe(before, [OPEN] * len(targets), after[len(following) :], targets))
    results = yield probes
    return [
        _Trial(fill, [row.logprob for row in with_following[len(fill) :]])
        for fill, with_following in zip(results[::2], results[1::2], strict=True)
    ]


def _write(before: list[int], after: list[int], count: int) -> Search[list[int]]:
    """Write `count` tokens with no end in sight. Return none if the model has nothing to say."""
    written: dict[int, Prediction] = {}
    while len(written) < count:
        inside = [written[n].token if n in written else OPEN for n in range(count)]
        (rows,) = yield [Probe(before, inside, [OPEN] * SIZES_PER_ROUND + after[-1:])]
        leftmost, *others = (n for n in range(count) if n not in written)
        written[leftmost] = rows[leftmost]
        written |= {n: rows[n] for n in others if rows[n].confidence >= _SURE}
        is_unsure = fmean(row.confidence for row in written.values()) < _MIN_MEAN_CONFIDENCE
        if is_unsure and len(written) >= min(_MIN_TOKENS_TO_JUDGE, count):
            return []
    tokens = [written[n].token for n in range(count)]
    is_padding = count > 1 and len(set(tokens)) == 1
    return [] if is_padding else tokens
