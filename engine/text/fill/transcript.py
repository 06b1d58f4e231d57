"""Read a fill as it settles. It is streamed by lines, since a line may turn out to be an echo."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from engine.text.detokenizer import REPLACEMENT_CHARACTER, Detokenizer, Passage
from engine.text.fill.ending import Ending


class FillTranscript:
    """The counterpart of `Transcript` for a fill, which is short enough to decode again."""

    def __init__(self, detokenizer: Detokenizer, ending: Ending) -> None:
        # The model writes "\n" whatever the file's line ending, which a stop string may spell.
        self._stops = {s.replace(ending.newline, "\n"): s for s in detokenizer.stop_strings}
        self._detokenizer = replace(detokenizer, stop_strings=tuple(self._stops))
        # An editor's stop strings apply to the fill, and not to the white space that it lent.
        self._without_stops = replace(detokenizer, stop_strings=())
        self._ending = ending
        self._deadline: float | None = None
        self._is_late = False
        self._streamed = Passage([], "")

    def has_stopped(self, canvas: Sequence[int], settled: int) -> bool:
        now = time.monotonic()
        self._deadline = self._deadline or now + (self._ending.seconds or math.inf)
        self._is_late = now > self._deadline
        has_ended = self._read(canvas[:settled], is_final=False)[1] is not None
        self._is_late &= has_ended  # a fill that the model goes on to complete is not cut
        return has_ended

    def next_appends(self, canvas: Sequence[int], settled: int) -> list[Passage]:
        """Return the new lines that are complete, without the white space that ends them."""
        text = self._read(canvas[:settled], is_final=False)[0]
        lines = self._detokenizer.trim_partial_suffix(text.rpartition("\n")[0]).rstrip()
        sent = self._streamed
        if len(text := self._ending.with_newlines(lines)) <= len(sent.text):
            return []
        self._streamed = Passage(self._tokens_of(lines, canvas[:settled]), text)
        return [Passage(self._streamed.ids[len(sent.ids) :], text[len(sent.text) :])]

    def segments(self, canvas: Sequence[int], answer: Passage) -> None:
        return None

    def answer(self, canvas: Sequence[int], settled: int) -> Passage:
        written = self._without_stops.answer(canvas[:settled])
        text, reason, stop_string = self._read(written.ids, is_final=True)
        ids = self._tokens_of(text, written.ids) if reason else written.ids
        stopped = reason == "stop" if reason else written.stopped
        if not stopped:  # the limit may have cut a character, which no editor should insert
            text = text.rstrip(REPLACEMENT_CHARACTER)
        return Passage(ids, self._ending.with_newlines(text), stopped, stop_string=stop_string)

    def render_snapshot(self, canvas: Sequence[int]) -> Passage:
        shown = self._without_stops.render_snapshot(canvas)
        return replace(shown, text=self._ending.read(shown.text, is_final=False)[0])

    def _read(self, ids: Sequence[int], is_final: bool) -> tuple[str, str | None, str | None]:
        """Return the fill, its finish reason if the text shows one, and any stop string."""
        written = self._without_stops.answer(ids).text
        text, reason = self._ending.read(written, is_final, self._is_late)
        if found := self._detokenizer.first_stop(text):
            end, start = found
            return text[:start], "stop", self._stops[text[start:end]]
        return text, reason, None

    def _tokens_of(self, text: str, ids: Sequence[int]) -> list[int]:
        """Return the fewest leading tokens that cover the text."""

        def covers(count: int) -> bool:
            return self._ending.without_lent(self._detokenizer.decode(ids[:count])).startswith(text)

        return list(ids[: bisect.bisect_left(range(len(ids)), True, key=covers)])
