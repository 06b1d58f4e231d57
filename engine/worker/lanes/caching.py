"""A cache policy says which part of a lane's canvas a pass runs, and whether its K/V are kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from engine.worker.lanes.base import Cache
from engine.worker.pages import PageTable
from model.spans import PREFILL, Grid

STRETCH = 256  # tokens that a lane reserves ahead; after them it takes its turn in line again


class Part(NamedTuple):
    """A part of the canvas has the fields of `Span` that concern the cache."""

    start: int
    stop: int
    pages: Sequence[int] | None = None
    keep: bool = False
    grid: Grid | None = None


class CachePolicy(Cache, Protocol):
    """The lane's canvas is `table.tokens`."""

    def begin_block(self, block: range, is_led: bool) -> None:
        """If the block `is_led`, the row before it must be run for its logits."""

    def part(self) -> Part:
        """Give what the next pass runs. A part that ends before the block only fills the cache."""

    def ran(self, stop: int) -> None:
        """Note that the part which ends at `stop` has run."""


class NoCache:
    """Every step runs the whole canvas."""

    needed, at_boundary = 0, True

    def __init__(self, canvas: list[int], grid: Grid | None = None) -> None:
        self.table, self.grid = PageTable(canvas), grid

    def begin_block(self, block: range, is_led: bool) -> None:
        pass

    def part(self) -> Part:
        return Part(0, len(self.table.tokens), grid=self.grid)

    def ran(self, stop: int) -> None:
        pass


class ApproximateCache:
    """These are Fast-dLLM's caches, for models in which every position sees the masks.

    A block's first step runs and keeps the whole canvas. Its later steps run the block alone
    (`dual`), or the block and all after it. With guidance, its twin has a second copy of the pages.
    """

    def __init__(self, canvas: list[int], dual: bool, copies: int = 1) -> None:
        self.table, self.dual, self.copies = PageTable(canvas), dual, copies
        self.block, self.at_boundary = range(0), True

    @property
    def needed(self) -> int:
        return self.copies * len(self.table.tokens)

    def begin_block(self, block: range, is_led: bool) -> None:
        self.block, self.at_boundary = block, True

    def part(self) -> Part:
        length = len(self.table.tokens)
        pages = self.table.pages[:length]
        if self.at_boundary:
            return Part(0, length, pages, keep=True)
        return Part(self.block.start, self.block.stop if self.dual else length, pages)

    def ran(self, stop: int) -> None:
        self.at_boundary = False


class ExactCache:
    """Where no position sees a later block, the K/V of settled tokens never change.

    So they can serve another request, or be dropped and computed again, and the tokens stay the
    same. A finished block's are stored by the next block's first step, in the same pass.
    """

    def __init__(self, canvas: list[int], grid: Grid, end: int) -> None:
        self.table, self.grid, self.end = PageTable(canvas, grid), grid, end

    @property
    def needed(self) -> int:
        return min(self.end, len(self.table.tokens) + STRETCH)

    @property
    def at_boundary(self) -> bool:
        return len(self.table.tokens) > len(self.table.pages)

    def begin_block(self, block: range, is_led: bool) -> None:
        self.table.settled = self.grid.floor(block.start)

    def part(self) -> Part:
        table, grid = self.table, self.grid
        start, piece_end = table.cached, grid.floor(table.cached + PREFILL)
        stop = piece_end if start < piece_end < table.settled else len(table.tokens)
        keep = start < table.settled or grid.size == 1  # a lone token is final once it is run
        is_one_block = grid.floor(stop - 1) == start
        return Part(start, stop, table.pages[:stop], keep, None if is_one_block else grid)

    def ran(self, stop: int) -> None:
        self.table.cached = min(stop, self.table.settled)


class StoredContext(ExactCache):
    """This is the exact cache for a block that runs apart from the pass that stores its context.

    The two may differ in their attention, or the block may need a token from that pass.
    """

    def begin_block(self, block: range, is_led: bool) -> None:
        self.start = self.grid.floor(block.start)
        self.table.settled = self.grid.floor(self.start - is_led)

    def part(self) -> Part:
        table, grid = self.table, self.grid
        if table.cached == self.start:
            return Part(self.start, len(table.tokens), table.pages[: len(table.tokens)])
        piece_end = max(grid.floor(table.cached + PREFILL), grid.ceiling(table.cached + 1))
        stop = min(self.start, piece_end)
        return Part(table.cached, stop, table.pages[:stop], keep=True, grid=grid)

    def ran(self, stop: int) -> None:
        self.table.cached = min(stop, self.start)
        self.table.settled = max(self.table.settled, self.table.cached)
