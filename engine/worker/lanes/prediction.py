"""Draft from a request's `prediction`: the text that its sender expects the reply to be close to.

The drafts are verified like any others, so a prediction changes only the number of passes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from engine.worker.prefixes import common_length

_MAX_DRAFT = 32
_MIN_MATCH = 2  # tokens of the reply that must match the prediction before it drafts
_MAX_PLACES = 32  # places in the prediction that are compared with the reply


class PredictedOutput:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)
        self._places_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, pair in enumerate(pairwise(tokens), 2):
            self._places_after[pair].append(place)
        self._place = 0  # how far the reply has followed the prediction
        self._min_match = _MIN_MATCH

    def draft(self, reply: list[int]) -> list[int]:
        """Return what follows the reply's end in the prediction. A longer match drafts more."""
        place, matched = self._find(reply)
        if matched < self._min_match:
            return []
        return self._tokens[place : place + min(2 * matched, _MAX_DRAFT)]

    def record(self, reply: list[int], accepted: int) -> None:
        """Note how a draft fared. After a miss, the next draft waits for a longer match."""
        if accepted:
            self._place = self._find(reply[:-1])[0]  # the last token may be a correction
            self._min_match = _MIN_MATCH
        else:
            self._min_match = min(self._min_match + 1, _MAX_DRAFT)

    def _find(self, reply: list[int]) -> tuple[int, int]:
        """Return the place that ends the longest match with the reply's end, and its length.

        Of equal matches, the first that lies ahead wins, since an edit usually skips forward.
        """
        places = self._places_after.get(tuple(reply[-2:]), [])
        ahead = bisect_left(places, self._place)
        behind = places[max(0, ahead - _MAX_PLACES) : ahead]
        candidates = [*places[ahead : ahead + _MAX_PLACES], *reversed(behind)]
        backwards = reply[-_MAX_DRAFT:][::-1]

        def match(place: int) -> tuple[int, int]:
            before = self._tokens[max(0, place - _MAX_DRAFT) : place]
            return place, common_length(before[::-1], backwards)

        return max(map(match, candidates), key=lambda found: found[1], default=(self._place, 0))
