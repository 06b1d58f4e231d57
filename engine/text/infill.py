"""A text with gaps: how it lies on a canvas, and how that canvas is read. Free of I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from engine.messages import OPEN
from engine.text.transcript import Passage, Transcript

# (a given text, whether a gap follows it, whether it is the first) ->
# its tokens, and the end that they leave unspelled
EncodePart = Callable[[str, bool, bool], tuple[Sequence[int], str]]


@dataclass(frozen=True)
class Gap:
    before: str  # the given text since the last gap
    at: slice
    lent: str  # the space that ends `before`, which a word's token would carry


@dataclass(frozen=True)
class Template:
    ids: tuple[int, ...]  # OPEN in the gaps
    size: int  # those that are text; the rest close it for the model
    gaps: tuple[Gap, ...]
    after: str

    @property
    def given(self) -> int:
        return self.size - self.ids.count(OPEN)


def lay_out(parts: Sequence[Any], encode: EncodePart, closing: Sequence[int] = ()) -> Template:
    ids: list[int] = []
    gaps, text = [], ""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(run)
            continue
        for part in run:
            given, lent = encode(text, True, not ids)
            ids += [*given, *[OPEN] * part["tokens"]]
            gaps.append(Gap(text, slice(len(ids) - part["tokens"], len(ids)), lent))
            text = ""
    ids += encode(text, False, False)[0]
    return Template((*ids, *closing), len(ids), tuple(gaps), text)


@dataclass(frozen=True)
class InfillTranscript:
    """As `Transcript`. Given text is never decoded, so no tokenizer can change it."""

    plain: Transcript  # reads each gap, which ends early at a stop token or string
    template: Template

    def has_stopped(self, canvas: Sequence[int]) -> bool:
        return False

    def answer(self, canvas: Sequence[int]) -> Passage:
        fills = self._fills(canvas, self.plain.answer)
        ids = [token for token in canvas[: self.template.size] if token != OPEN]
        return Passage(ids, self._join(fills), len(ids) == self.template.size, fills)

    def certain(self, canvas: Sequence[int]) -> Passage:
        """Up to the first gap that is not full."""
        fills = self._fills(canvas, self.plain.answer)
        for number, gap in enumerate(self.template.gaps):
            if OPEN in canvas[gap.at]:
                return Passage(list(canvas[: gap.at.start]), self._join(fills[:number]))
        return self.answer(canvas)

    def picture(self, canvas: Sequence[int]) -> Passage:
        ids = [self.plain.mask_id if t == OPEN else t for t in canvas[: self.template.size]]
        return Passage(ids, self._join(self._fills(canvas, self.plain.picture)))

    def _fills(self, canvas: Sequence[int], read: Callable[[Sequence[int]], Passage]) -> list[str]:
        return [read(canvas[gap.at]).text.removeprefix(gap.lent) for gap in self.template.gaps]

    def _join(self, fills: Sequence[str]) -> str:
        """Those fills, each between its given texts."""
        given = [*(gap.before for gap in self.template.gaps), self.template.after]
        return "".join(text + fill for text, fill in zip(given, [*fills, ""], strict=False))
