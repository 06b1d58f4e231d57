"""A cache policy chooses which part of the canvas a pass runs, and whether to store its K/V."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from engine.worker.lanes.base import Cache
from engine.worker.pages import PageTable
from model.spans import PREFILL_CHUNK, Grid

RESERVE_AHEAD = 256  # tokens that a lane reserves ahead. When they are used up, it queues again


class Segment(NamedTuple):
    """The range of the canvas that a pass runs, with the cache-related fields of `Span`."""

    start: int
    stop: int
    pages: Sequence[int] | None = None
    keep: bool = False
    grid: Grid | None = None
    is_context: bool = False


class CachePolicy(Cache, Protocol):
    """A policy is constructed with the lane's canvas, which it reads as `table.tokens`."""

    def begin_block(self, block: range, has_lead: bool) -> None:
        """Start a block. With `has_lead`, the row before the block must be run for its logits."""

    def segment(self) -> Segment:
        """Return what the next pass runs. A segment that ends before the block is a prefill."""

    def ran(self, stop: int) -> None:
        """Record that the segment ending at `stop` has run."""


class NoCache:
    """Every step runs the whole canvas."""

    needed = 0
    at_boundary = True

    def __init__(self, canvas: list[int], grid: Grid | None = None) -> None:
        self.table = PageTable(canvas)
        self.grid = grid

    def begin_block(self, block: range, has_lead: bool) -> None:
        pass

    def segment(self) -> Segment:
        return Segment(0, len(self.table.tokens), grid=self.grid)

    def ran(self, stop: int) -> None:
        pass


class ApproximateCache:
    """Fast-dLLM's approximate KV caches, for models in which every position attends to the masks.

    A block's first step runs the whole canvas and stores its K/V. Later steps run only the block
    (`dual`), or the block and everything after it. Classifier-free guidance needs a second copy of
    the pages.
    """

    def __init__(self, canvas: list[int], dual: bool, copies: int = 1) -> None:
        self.table = PageTable(canvas)
        self.dual = dual
        self.copies = copies
        self.block = range(0)
        self.at_boundary = True

    @property
    def needed(self) -> int:
        return self.copies * len(self.table.tokens)

    def begin_block(self, block: range, has_lead: bool) -> None:
        self.block = block
        self.at_boundary = True

    def segment(self) -> Segment:
        length = len(self.table.tokens)
        pages = self.table.pages[:length]
        if self.at_boundary:
            return Segment(0, length, pages, keep=True)
        return Segment(self.block.start, self.block.stop if self.dual else length, pages)

    def ran(self, stop: int) -> None:
        self.at_boundary = False


class ExactCache:
    """An exact KV cache, for models in which no position attends to a later block.

    The K/V of settled tokens never change, so they can be shared with another request, or evicted
    and recomputed, without changing the output. A finished block's K/V are stored in the same pass
    as the next block's first step.
    """

    def __init__(self, canvas: list[int], grid: Grid, end: int) -> None:
        self.table = PageTable(canvas, grid)
        self.grid = grid
        self.end = end

    @property
    def needed(self) -> int:
        return min(self.end, len(self.table.tokens) + RESERVE_AHEAD)

    @property
    def at_boundary(self) -> bool:
        return len(self.table.tokens) > len(self.table.pages)

    def begin_block(self, block: range, has_lead: bool) -> None:
        self.table.settled = self.grid.floor(block.start)

    def segment(self) -> Segment:
        table = self.table
        grid = self.grid
        start = table.cached
        chunk_end = grid.floor(table.cached + PREFILL_CHUNK)
        stop = chunk_end if start < chunk_end < table.settled else len(table.tokens)
        # With causal attention, K/V are always final.
        keep = start < table.settled or grid.size == 1
        is_one_block = grid.floor(stop - 1) == start
        return Segment(start, stop, table.pages[:stop], keep, None if is_one_block else grid)

    def ran(self, stop: int) -> None:
        self.table.cached = min(stop, self.table.settled)


class StoredContext(ExactCache):
    """An exact cache that stores the context in one pass and runs the block in another.

    This is needed if the two use different attention, or if the block's first token comes from the
    prefill.
    """

    def begin_block(self, block: range, has_lead: bool) -> None:
        self.start = self.grid.floor(block.start)
        self.table.settled = self.grid.floor(self.start - 1 if has_lead else self.start)

    def segment(self) -> Segment:
        table = self.table
        grid = self.grid
        if table.cached == self.start:
            return Segment(self.start, len(table.tokens), table.pages[: len(table.tokens)])
        chunk_end = max(grid.floor(table.cached + PREFILL_CHUNK), grid.ceiling(table.cached + 1))
        stop = table.outside_images(min(self.start, chunk_end))
        return Segment(
            table.cached, stop, table.pages[:stop], keep=True, grid=grid, is_context=True
        )

    def ran(self, stop: int) -> None:
        self.table.cached = min(stop, self.start)
        self.table.settled = max(self.table.settled, self.table.cached)
