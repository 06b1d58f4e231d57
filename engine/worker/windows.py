"""Allocate pages for sliding-window layers. A table holds only the pages inside its window.

A window page that has left every table's window stays cached until it is evicted, keyed by the
ordinary (full-attention) page of the same token. A cached prefix can be reused up to any position
whose window is still cached.
"""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from model.spans import BLANK_PAGE, FIRST_PAGE, PREFILL_CHUNK


@dataclass(eq=False)
class Window:
    """One table's pages in the sliding-window layers, by position."""

    pages: array[int] = field(default_factory=lambda: array("q"))  # blank before `first`
    first: int = 0
    offered: int = 0  # leading positions that are published for other tables to reuse
    claim: int = 0  # pages reserved for it: the most that it can hold at once


class WindowManager:
    def __init__(self, capacity: int, size: int, ahead: int = PREFILL_CHUNK) -> None:
        """A row attends to the `size - 1` positions before it. A pass stores up to `ahead` rows."""
        self._capacity = capacity
        self._behind = size - 1
        self._ahead = ahead
        self._claimed = 0
        self._touched = 0  # number of pages that have ever been allocated
        self._ref_counts = Counter[int]()
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # in LRU order
        self._by_page: dict[int, int] = {}  # ordinary page -> window page of the same token
        self._page_of: dict[int, int] = {}  # window page -> ordinary page

    def claim(self, window: Window, positions: int) -> bool:
        """Reserve enough capacity that a table of length `positions` can always get its pages."""
        extra = min(positions, self._behind + self._ahead) - window.claim
        if self._claimed + extra > self._capacity:
            return False
        window.claim += extra
        self._claimed += extra
        return True

    def reusable(self, prefix: Sequence[int]) -> int:
        """Return how many of the ordinary pages in `prefix` can be reused.

        That is the longest length at which the whole window is still cached.
        """
        stop = len(prefix)
        for position in reversed(range(stop)):
            if position < stop - self._behind:
                break
            if prefix[position] not in self._by_page:
                stop = position
        return stop

    def adopt(self, window: Window, prefix: Sequence[int]) -> None:
        """Fill an empty window with the cached pages at the end of a `reusable` prefix."""
        window.first = max(0, len(prefix) - self._behind)
        window.offered = len(prefix)
        window.pages = array("q", [BLANK_PAGE]) * window.first
        for page in prefix[window.first :]:
            window_page = self._by_page[page]
            self._idle.pop(window_page, None)
            self._ref_counts[window_page] += 1
            window.pages.append(window_page)

    def slide(self, window: Window, pages: Sequence[int], cached: int) -> None:
        """Hold exactly the pages that a pass starting at `cached` can read or write."""
        self._publish(window, pages, cached)
        self._release_before(window, max(0, cached - self._behind))
        for _ in range(len(window.pages), min(len(pages), cached + self._ahead)):
            window_page = self._allocate()
            window.pages.append(window_page)
            self._ref_counts[window_page] = 1

    def release(self, window: Window, pages: Sequence[int], cached: int) -> None:
        self._publish(window, pages, cached)
        self._release_before(window, len(window.pages))
        self._claimed -= window.claim
        window.pages = array("q")
        window.first = 0
        window.offered = 0
        window.claim = 0

    def forget(self, pages: Iterable[int]) -> None:
        """Invalidate the window pages of ordinary pages that are being reused for other tokens."""
        for page in pages:
            if (window_page := self._by_page.pop(page, None)) is not None:
                del self._page_of[window_page]
                if window_page in self._idle:
                    del self._idle[window_page]
                    self._free.append(window_page)

    def _publish(self, window: Window, pages: Sequence[int], cached: int) -> None:
        for position in range(window.offered, cached):
            page = pages[position]
            window_page = window.pages[position]
            if self._by_page.setdefault(page, window_page) == window_page:
                self._page_of[window_page] = page
        window.offered = max(window.offered, cached)

    def _release_before(self, window: Window, stop: int) -> None:
        for position in range(window.first, stop):
            window_page = window.pages[position]
            window.pages[position] = BLANK_PAGE
            self._ref_counts[window_page] -= 1
            if self._ref_counts[window_page]:
                continue
            if window_page in self._page_of:
                self._idle[window_page] = None
            else:
                self._free.append(window_page)
        window.first = max(window.first, stop)

    def _allocate(self) -> int:
        if not self._free and self._touched < self._capacity:
            self._free.append(FIRST_PAGE + self._touched)
            self._touched += 1
        if not self._free:
            oldest = next(iter(self._idle))
            self.forget([self._page_of[oldest]])
        return self._free.pop()
