"""Infill lays a text with gaps out on a canvas, and reads the filled canvas back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from engine.canvas import OPEN, resized
from engine.messages import GapSize
from engine.text.detokenizer import Detokenizer, Passage

# (text, whether a gap follows it, whether it is the first part) -> (its tokens, the trailing space
# that they leave out)
EncodePart = Callable[[str, bool, bool], tuple[Sequence[int], str]]


@dataclass(frozen=True)
class Gap:
    before: str  # the given text since the last gap
    at: slice
    trailing_space: str  # a space or tab that ends `before`, left for the gap's first token
    is_unsized: bool = False  # if so, it has its maximum size until the worker chooses one
    is_cut: bool = False  # whether the fill needed more than that maximum


@dataclass(frozen=True)
class Template:
    ids: tuple[int, ...]  # OPEN in the gaps
    size: int  # the number of ids that are text; the rest are closing tokens for the model
    gaps: tuple[Gap, ...]
    after: str  # the given text after the last gap

    @property
    def given(self) -> int:
        return self.size - self.ids.count(OPEN)

    @property
    def unsized(self) -> tuple[range, ...]:
        return tuple(range(gap.at.start, gap.at.stop) for gap in self.gaps if gap.is_unsized)

    def resized(self, sizes: Sequence[GapSize]) -> Template:
        gaps = []
        removed = 0
        new_sizes = iter(sizes)
        for gap in self.gaps:
            start = gap.at.start - removed
            if gap.is_unsized:
                size = next(new_sizes)
                removed += gap.at.stop - gap.at.start - size.tokens
                gap = replace(gap, is_cut=size.is_cut)
            gaps.append(replace(gap, at=slice(start, gap.at.stop - removed), is_unsized=False))
        ids = resized(self.ids, self.unsized, [size.tokens for size in sizes])
        return Template(ids=ids, size=self.size - removed, gaps=tuple(gaps), after=self.after)


def lay_out(parts: Sequence[Any], encode: EncodePart, closing: Sequence[int] = ()) -> Template:
    ids: list[int] = []
    gaps = []
    text = ""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(run)
            continue
        for part in run:
            text_ids, trailing_space = encode(text, True, not ids)
            size = part.get("tokens") or part["max_tokens"]
            ids += [*text_ids, *[OPEN] * size]
            at = slice(len(ids) - size, len(ids))
            gaps.append(
                Gap(
                    before=text,
                    at=at,
                    trailing_space=trailing_space,
                    is_unsized="tokens" not in part,
                )
            )
            text = ""
    ids += encode(text, False, False)[0]
    return Template(ids=(*ids, *closing), size=len(ids), gaps=tuple(gaps), after=text)


class InfillTranscript:
    """The counterpart of `Transcript` for infill. The given text is never decoded or changed.

    A gap ends early at a stop token or a stop string, and the reply continues after it.
    """

    def __init__(self, detokenizer: Detokenizer, template: Template) -> None:
        self._detokenizer = detokenizer
        self._template = template
        self._given_texts = [*(gap.before for gap in template.gaps), template.after]
        self._streamed_gaps = 0
        self._streamed_tokens = 0
        self._unstreamed = self._given_texts[0]

    def has_stopped(self, canvas: Sequence[int], settled: int) -> bool:
        return False

    def next_appends(self, canvas: Sequence[int], settled: int) -> list[Passage]:
        """Return what is new since the last call, up to the first gap that is not fully settled."""
        gaps = self._template.gaps
        number = self._streamed_gaps
        text = self._unstreamed
        self._unstreamed = ""
        while number < len(gaps) and gaps[number].at.stop <= settled:
            text += (
                _fill(canvas, gaps[number], self._detokenizer.answer)
                + self._given_texts[number + 1]
            )
            number += 1
            self._streamed_gaps = number
        if not text:
            return []
        start = self._streamed_tokens
        self._streamed_tokens = gaps[number].at.start if number < len(gaps) else self._template.size
        return [Passage(list(canvas[start : self._streamed_tokens]), text)]

    def segments(self, canvas: Sequence[int], answer: Passage) -> None:
        return None

    def answer(self, canvas: Sequence[int], settled: int) -> Passage:
        """Read every gap as far as it is filled, since gaps do not fill from left to right."""
        fills = [_fill(canvas, gap, self._detokenizer.answer) for gap in self._template.gaps]
        ids = [token for token in canvas[: self._template.size] if token != OPEN]
        cut_gaps = (gap for gap in self._template.gaps if gap.is_cut)
        have_ended = all(self._detokenizer.answer(canvas[gap.at]).stopped for gap in cut_gaps)
        stopped = len(ids) == self._template.size and have_ended
        return Passage(ids, self._join(fills), stopped=stopped, fills=fills)

    def render_snapshot(self, canvas: Sequence[int]) -> Passage:
        ids = [self._detokenizer.mask_id if t == OPEN else t for t in canvas[: self._template.size]]
        fills = [
            _fill(canvas, gap, self._detokenizer.render_snapshot) for gap in self._template.gaps
        ]
        return Passage(ids, self._join(fills))

    def _join(self, fills: Sequence[str]) -> str:
        return "".join(
            text + fill for text, fill in zip(self._given_texts, [*fills, ""], strict=True)
        )


def _fill(canvas: Sequence[int], gap: Gap, read: Callable[[Sequence[int]], Passage]) -> str:
    return read(canvas[gap.at]).text.removeprefix(gap.trailing_space)
