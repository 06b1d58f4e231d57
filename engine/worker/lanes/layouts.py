"""A layout says which positions make a diffusion lane's next block, and how far its canvas goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from model.spans import Grid


class Layout:
    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        """Give the positions to decode from `start` on, and the canvas's length meanwhile."""
        raise NotImplementedError

    def start_of(self, position: int) -> int:
        """Give the start of the block that has that position."""
        raise NotImplementedError

    def opens_at(self, start: int) -> bool:
        """Say whether the block from `start` on holds nothing of what came before."""
        return True


@dataclass(frozen=True)
class Blocks(Layout):
    """Equal blocks follow the prompt, on a canvas that is fixed or reaches `window` past each."""

    size: int
    start: int
    end: int
    window: int | None = None

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        block = range(start, min(start + self.size, self.end))
        return block, self.end if self.window is None else min(self.end, block.stop + self.window)

    def start_of(self, position: int) -> int:
        return position - (position - self.start) % self.size


@dataclass(frozen=True)
class Gaps(Layout):
    """A block is the next `size` gaps of a given text, with the tokens that lie between them."""

    size: int
    end: int
    gaps: Sequence[int]

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        return [at for at in self.gaps if at >= start][: self.size], self.end


@dataclass(frozen=True)
class GridBlocks(Layout):
    """Blocks are those of the model's attention, so the first may begin inside the prompt."""

    grid: Grid
    end: int

    def next_block(self, start: int) -> tuple[Sequence[int], int]:
        stop = min(self.grid.ceiling(start + 1), self.end)
        return range(start, stop), stop

    def start_of(self, position: int) -> int:
        return self.grid.floor(position)

    def opens_at(self, start: int) -> bool:
        return self.grid.floor(start) == start
