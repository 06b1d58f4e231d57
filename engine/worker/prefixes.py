"""The prefix cache: a radix tree that maps token prefixes to their KV cache pages.

If no position attends to a later block, the K/V of a whole block depend only on the tokens up to
its end. Any sequence that starts with those tokens can then share the same pages.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from model.spans import Grid


@dataclass(eq=False)
class RadixNode:
    """A run of whole blocks that continues the tokens of its ancestors."""

    grid: Grid
    parent: RadixNode | None = None
    start: int = 0  # the position of its first token
    tokens: list[int] = field(default_factory=list)
    pages: array[int] = field(default_factory=lambda: array("q"))
    ref_count: int = 0  # the number of page tables that use its pages
    children: dict[tuple[int, ...], RadixNode] = field(default_factory=dict)  # by their first block

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(self.tokens[: self.grid.ceiling(self.start + 1) - self.start])

    def path(self) -> Iterator[RadixNode]:
        """Yield this node and its ancestors, except the root, which has no pages."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[Grid, RadixNode] = {}  # one tree per grid, as K/V depend on the grid
        # Nodes with a ref count of zero, in LRU order. A child always comes before its parent.
        self._idle: OrderedDict[RadixNode, None] = OrderedDict()
        self.idle_pages = 0

    def root(self, grid: Grid) -> RadixNode:
        return self._roots.get(grid) or self._roots.setdefault(grid, RadixNode(grid))

    def match_prefix(self, node: RadixNode, tokens: list[int], stop: int) -> RadixNode:
        """Return the deepest node at or below `node` whose tokens all match `tokens[:stop]`."""
        grid = node.grid
        while (end := grid.ceiling(node.stop + 1)) <= stop:
            if not (child := node.children.get(tuple(tokens[node.stop : end]))):
                break
            matched = common_length(child.tokens, tokens[child.start : min(stop, child.stop)])
            if child.start + matched < child.stop:
                return self._split(child, grid.floor(child.start + matched))
            node = child
        return node

    def extend(self, parent: RadixNode, tokens: list[int], pages: array[int]) -> RadixNode:
        """Add an idle node under `parent`. Keep `parent` acquired until the new node is."""
        node = RadixNode(parent.grid, parent, start=parent.stop, tokens=tokens, pages=pages)
        parent.children[node.key] = node
        self._idle[node] = None
        self.idle_pages += len(pages)
        return node

    def acquire(self, leaf: RadixNode) -> None:
        for node in leaf.path():
            if not node.ref_count:
                self._idle.pop(node, None)
                self.idle_pages -= len(node.pages)
            node.ref_count += 1

    def release(self, leaf: RadixNode) -> None:
        for node in leaf.path():
            node.ref_count -= 1
            if not node.ref_count:
                self._idle[node] = None
                self.idle_pages += len(node.pages)

    def evict(self, count: int) -> array[int]:
        """Evict `count` idle pages, rounded up to whole blocks, from the ends of the LRU nodes."""
        pages = array("q")
        while len(pages) < count:
            node = next(iter(self._idle))
            kept = max(0, node.grid.floor(node.stop - (count - len(pages))) - node.start)
            if not kept and node.parent:
                del self._idle[node]
                del node.parent.children[node.key]
            pages = node.pages[kept:] + pages
            del node.tokens[kept:], node.pages[kept:]
        self.idle_pages -= len(pages)
        return pages

    def _split(self, lower: RadixNode, position: int) -> RadixNode:
        """Split a node at `position` and return the new upper half.

        `lower` stays the lower half, so tables that end in it remain valid.
        """
        assert lower.parent
        count = position - lower.start
        key = lower.key
        upper = RadixNode(
            grid=lower.grid,
            parent=lower.parent,
            start=lower.start,
            tokens=lower.tokens[:count],
            pages=lower.pages[:count],
            ref_count=lower.ref_count,
        )
        lower.parent.children[key] = upper
        del lower.tokens[:count], lower.pages[:count]
        lower.parent = upper
        lower.start = position
        upper.children[lower.key] = lower
        if not upper.ref_count:  # keep idle ancestors after their children in LRU order
            for node in upper.path():
                if not node.ref_count:
                    self._idle[node] = None
                    self._idle.move_to_end(node)
        return upper


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    if left == right:
        return len(left)
    differing = (n for n, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))
