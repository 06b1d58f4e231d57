"""Infill lays a text with gaps out on a canvas, and reads the filled canvas back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from engine.canvas import OPEN, resized
from engine.text.reader import Passage, Reader

# (a given text, whether a gap follows it, whether it is the first) ->
# its tokens, and the end that they leave unspelled
EncodePart = Callable[[str, bool, bool], tuple[Sequence[int], str]]


@dataclass(frozen=True)
class Gap:
    before: str  # the given text since the last gap
    at: slice
    lent: str  # the space that ends `before`, which a word's token would carry
    is_unsized: bool = False  # then it is as large as it may be, until the worker finds its size


@dataclass(frozen=True)
class Template:
    ids: tuple[int, ...]  # OPEN in the gaps
    size: int  # those that are text; the rest close it for the model
    gaps: tuple[Gap, ...]
    after: str

    @property
    def given(self) -> int:
        return self.size - self.ids.count(OPEN)

    @property
    def unsized(self) -> tuple[range, ...]:
        return tuple(range(gap.at.start, gap.at.stop) for gap in self.gaps if gap.is_unsized)

    def resized(self, sizes: Sequence[int]) -> Template:
        gaps, lost, own = [], 0, iter(sizes)
        for gap in self.gaps:
            start = gap.at.start - lost
            lost += gap.at.stop - gap.at.start - next(own) if gap.is_unsized else 0
            gaps.append(replace(gap, at=slice(start, gap.at.stop - lost), is_unsized=False))
        return Template(
            resized(self.ids, self.unsized, sizes), self.size - lost, tuple(gaps), self.after
        )


def lay_out(parts: Sequence[Any], encode: EncodePart, closing: Sequence[int] = ()) -> Template:
    ids: list[int] = []
    gaps, text = [], ""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(run)
            continue
        for part in run:
            given, lent = encode(text, True, not ids)
            size = part.get("tokens") or part["max_tokens"]
            ids += [*given, *[OPEN] * size]
            gaps.append(Gap(text, slice(len(ids) - size, len(ids)), lent, "tokens" not in part))
            text = ""
    ids += encode(text, False, False)[0]
    return Template((*ids, *closing), len(ids), tuple(gaps), text)


class InfillTranscript:
    """This is `Transcript` for a text with gaps. It never decodes, or changes, the given text.

    A gap ends early at a stop token or a stop string, and the reply goes on after it.
    """

    def __init__(self, reader: Reader, template: Template) -> None:
        self._reader, self._template = reader, template
        self._given = [*(gap.before for gap in template.gaps), template.after]
        self._streamed_gaps = self._streamed_tokens = 0
        self._unstreamed = self._given[0]

    def has_stopped(self, canvas: Sequence[int], settled: int) -> bool:
        return False

    def next_appends(self, canvas: Sequence[int], settled: int) -> list[Passage]:
        """Give what is new since the last call, up to the first gap that is not all settled."""
        gaps, number = self._template.gaps, self._streamed_gaps
        text, self._unstreamed = self._unstreamed, ""
        while number < len(gaps) and gaps[number].at.stop <= settled:
            text += _fill(canvas, gaps[number], self._reader.answer) + self._given[number + 1]
            self._streamed_gaps = number = number + 1
        if not text:
            return []
        start = self._streamed_tokens
        self._streamed_tokens = gaps[number].at.start if number < len(gaps) else self._template.size
        return [Passage(list(canvas[start : self._streamed_tokens]), text)]

    def segments(self, canvas: Sequence[int], answer: Passage) -> None:
        return None

    def answer(self, canvas: Sequence[int], settled: int) -> Passage:
        """Read every gap as far as it is filled, since gaps do not fill from left to right."""
        fills = [_fill(canvas, gap, self._reader.answer) for gap in self._template.gaps]
        ids = [token for token in canvas[: self._template.size] if token != OPEN]
        return Passage(ids, self._join(fills), len(ids) == self._template.size, fills=fills)

    def picture(self, canvas: Sequence[int]) -> Passage:
        ids = [self._reader.mask_id if t == OPEN else t for t in canvas[: self._template.size]]
        fills = [_fill(canvas, gap, self._reader.picture) for gap in self._template.gaps]
        return Passage(ids, self._join(fills))

    def _join(self, fills: Sequence[str]) -> str:
        return "".join(text + fill for text, fill in zip(self._given, [*fills, ""], strict=True))


def _fill(canvas: Sequence[int], gap: Gap, read: Callable[[Sequence[int]], Passage]) -> str:
    return read(canvas[gap.at]).text.removeprefix(gap.lent)
