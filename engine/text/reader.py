"""A reader turns a whole canvas into text, and finds where that text ends."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Protocol

from engine.canvas import OPEN

HALF_CHARACTER = "\ufffd"  # what bytes decode to while the rest of their character is missing


class Decode(Protocol):
    def __call__(self, ids: Sequence[int], specials: bool = False) -> str: ...


def spell(canvas: Sequence[int], decode: Decode) -> list[str | None]:
    """Give each position's text, and None for a mask. A character belongs to its last token."""
    texts: list[str | None] = []
    pending: list[int] = []
    for token in canvas:
        if token == OPEN:
            texts.append(None)
            pending = []
            continue
        pending.append(token)
        text = decode(pending)
        if text.endswith(HALF_CHARACTER) and len(pending) < 8:
            texts.append("")
        else:
            texts.append(text)
            pending = []
    return texts


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    text: str
    stopped: bool = False  # by a stop token or a stop string
    fills: list[str] | None = None


@dataclass(frozen=True)
class Reader:
    decode: Decode
    mask_id: int
    max_tokens: int
    stop_ids: Sequence[int]
    stop_strings: Sequence[str]
    thought_ids: Sequence[int] = ()  # the two tokens around what is no part of the text

    def text(self, ids: Sequence[int]) -> str:
        """Decode the start of a reply, without the model's thoughts."""
        if not self.thought_ids or self.thought_ids[0] not in ids:
            return self.decode(ids)
        pairs = zip(ids, self.thoughts(ids), strict=False)
        return self.decode([token for token, is_thought in pairs if not is_thought])

    def thoughts(self, ids: Sequence[int]) -> Iterator[bool]:
        """Say of each token of a reply whether it lies in a thought."""
        return accumulate(ids, self.is_thinking, initial=False)

    def is_thinking(self, before: bool, token: int) -> bool:
        """Say whether what follows this token is a thought."""
        return token == self.thought_ids[0] if token in self.thought_ids else before

    def answer(self, canvas: Sequence[int], least: int = 0) -> Passage:
        """Read up to the first mask, stop token or stop string, or to max_tokens.

        The answer is known to have `least` tokens or more, which shortens the search for its end.
        """
        ids, stopped = [], False
        for token in canvas[: self.max_tokens]:
            if token == OPEN or (stopped := token in self.stop_ids):
                break
            ids.append(token)
        text = self.text(ids)
        cut = self.stop_at(text)
        if cut is None:
            return Passage(ids, text, stopped)

        def spells_it(count: int) -> bool:
            # Half a character garbles SentencePiece's bytes before it, so look back over those.
            ends = range(max(count - 3, 0), count + 1)
            return any(self.text(ids[:end]).startswith(text[:cut]) for end in reversed(ends))

        # The fewest tokens that spell the text. The last may reach into the stop string.
        count = bisect.bisect_left(range(len(ids)), True, least, key=spells_it)
        return Passage(ids[:count], text[:cut], stopped=True)

    def picture(self, canvas: Sequence[int]) -> Passage:
        """Spell out the canvas with its masks, leaving out half characters and stop strings."""
        canvas = canvas[: self.max_tokens]
        mask, pieces = self.decode([self.mask_id], specials=True), []
        for is_open, run in groupby(canvas, lambda token: token == OPEN):
            ids = list(run)
            if is_open:
                pieces.append(mask * len(ids))
                continue
            text = self.decode(ids).lstrip(HALF_CHARACTER) if pieces else self.text(ids)
            if (cut := self.stop_at(text)) is not None:
                pieces.append(text[:cut])
                break
            pieces.append(self.without_open_end(text))
        return Passage([self.mask_id if t == OPEN else t for t in canvas], "".join(pieces))

    def stop_at(self, text: str) -> int | None:
        """Find the start of the stop string that ends first, which no later text can change."""
        found = [(text.find(stop), len(stop)) for stop in self.stop_strings]
        ends = [(start + length, start) for start, length in found if start >= 0]
        return min(ends)[1] if ends else None

    def without_open_end(self, text: str) -> str:
        """Drop half a character, or the start of a stop string, from the end of the text."""
        text = text.rstrip(HALF_CHARACTER)
        longest = max(map(len, self.stop_strings), default=0)
        for start in range(max(0, len(text) - longest + 1), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop_strings):
                return text[:start]
        return text
