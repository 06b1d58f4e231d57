"""Allocate KV cache pages, one per token. This module does not import torch.

A page is either free, private to one page table, or in the prefix tree, where any number of tables
may share it.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.worker.prefixes import PrefixTree, RadixNode
from engine.worker.windows import Window, WindowManager
from model.spans import FIRST_PAGE, Grid

# Waiting for another request's prefill is worthwhile if it saves at least this many tokens.
_MIN_TOKENS_TO_WAIT_FOR = 64


@dataclass(eq=False)
class PageTable:
    """One sequence's pages, by position. Both its lane and the page manager write to it."""

    tokens: list[int]
    grid: Grid | None = None  # if None, the K/V are never final, so they are never shared
    settled: int = 0  # leading positions that need no further pass once they are cached
    cached: int = 0  # leading positions whose final K/V are in the pages
    pages: array[int] = field(default_factory=lambda: array("q"))
    leaf: RadixNode | None = None  # its pages up to this node's end belong to the prefix tree
    reused: int | None = None  # length of the prefix cache hit at its first allocation
    window: Window = field(default_factory=Window)  # empty without sliding-window layers
    is_rewound: bool = False  # whether final K/V have been dropped since its last pass
    images: Sequence[range] = ()  # the positions of each image, whose K/V take one pass together

    @property
    def shared(self) -> int:
        return self.leaf.stop if self.leaf else 0

    def outside_images(self, position: int) -> int:
        """Return `position`, or the start of the image that a cut there would split."""
        return next((image.start for image in self.images if position in image), position)

    def drop_unsettled(self) -> None:
        """Drop the cached K/V from `settled` on, after a rewind has lowered it."""
        if self.cached > self.settled:
            self.cached = self.settled
            self.is_rewound = True


class PageManager:
    def __init__(
        self, capacity: int, max_idle: int | None = None, windows: WindowManager | None = None
    ) -> None:
        """Once more than `max_idle` cached pages are idle, evict them before using new pages."""
        self.capacity = capacity
        self._windows = windows
        self._max_idle = capacity if max_idle is None else max_idle
        self._tree = PrefixTree()
        self._free = array("q")  # a stack: pages are allocated from the end
        self._touched = 0  # number of pages that have ever been allocated
        self._prefilling: dict[PageTable, int] = {}  # values are where each prefill ends

    @property
    def used(self) -> int:
        """The number of pages that tables hold. A shared page counts once."""
        return self._touched - len(self._free) - self._tree.idle_pages

    def should_wait_for_prefix(self, table: PageTable) -> bool:
        """Return whether another table is prefilling a shared prefix that is worth waiting for."""
        if not table.grid or table.pages or not self._prefilling:
            return False
        found = self._tree.match_prefix(
            self._tree.root(table.grid), table.tokens, table.settled
        ).stop
        stop = table.grid.ceiling(found + _MIN_TOKENS_TO_WAIT_FOR)
        return any(
            other.grid == table.grid
            and other.cached < stop <= min(goal, table.settled)
            and other.tokens[:stop] == table.tokens[:stop]
            for other, goal in self._prefilling.items()
        )

    def reserve(self, table: PageTable, count: int) -> bool:
        """Grow the table to `count` pages. On failure, return False and evict nothing.

        An empty table starts with the longest cached prefix of its tokens.
        """
        if count <= len(table.pages):
            return True
        leaf = None
        found = len(table.pages)
        if table.grid and not table.pages:
            leaf = self._longest_prefix(table, table.grid)
            found = sum(len(node.pages) for node in leaf.path() if node.ref_count)
        if count - found > self.capacity - self.used:
            return False
        if self._windows and not self._windows.claim(table.window, count):
            return False
        if leaf:
            self._adopt(table, leaf)
            table.cached = leaf.stop
            table.reused = leaf.stop if table.reused is None else table.reused
            self._prefilling[table] = table.settled
            if self._windows:
                self._windows.adopt(table.window, table.pages)
        table.pages += self._allocate(count - len(table.pages))
        if self._windows:
            self._windows.slide(table.window, table.pages, table.cached)
        return True

    def ran(self, table: PageTable) -> None:
        """Update a table after a pass. New prompt K/V go into the prefix cache immediately."""
        # A rewound table must start over if it would overwrite shared pages, or if the sliding
        # window may have released pages that it needs again.
        if table.is_rewound and (table.cached < table.shared or self._windows):
            self.release(table)
        table.is_rewound = False
        if table in self._prefilling:
            self._share(table)
            if table.cached >= self._prefilling[table]:
                del self._prefilling[table]
        if self._windows and table.pages:
            self._windows.slide(table.window, table.pages, table.cached)

    def release(self, table: PageTable) -> None:
        """Release the table's pages. Its cached prefix stays in the tree until it is evicted."""
        self._share(table)
        self._prefilling.pop(table, None)
        if self._windows:
            self._windows.release(table.window, table.pages, table.cached)
        self._free += table.pages[table.shared :]
        if table.leaf:
            self._tree.release(table.leaf)
        table.pages = array("q")
        table.leaf = None
        table.cached = 0

    def _longest_prefix(self, table: PageTable, grid: Grid) -> RadixNode:
        root = self._tree.root(grid)
        leaf = self._tree.match_prefix(root, table.tokens, table.settled)
        if not self._windows:  # then there are no images either
            return leaf
        pages = [page for node in reversed(list(leaf.path())) for page in node.pages]
        stop = self._windows.reusable(pages)
        while (cut := table.outside_images(stop)) < stop:
            stop = self._windows.reusable(pages[:cut])
        return self._tree.match_prefix(root, table.tokens, stop)

    def _share(self, table: PageTable) -> None:
        if not table.leaf or table.cached <= table.shared:
            return
        leaf = self._tree.match_prefix(table.leaf, table.tokens, table.cached)
        if leaf is not table.leaf:  # another table cached the same tokens, so free our copy
            self._free += table.pages[table.shared : leaf.stop]
            self._adopt(table, leaf)
        if leaf.stop < table.cached:
            private = slice(leaf.stop, table.cached)
            self._adopt(table, self._tree.extend(leaf, table.tokens[private], table.pages[private]))

    def _adopt(self, table: PageTable, leaf: RadixNode) -> None:
        """Point the start of the table at the tree's pages from the root down to `leaf`."""
        self._tree.acquire(leaf)
        for node in reversed([node for node in leaf.path() if node.stop > table.shared]):
            table.pages[node.start : node.stop] = node.pages
        if table.leaf:
            self._tree.release(table.leaf)
        table.leaf = leaf

    def _allocate(self, count: int) -> array[int]:
        shortfall = count - len(self._free)
        untouched = self.capacity - self._touched
        if shortfall > 0:
            surplus = min(shortfall, self._tree.idle_pages - self._max_idle)
            self._free += self._tree.evict(max(shortfall - untouched, surplus))
            first = FIRST_PAGE + self._touched
            fresh = max(0, count - len(self._free))
            self._free.extend(range(first, first + fresh))
            self._touched += fresh
        remaining = len(self._free) - count
        pages = self._free[remaining:]
        del self._free[remaining:]
        if self._windows:
            self._windows.forget(pages)
        return pages
