"""A layout chooses the positions of a diffusion lane's next block, and the canvas's length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from engine.messages import Job
from model.spans import Grid


class Layout:
    end: int  # the canvas never grows past this

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        """Return the positions of the block at `start`, and the canvas length for that block."""
        raise NotImplementedError

    def start_of(self, position: int) -> int:
        """Return the start of the block that contains `position`."""
        raise NotImplementedError

    def opens_at(self, start: int) -> bool:
        """Return whether `start` is on a block boundary, so the block has no earlier tokens."""
        return True


@dataclass(frozen=True)
class Blocks(Layout):
    """Equal-sized blocks after the prompt.

    The canvas has a fixed length, or with `window` it extends that far past the current block.
    """

    size: int
    start: int
    end: int
    window: int | None = None

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        block = range(start, min(start + self.size, self.end))
        length = self.end if self.window is None else min(self.end, block.stop + self.window)
        return block, length

    def start_of(self, position: int) -> int:
        return position - (position - self.start) % self.size


@dataclass(frozen=True)
class Gaps(Layout):
    """For infilling: a block is the next `size` open positions and any tokens between them."""

    size: int
    end: int
    gaps: Sequence[int]

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        return [at for at in self.gaps if at >= start][: self.size], self.end


@dataclass(frozen=True)
class GridBlocks(Layout):
    """Blocks aligned to the model's attention grid, so the first may start inside the prompt."""

    grid: Grid
    end: int

    @classmethod
    def for_job(cls, job: Job, grid: Grid) -> GridBlocks:
        """Build a layout whose last block is whole, even past max_tokens, if the context allows."""
        start = len(job.prompt)
        return cls(grid, end=min(grid.ceiling(start + job.max_tokens), start + job.room))

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        stop = min(self.grid.ceiling(start + 1), self.end)
        return range(start, stop), stop

    def start_of(self, position: int) -> int:
        return self.grid.floor(position)

    def opens_at(self, start: int) -> bool:
        return self.grid.floor(start) == start
