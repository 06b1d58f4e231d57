"""Exact caching, for models in which no position sees a later block.

There the K/V of settled tokens never change. So they can outlive a request, serve another with
the same beginning, or be dropped and computed again, and the tokens stay the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from model.slots import SlotAllocator
from model.spans import Grid, Sampling, Span

STRETCH = 256  # tokens that a lane reserves ahead; after them it takes its turn in line again
PREFILL = 1024  # rows of a long prompt in one pass, so that other streams keep moving
_KEPT_TOKENS, _KEPT_PREFIXES = 16384, 64  # on a CPU, what is kept stays committed


class History:
    """A lane's growing sequence, and how much of it is in the pool."""

    def __init__(self, tokens: list[int], grid: Grid, limit: int) -> None:
        self.tokens, self.grid, self.limit = tokens, grid, limit
        self.settled = 0  # tokens that need not be run again once they are cached
        self.cached = self.reserved = 0
        self.reused: int | None = None  # tokens that were in the pool when it first ran

    @property
    def cache_tokens(self) -> int:
        return min(self.limit, len(self.tokens) + STRETCH)

    @property
    def is_outgrown(self) -> bool:
        return len(self.tokens) > self.reserved

    def span(
        self, slots: range | None, wanted: Sequence[int], sampling: Sampling, step: int
    ) -> Span:
        """All that is not cached, or the next piece of it if that is long."""
        stop = len(self.tokens)
        piece_end = self.grid.floor(self.cached + PREFILL)
        if slots and self.cached < piece_end < self.settled:
            stop, wanted = piece_end, [piece_end - 1]  # a pass must want something
        one_block = self.grid.floor(stop - 1) == self.cached
        return Span(
            self.tokens[self.cached : stop],
            self.cached,
            wanted,
            slots=slots and slots[:stop],
            keep=slots is not None and (self.cached < self.settled or self.grid.size == 1),
            grid=None if one_block else self.grid,
            sampling=sampling,
            step=step,
        )

    def is_piece(self, span: Span) -> bool:
        return span.stop < len(self.tokens)

    def ran(self, span: Span) -> None:
        if span.keep:
            self.cached = min(span.stop, self.settled)


@dataclass(frozen=True, eq=False)
class _Prefix:
    tokens: list[int]
    grid: Grid
    slots: range


class PrefixCache:
    """Gives out the pool's slots, and keeps histories in those that nobody needs."""

    def __init__(self, capacity: int, copy: Callable[[range, range], None]) -> None:
        self._slots, self._copy = SlotAllocator(capacity), copy
        self._kept: list[_Prefix] = []  # the least recently used first

    @property
    def used(self) -> int:
        return self._slots.used - self._kept_tokens()

    def reserve(self, count: int, history: History | None) -> range | None:
        """With a history, the slots begin with the longest part of it that was kept."""
        if self.used + count > self._slots.capacity:
            return None
        source, shared = self._longest(history) if history else (None, 0)
        if source:
            self._kept.append(self._kept.pop(self._kept.index(source)))
        while (slots := self._slots.reserve(count)) is None and self._kept:
            self._drop(self._kept[0])  # even the source: its K/V stay until the next pass
        if slots and history:
            if source and source.slots.start != slots.start:
                self._copy(source.slots[:shared], slots[:shared])
            history.cached, history.reserved = shared, count
            if history.reused is None:
                history.reused = shared
        return slots

    def release(self, slots: range, history: History | None) -> None:
        if not history or not history.cached:
            return self._slots.release(slots)
        new = _Prefix(history.tokens[: history.cached], history.grid, slots[: history.cached])
        self._slots.release(slots, keeping=history.cached)
        for old in list(self._kept):
            if old.grid == new.grid and old.tokens == new.tokens[: len(old.tokens)]:
                self._drop(old)
        while len(self._kept) >= _KEPT_PREFIXES or self._kept_tokens() > _KEPT_TOKENS:
            self._drop(self._kept[0])
        self._kept.append(new)

    def _longest(self, history: History) -> tuple[_Prefix | None, int]:
        wanted = history.tokens[: history.settled]
        best, longest = None, 0
        for prefix in (prefix for prefix in self._kept if prefix.grid == history.grid):
            differing = (
                n for n, (a, b) in enumerate(zip(prefix.tokens, wanted, strict=False)) if a != b
            )
            shared = history.grid.floor(next(differing, min(len(prefix.tokens), len(wanted))))
            if shared > longest:
                best, longest = prefix, shared
        return best, longest

    def _drop(self, prefix: _Prefix) -> None:
        self._kept.remove(prefix)
        self._slots.release(prefix.slots)

    def _kept_tokens(self) -> int:
        return sum(len(prefix.slots) for prefix in self._kept)
