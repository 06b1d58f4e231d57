"""The n-gram proposer copies what followed the text's last tokens when they last occurred."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

from engine.proposers.base import Draft, DraftRequest, Proposer

LONGEST_MATCH = 4


def look_up(tokens: Sequence[int], count: int) -> list[int]:
    """Give `count` tokens, or none if even the last token is new."""
    words = array("I", tokens)
    text, width = words.tobytes(), words.itemsize  # bytes are searched at the speed of C
    for size in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        ending, limit = text[-size * width :], len(text) - width
        while (at := text.rfind(ending, 0, limit)) >= 0:
            if at % width == 0:
                # A copy that reaches the end goes on into itself, as a repeating text does.
                follower = at // width + size
                return list(islice(cycle(tokens[follower : follower + count]), count))
            limit = at + len(ending) - 1
    return []


class NgramProposer(Proposer):
    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [Draft(look_up(request.tokens, request.length)) for request in requests]
