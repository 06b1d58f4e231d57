"""The prefix tree finds the pages that already hold the start of a sequence.

In a model in which no position sees a later block, the K/V of a whole block depend only on the
tokens up to its end. So any sequence that begins with those tokens can use the same pages.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from model.spans import Grid


@dataclass(eq=False)
class Node:
    """A node is a run of whole blocks, which follows the runs of the nodes above it."""

    grid: Grid
    parent: Node | None = None
    start: int = 0  # the position of its first token
    tokens: list[int] = field(default_factory=list)
    pages: array[int] = field(default_factory=lambda: array("q"))
    holders: int = 0  # the page tables that have its pages
    children: dict[tuple[int, ...], Node] = field(default_factory=dict)  # by their first block

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(self.tokens[: self.grid.ceiling(self.start + 1) - self.start])

    def path(self) -> Iterator[Node]:
        """Give this node and those above it, but for the root, which has no pages."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[Grid, Node] = {}  # other blocks give other K/V
        # The nodes that nobody holds, the oldest first. Each comes before its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.idle_pages = 0

    def root(self, grid: Grid) -> Node:
        return self._roots.get(grid) or self._roots.setdefault(grid, Node(grid))

    def descend(self, node: Node, tokens: list[int], stop: int) -> Node:
        """Give the deepest node from `node` on whose tokens all match `tokens[:stop]`."""
        grid = node.grid
        while (end := grid.ceiling(node.stop + 1)) <= stop:
            if not (child := node.children.get(tuple(tokens[node.stop : end]))):
                break
            same = common_length(child.tokens, tokens[child.start : min(stop, child.stop)])
            if child.start + same < child.stop:
                return self._split(child, grid.floor(child.start + same))
            node = child
        return node

    def extend(self, parent: Node, tokens: list[int], pages: array[int]) -> Node:
        """Add an idle node under `parent`, which must be held until the new one is."""
        node = Node(parent.grid, parent, parent.stop, tokens, pages)
        parent.children[node.key] = node
        self._idle[node] = None
        self.idle_pages += len(pages)
        return node

    def hold(self, leaf: Node) -> None:
        for node in leaf.path():
            if not node.holders:
                self._idle.pop(node, None)
                self.idle_pages -= len(node.pages)
            node.holders += 1

    def let_go(self, leaf: Node) -> None:
        for node in leaf.path():
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
                self.idle_pages += len(node.pages)

    def evict(self, count: int) -> array[int]:
        """Take `count` idle pages, or the few more that fill a block, from the oldest ends."""
        pages = array("q")
        while len(pages) < count:
            node = next(iter(self._idle))
            kept = max(0, node.grid.floor(node.stop - (count - len(pages))) - node.start)
            if not kept and node.parent:
                del self._idle[node], node.parent.children[node.key]
            pages = node.pages[kept:] + pages
            del node.tokens[kept:], node.pages[kept:]
        self.idle_pages -= len(pages)
        return pages

    def _split(self, lower: Node, position: int) -> Node:
        """Give a new node for what is before `position`. Tables still end in the lower one."""
        assert lower.parent
        count, key = position - lower.start, lower.key
        before = lower.tokens[:count], lower.pages[:count]
        upper = Node(lower.grid, lower.parent, lower.start, *before, lower.holders)
        lower.parent.children[key] = upper
        del lower.tokens[:count], lower.pages[:count]
        lower.parent, lower.start = upper, position
        upper.children[lower.key] = lower
        if not upper.holders:  # its idle ancestors must stay behind it
            for node in upper.path():
                if not node.holders:
                    self._idle[node] = None
                    self._idle.move_to_end(node)
        return upper


def common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    if ours == theirs:
        return len(ours)
    differing = (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))
