"""Layers with a window have pages of their own, of which a table holds only those that it sees.

A window page that has left every table's window is kept, under the ordinary page of the same token,
until the room is needed. A cached prefix can be reused up to any point whose window is still kept.
"""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from model.spans import BLANK_PAGE, FIRST_PAGE, PREFILL


@dataclass(eq=False)
class Window:
    """A window is one table's pages in those layers, by position."""

    pages: array[int] = field(default_factory=lambda: array("q"))  # blank before `first`
    first: int = 0
    offered: int = 0  # leading positions that other tables can find
    claim: int = 0  # the most pages that it can come to hold


class WindowManager:
    def __init__(self, capacity: int, size: int, ahead: int = PREFILL) -> None:
        """A row sees `size - 1` positions before it, and a pass stores at most `ahead` rows."""
        self._capacity, self._behind, self._ahead = capacity, size - 1, ahead
        self._claimed = self._touched = 0
        self._holders = Counter[int]()
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the oldest first
        self._by_page: dict[int, int] = {}  # the window page that has an ordinary page's token
        self._page_of: dict[int, int] = {}  # and the reverse

    def claim(self, window: Window, positions: int) -> bool:
        """Make sure that a table of that length will always find the pages that it needs."""
        more = min(positions, self._behind + self._ahead) - window.claim
        if self._claimed + more > self._capacity:
            return False
        window.claim, self._claimed = window.claim + more, self._claimed + more
        return True

    def reusable(self, prefix: Sequence[int]) -> int:
        """Give the length of the longest start of those ordinary pages whose window is kept."""
        stop = len(prefix)
        for position in reversed(range(stop)):
            if position < stop - self._behind:
                break
            if prefix[position] not in self._by_page:
                stop = position
        return stop

    def adopt(self, window: Window, prefix: Sequence[int]) -> None:
        """Give an empty window what lies before the end of a prefix that is `reusable`."""
        window.first, window.offered = max(0, len(prefix) - self._behind), len(prefix)
        window.pages = array("q", [BLANK_PAGE]) * window.first
        for own in map(self._by_page.__getitem__, prefix[window.first :]):
            self._idle.pop(own, None)
            self._holders[own] += 1
            window.pages.append(own)

    def slide(self, window: Window, pages: Sequence[int], cached: int) -> None:
        """Hold what a pass from `cached` on can read or write, and no more."""
        self._offer(window, pages, cached)
        self._let_go(window, max(0, cached - self._behind))
        for _ in range(len(window.pages), min(len(pages), cached + self._ahead)):
            window.pages.append(own := self._take())
            self._holders[own] = 1

    def release(self, window: Window, pages: Sequence[int], cached: int) -> None:
        self._offer(window, pages, cached)
        self._let_go(window, len(window.pages))
        self._claimed -= window.claim
        window.pages, window.first, window.offered, window.claim = array("q"), 0, 0, 0

    def forget(self, pages: Iterable[int]) -> None:
        """Note that those ordinary pages are to hold other tokens."""
        for page in pages:
            if (own := self._by_page.pop(page, None)) is not None:
                del self._page_of[own]
                if own in self._idle:
                    del self._idle[own]
                    self._free.append(own)

    def _offer(self, window: Window, pages: Sequence[int], cached: int) -> None:
        for position in range(window.offered, cached):
            page, own = pages[position], window.pages[position]
            if self._by_page.setdefault(page, own) == own:
                self._page_of[own] = page
        window.offered = max(window.offered, cached)

    def _let_go(self, window: Window, stop: int) -> None:
        for position in range(window.first, stop):
            own, window.pages[position] = window.pages[position], BLANK_PAGE
            self._holders[own] -= 1
            if self._holders[own]:
                continue
            if own in self._page_of:
                self._idle[own] = None
            else:
                self._free.append(own)
        window.first = max(window.first, stop)

    def _take(self) -> int:
        if not self._free and self._touched < self._capacity:
            self._free.append(FIRST_PAGE + self._touched)
            self._touched += 1
        if not self._free:
            self.forget([self._page_of[next(iter(self._idle))]])
        return self._free.pop()
