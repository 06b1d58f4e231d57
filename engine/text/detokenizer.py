"""Detokenize a whole canvas, and find where its text ends."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

from engine.canvas import OPEN
from engine.text.turn import Aside, ToolCall, TurnFormat, TurnParser

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to


class Decode(Protocol):
    def __call__(self, ids: Sequence[int], specials: bool = False) -> str: ...


def spell(canvas: Sequence[int], decode: Decode) -> list[str | None]:
    """Return each position's text, or None for a mask.

    A character that spans several tokens is assigned to the last of them.
    """
    texts: list[str | None] = []
    pending: list[int] = []
    for token in canvas:
        if token == OPEN:
            texts.append(None)
            pending = []
            continue
        pending.append(token)
        text = decode(pending)
        if text.endswith(REPLACEMENT_CHARACTER) and len(pending) < 8:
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
    asides: Sequence[Aside] = ()
    stop_string: str | None = None

    @property
    def reasoning(self) -> str:
        return "".join(aside.reasoning for aside in self.asides)

    @property
    def calls(self) -> list[ToolCall]:
        return [aside.call for aside in self.asides if aside.call]


def _total_length(asides: Iterable[Aside]) -> int:
    return sum(len(aside.reasoning) or 1 for aside in asides)


@dataclass(frozen=True)
class Detokenizer:
    decode: Decode
    mask_id: int
    max_tokens: int
    stop_ids: Sequence[int]
    stop_strings: Sequence[str]
    turn: TurnFormat | None = None  # if set, reasoning and tool calls are split from the text
    marks: Mapping[int, str] = field(default_factory=dict)  # token id -> mark
    decode_more: Decode | None = None  # for tokens that follow a mark

    def marked(self, ids: Sequence[int]) -> str:
        """Decode tokens for `TurnParser`, writing each marker token as its mark."""
        if self.marks.keys().isdisjoint(ids):
            return self.decode(ids)
        runs = (list(run) for _, run in groupby(ids, lambda token: token in self.marks))
        pieces = []
        for index, run in enumerate(runs):
            if run[0] in self.marks:
                pieces.append("".join(map(self.marks.__getitem__, run)))
            elif index and self.decode_more:
                pieces.append(self.decode_more(run))
            else:
                pieces.append(self.decode(run))
        return "".join(pieces)

    def read(self, ids: Sequence[int], is_final: bool = False) -> tuple[str, Sequence[Aside]]:
        """Decode and parse tokens into text, and reasoning and tool calls.

        Unless `is_final`, hold back a suffix that may turn out not to be text.
        """
        if not self.turn:
            return self.decode(ids), ()
        parser = TurnParser(self.turn)
        return parser.feed(self.marked(ids), is_final), parser.asides

    def answer(self, canvas: Sequence[int], min_tokens: int = 0) -> Passage:
        """Decode up to the first mask, stop token or stop string, or up to max_tokens.

        The answer is known to have at least `min_tokens` tokens, which narrows the search for its
        end.
        """
        ids = []
        stopped = False
        for token in canvas[: self.max_tokens]:
            if token == OPEN or (stopped := token in self.stop_ids):
                break
            ids.append(token)
        text, asides = self.read(ids, is_final=True)
        if not (found := self.first_stop(text)):
            return Passage(ids, text, stopped, asides=asides)
        end, cut = found
        asides = [aside for aside in asides if aside.at <= cut]

        def covers_text(count: int) -> bool:
            # With SentencePiece, a partial character garbles the byte tokens before it, so also try
            # up to three fewer tokens.
            prefixes = (self.read(ids[:n]) for n in range(count, max(count - 4, -1), -1))
            return any(
                prefix_text.startswith(text[:cut])
                and _total_length(prefix_asides) >= _total_length(asides)
                for prefix_text, prefix_asides in prefixes
            )

        # Find the fewest tokens that cover the text. The last may extend into the stop string.
        count = bisect.bisect_left(range(len(ids)), True, lo=min_tokens, key=covers_text)
        return Passage(ids[:count], text[:cut], True, asides=asides, stop_string=text[cut:end])

    def count_reasoning(self, ids: Sequence[int]) -> int:
        """Count the tokens up to the end of the reasoning, which comes first in a reply."""

        def length(count: int) -> int:
            return sum(len(aside.reasoning) for aside in self.read(ids[:count], is_final=True)[1])

        return bisect.bisect_left(range(len(ids)), length(len(ids)), key=length)

    def render_snapshot(self, canvas: Sequence[int]) -> Passage:
        """Render the canvas with its masks, leaving out partial characters and stop strings."""
        canvas = canvas[: self.max_tokens]
        mask = self.decode([self.mask_id], specials=True)
        pieces = []
        for is_open, run in groupby(canvas, lambda token: token == OPEN):
            ids = list(run)
            if is_open:
                pieces.append(mask * len(ids))
                continue
            text = self.decode(ids)
            if pieces:
                text = text.lstrip(REPLACEMENT_CHARACTER)
            if (cut := self.stop_at(text)) is not None:
                pieces.append(text[:cut])
                break
            pieces.append(self.trim_partial_suffix(text))
        return Passage([self.mask_id if t == OPEN else t for t in canvas], "".join(pieces))

    def stop_at(self, text: str) -> int | None:
        """Return the start of the stop string that ends first. Later text cannot change this."""
        found = self.first_stop(text)
        return found[1] if found else None

    def first_stop(self, text: str) -> tuple[int, int] | None:
        """Return (end, start) of the stop string that ends first, or None."""
        found = [(text.find(stop), len(stop)) for stop in self.stop_strings]
        return min(((start + size, start) for start, size in found if start >= 0), default=None)

    def trim_partial_suffix(self, text: str) -> str:
        """Drop a partial character or a partial stop string from the end of the text."""
        text = text.rstrip(REPLACEMENT_CHARACTER)
        longest = max(map(len, self.stop_strings), default=0)
        for start in range(max(0, len(text) - longest + 1), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop_strings):
                return text[:start]
        return text
