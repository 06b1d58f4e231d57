"""The page manager hands out the pages of the K/V cache, one for each token. It is free of torch.

A page is free, or one table's own, or in the prefix tree, where any number of tables may hold it.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from engine.worker.prefixes import Node, PrefixTree
from engine.worker.windows import Window, WindowManager
from model.spans import FIRST_PAGE, Grid

_WORTH_WAITING = 64  # tokens that a request would otherwise compute beside another


@dataclass(eq=False)
class PageTable:
    """A page table has one sequence's pages by position. Its lane and the manager both write it."""

    tokens: list[int]
    grid: Grid | None = None  # with none, K/V are never final, and so never shared
    settled: int = 0  # leading positions that need no further pass once they are cached
    cached: int = 0  # leading positions whose final K/V are in the pages
    pages: array[int] = field(default_factory=lambda: array("q"))
    leaf: Node | None = None  # its pages up to this node's end belong to the prefix tree
    reused: int | None = None  # positions that it found cached when it first got pages
    window: Window = field(default_factory=Window)  # empty unless the model has one
    is_rewound: bool = False  # whether K/V that were final have been dropped since its last pass

    @property
    def shared(self) -> int:
        return self.leaf.stop if self.leaf else 0

    def drop_unsettled(self) -> None:
        """After `settled` has gone back, drop the K/V from there on."""
        if self.cached > self.settled:
            self.cached = self.settled
            self.is_rewound = True


class PageManager:
    def __init__(
        self, capacity: int, most_idle: int | None = None, windows: WindowManager | None = None
    ) -> None:
        """Beyond `most_idle` pages of ended requests, those are reused before untouched ones."""
        self.capacity, self._windows = capacity, windows
        self._most_idle = capacity if most_idle is None else most_idle
        self._tree = PrefixTree()
        self._free = array("q")  # the next to be handed out are last
        self._touched = 0  # pages that have ever been handed out
        self._prefilling: dict[PageTable, int] = {}  # with the position that each is to reach

    @property
    def used(self) -> int:
        """This many pages are held by tables. A shared page counts once."""
        return self._touched - len(self._free) - self._tree.idle_pages

    def is_coming(self, table: PageTable) -> bool:
        """Say whether another table is now computing much of what this one would have to."""
        if not table.grid or table.pages or not self._prefilling:
            return False
        found = self._tree.descend(self._tree.root(table.grid), table.tokens, table.settled).stop
        stop = table.grid.ceiling(found + _WORTH_WAITING)
        return any(
            other.grid == table.grid
            and other.cached < stop <= min(goal, table.settled)
            and other.tokens[:stop] == table.tokens[:stop]
            for other, goal in self._prefilling.items()
        )

    def reserve(self, table: PageTable, count: int) -> bool:
        """Grow the table to `count` pages, or else change nothing and evict nothing.

        An empty table begins with the longest prefix of its tokens that is cached.
        """
        if count <= len(table.pages):
            return True
        leaf, found = None, len(table.pages)
        if table.grid and not table.pages:
            leaf = self._longest_prefix(table, table.grid)
            found = sum(len(node.pages) for node in leaf.path() if node.holders)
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
        table.pages += self._take(count - len(table.pages))
        if self._windows:
            self._windows.slide(table.window, table.pages, table.cached)
        return True

    def ran(self, table: PageTable) -> None:
        """After a pass over its prompt, a table's new K/V are offered to others at once."""
        # Shared pages must not be written again, and a window has let go of what it now needs.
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
        """Empty the table. What it had cached stays in the tree until the room is needed."""
        self._share(table)
        self._prefilling.pop(table, None)
        if self._windows:
            self._windows.release(table.window, table.pages, table.cached)
        self._free += table.pages[table.shared :]
        if table.leaf:
            self._tree.let_go(table.leaf)
        table.pages, table.leaf, table.cached = array("q"), None, 0

    def _longest_prefix(self, table: PageTable, grid: Grid) -> Node:
        root = self._tree.root(grid)
        leaf = self._tree.descend(root, table.tokens, table.settled)
        if not self._windows:
            return leaf
        pages = [page for node in reversed(list(leaf.path())) for page in node.pages]
        return self._tree.descend(root, table.tokens, self._windows.reusable(pages))

    def _share(self, table: PageTable) -> None:
        if not table.leaf or table.cached <= table.shared:
            return
        leaf = self._tree.descend(table.leaf, table.tokens, table.cached)
        if leaf is not table.leaf:  # another table has computed the same, so one copy goes
            self._free += table.pages[table.shared : leaf.stop]
            self._adopt(table, leaf)
        if leaf.stop < table.cached:
            own = slice(leaf.stop, table.cached)
            self._adopt(table, self._tree.extend(leaf, table.tokens[own], table.pages[own]))

    def _adopt(self, table: PageTable, leaf: Node) -> None:
        """Make the table begin with the pages down to `leaf`."""
        self._tree.hold(leaf)
        for node in reversed([node for node in leaf.path() if node.stop > table.shared]):
            table.pages[node.start : node.stop] = node.pages
        if table.leaf:
            self._tree.let_go(table.leaf)
        table.leaf = leaf

    def _take(self, count: int) -> array[int]:
        lacking, untouched = count - len(self._free), self.capacity - self._touched
        if lacking > 0:
            surplus = min(lacking, self._tree.idle_pages - self._most_idle)
            self._free += self._tree.evict(max(lacking - untouched, surplus))
            first, fresh = FIRST_PAGE + self._touched, max(0, count - len(self._free))
            self._free.extend(range(first, first + fresh))
            self._touched += fresh
        rest = len(self._free) - count
        pages = self._free[rest:]
        del self._free[rest:]
        if self._windows:
            self._windows.forget(pages)
        return pages
