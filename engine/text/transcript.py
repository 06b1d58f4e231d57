"""Reads a canvas as text: where it ends, and how much of it is certain. Free of I/O."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from engine.messages import OPEN

_HALF_CHARACTER = "\ufffd"  # what bytes decode to while the rest of their character is missing


class Decode(Protocol):
    def __call__(self, ids: Sequence[int], specials: bool = False) -> str: ...


def spell(canvas: Sequence[int], decode: Decode) -> list[str | None]:
    """Each position's text, and None for a mask. A character belongs to its last token."""
    texts: list[str | None] = []
    pending: list[int] = []
    for token in canvas:
        if token == OPEN:
            texts.append(None)
            pending = []
            continue
        pending.append(token)
        text = decode(pending)
        if text.endswith(_HALF_CHARACTER) and len(pending) < 8:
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
class Transcript:
    decode: Decode
    mask_id: int
    max_tokens: int
    stop_ids: Sequence[int]
    stop_strings: Sequence[str]

    def has_stopped(self, canvas: Sequence[int]) -> bool:
        """At a stop string, of which the worker knows nothing."""
        return bool(self.stop_strings) and self.answer(canvas, final=False).stopped

    def answer(self, canvas: Sequence[int], *, final: bool = True) -> Passage:
        """All before the first mask, stop token or stop string, or max_tokens if that is first."""
        ids, stopped = [], False
        for token in canvas[: self.max_tokens]:
            if token == OPEN or (stopped := token in self.stop_ids):
                break
            ids.append(token)
        text = self.decode(ids)
        cut = self._stop_at(text if final else text.rstrip(_HALF_CHARACTER))
        if cut is None:
            return Passage(ids, text, stopped)
        # The fewest tokens that spell the text. The last may reach into the stop string.
        count = bisect.bisect_left(
            range(len(ids)), True, key=lambda n: self.decode(ids[:n]).startswith(text[:cut])
        )
        return Passage(ids[:count], text[:cut], stopped=True)

    def certain(self, canvas: Sequence[int]) -> Passage:
        """The whole tokens that the answer is sure to begin with, whatever is decoded next."""
        answer = self.answer(canvas, final=False)
        safe = self._without_doubtful_end(answer.text)
        ids, text = answer.ids, self.decode(answer.ids)
        while not safe.startswith(text) or text.endswith(_HALF_CHARACTER):
            ids = ids[:-1]
            text = self.decode(ids)
        # Tokens with no text might yet be cut off along with a stop string.
        while self.stop_strings and ids and self.decode(ids[:-1]) == text:
            ids = ids[:-1]
        return Passage(ids, text)

    def picture(self, canvas: Sequence[int]) -> Passage:
        """The canvas with its masks spelled out, less half characters and stop strings."""
        canvas = canvas[: self.max_tokens]
        mask, pieces = self.decode([self.mask_id], specials=True), []
        for is_open, run in groupby(canvas, lambda token: token == OPEN):
            ids = list(run)
            if is_open:
                pieces.append(mask * len(ids))
                continue
            text = self.decode(ids).lstrip(_HALF_CHARACTER) if pieces else self.decode(ids)
            if (cut := self._stop_at(text)) is not None:
                pieces.append(text[:cut])
                break
            pieces.append(self._without_doubtful_end(text))
        return Passage([self.mask_id if t == OPEN else t for t in canvas], "".join(pieces))

    def _stop_at(self, text: str) -> int | None:
        """The start of the stop string that ends first, which no later text can change."""
        found = [(text.find(stop), len(stop)) for stop in self.stop_strings]
        ends = [(start + length, start) for start, length in found if start >= 0]
        return min(ends)[1] if ends else None

    def _without_doubtful_end(self, text: str) -> str:
        text = text.rstrip(_HALF_CHARACTER)
        longest = max(map(len, self.stop_strings), default=0)
        for start in range(max(0, len(text) - longest + 1), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop_strings):
                return text[:start]
        return text
