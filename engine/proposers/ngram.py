"""The n-gram (prompt lookup) proposer: copy what followed the last match of the text's suffix."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

from engine.proposers.base import Draft, DraftRequest, Proposer

MAX_NGRAM_SIZE = 4


def look_up(tokens: Sequence[int], count: int) -> list[int]:
    """Return `count` draft tokens, or an empty list if even the last token has no earlier match."""
    packed = array("I", tokens)
    text = packed.tobytes()  # bytes.rfind searches at C speed
    width = packed.itemsize
    for size in range(min(MAX_NGRAM_SIZE, len(tokens) - 1), 0, -1):
        suffix = text[-size * width :]
        limit = len(text) - width
        while (at := text.rfind(suffix, 0, limit)) >= 0:
            if at % width == 0:
                # If the copy reaches the end of the text, it wraps around, as repeating text does.
                copy_start = at // width + size
                return list(islice(cycle(tokens[copy_start : copy_start + count]), count))
            limit = at + len(suffix) - 1
    return []


class NgramProposer(Proposer):
    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [Draft(look_up(request.tokens, request.length)) for request in requests]
