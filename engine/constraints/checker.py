"""A checker says whether a text can go on in some way, and searches for ways to end it."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from engine.constraints.context import Context, TooCostly
from engine.constraints.frames import WHITESPACE, Frames, Rest, step_all

# No operation may take more work than this, which bounds how long other requests wait for it.
# Closing a long array visits each item, so the limit grows with the text.
_WORK_FOR_AN_OPERATION = 60_000
_WORK_FOR_A_BYTE = 16
_BYTES_AT_ONCE = 16
WORK_FOR_A_SEARCH = 400_000  # which is many operations, with a pause after each


class Checker(NamedTuple):
    """This is the state after some text. It is a value, so earlier states can be kept."""

    frames: Frames
    context: Context
    length: int = 0  # of the text, in bytes

    def feed(self, data: bytes) -> Checker | None:
        """Return the state after more text, or None if no valid reply begins so."""
        context = self.context
        frames = self.frames
        index = 0
        with context.limited_to(self._most_work + _WORK_FOR_A_BYTE * len(data)):
            while frames and index < len(data):
                if len(frames) == 1:
                    frame, index = frames[0].skim(data, index)
                    frames = (frame,)
                    if index == len(data):
                        break
                context.spend(2 * len(frames))
                context.position = self.length + index
                frames = step_all(frames, data[index])
                index += 1
        return Checker(frames, context, self.length + len(data)) if frames else None

    def feed_all(self, data: bytes) -> Checker | None:
        """Feed a text of many tokens, with about the limit on work that each of them had."""
        checker: Checker | None = self
        for start in range(0, len(data), _BYTES_AT_ONCE):
            checker = checker and checker.feed(data[start : start + _BYTES_AT_ONCE])
        return checker

    @property
    def _most_work(self) -> int:
        return _WORK_FOR_AN_OPERATION + _WORK_FOR_A_BYTE * self.length

    @property
    def is_complete(self) -> bool:
        """Whether the reply may end here."""
        with self.context.limited_to(self._most_work):
            return any(frame.is_complete for frame in self.frames)

    @property
    def is_free(self) -> bool:
        return all(frame.is_free for frame in self.frames)

    @property
    def is_over(self) -> bool:
        """Whether the text has gone past the end of what was being read."""
        return isinstance(self.frames[0], Rest)

    @property
    def is_final(self) -> bool:
        """Whether the reply is complete, and nothing but white space could follow."""
        others = (byte for byte in range(256) if byte not in WHITESPACE)
        return self.is_complete and not any(self.feed(bytes([byte])) for byte in others)

    def endings(self, most_work: int = WORK_FOR_A_SEARCH) -> Iterator[bytes | None]:
        """Yield texts that complete the reply. None is a point at which the caller may pause.

        The search takes each frame's first suggestion that the checker accepts. If that leads
        nowhere it allows one second choice, then two, and so on (limited discrepancy search).
        """
        if self.is_complete:
            yield b""
        context = self.context
        stop = context.work + most_work + _WORK_FOR_A_BYTE * self.length
        newest_first = itertools.count(0, -1)
        heap = [(0, next(newest_first), self, b"", self._suggestions())]
        while heap and context.work < stop:
            yield None
            detours, _, state, text, suggestions = heap[0]
            try:
                with context.limited_to(self._most_work):
                    context.spend(4)
                    suggestion = next(suggestions, None)
                after = state.feed(suggestion) if suggestion else None
                is_complete = after and after.is_complete
            except TooCostly:
                context.problem = "it is too costly to check"
                suggestion = None
            if suggestion is None:
                heapq.heappop(heap)
                continue
            if after or not suggestion:  # an empty one marks a detour
                heapq.heapreplace(heap, (detours + 1, next(newest_first), state, text, suggestions))
            if after and is_complete:
                yield text + suggestion
            elif after:
                onward = after, text + suggestion, after._suggestions()
                heapq.heappush(heap, (detours, next(newest_first), *onward))

    def _suggestions(self) -> Iterator[bytes]:
        return (each for frame in self.frames for each in frame.suggestions())
