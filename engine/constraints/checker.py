"""A checker tests whether a text is a valid prefix, and searches for ways to complete it."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from engine.constraints.context import Context, TooCostly
from engine.constraints.frames import WHITESPACE, Frames, Rest, step_all

# The work limit for one operation, which bounds how long other requests are stalled. Closing a long
# array visits each item, so the limit grows with the text.
_WORK_PER_OPERATION = 60_000
_WORK_PER_BYTE = 16
_CHUNK_BYTES = 16
WORK_PER_SEARCH = 400_000  # a search is many operations, with a pause after each


class Checker(NamedTuple):
    """The parser state after some text. It is immutable, so earlier states can be kept."""

    frames: Frames
    context: Context
    length: int = 0  # of the text, in bytes

    def feed(self, data: bytes) -> Checker | None:
        """Return the state after `data`, or None if no valid reply starts with that text."""
        context = self.context
        frames = self.frames
        index = 0
        with context.limited_to(self._max_work + _WORK_PER_BYTE * len(data)):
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
        """Feed a long text in chunks, each of which gets about one token's work limit."""
        checker: Checker | None = self
        for start in range(0, len(data), _CHUNK_BYTES):
            checker = checker and checker.feed(data[start : start + _CHUNK_BYTES])
        return checker

    @property
    def _max_work(self) -> int:
        return _WORK_PER_OPERATION + _WORK_PER_BYTE * self.length

    @property
    def is_complete(self) -> bool:
        """Whether the reply may end here."""
        with self.context.limited_to(self._max_work):
            return any(frame.is_complete for frame in self.frames)

    @property
    def is_free(self) -> bool:
        return all(frame.is_free for frame in self.frames)

    @property
    def is_over(self) -> bool:
        """Whether the text has run past the end of what was being parsed."""
        return isinstance(self.frames[0], Rest)

    @property
    def is_final(self) -> bool:
        """Whether the reply is complete, and only whitespace could follow."""
        others = (byte for byte in range(256) if byte not in WHITESPACE)
        return self.is_complete and not any(self.feed(bytes([byte])) for byte in others)

    def endings(self, max_work: int = WORK_PER_SEARCH) -> Iterator[bytes | None]:
        """Yield texts that complete the reply, and None wherever the caller may pause.

        This is a limited discrepancy search. It follows each frame's first suggestion that the
        checker accepts. If that leads nowhere, it allows one second choice, then two, and so on.
        """
        if self.is_complete:
            yield b""
        context = self.context
        work_limit = context.work + max_work + _WORK_PER_BYTE * self.length
        newest_first = itertools.count(0, -1)
        heap = [(0, next(newest_first), self, b"", self._suggestions())]
        while heap and context.work < work_limit:
            yield None
            detours, _, state, text, suggestions = heap[0]
            try:
                with context.limited_to(self._max_work):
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
            if after or not suggestion:  # an empty suggestion is `DETOUR`
                heapq.heapreplace(heap, (detours + 1, next(newest_first), state, text, suggestions))
            if after and is_complete:
                yield text + suggestion
            elif after:
                longer = text + suggestion
                entry = (detours, next(newest_first), after, longer, after._suggestions())
                heapq.heappush(heap, entry)

    def _suggestions(self) -> Iterator[bytes]:
        return (suggestion for frame in self.frames for suggestion in frame.suggestions())
