"""A batch describes one pass as flat tensors. Every back end and every graph reads the same one."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.spans import BLANK_PAGE, FIRST_PAGE, SINK_PAGE, Span

_FILLER = Span([0], 0, wanted=())


class Padding(NamedTuple):
    """A graph has a fixed shape: this many spans, each with this many rows and keys."""

    spans: int
    rows: int
    keys: int


class Extent(NamedTuple):
    """An extent says where one span lies in a batch."""

    row: int  # its first row
    rows: int  # padding included
    start: int  # it brings fresh K/V for the positions from `start` to `stop`
    stop: int
    table: int  # where its page table begins in `pages`
    keys: int  # the length of that table
    is_masked: int  # whether some row sees fewer keys than that
    first_wanted: int  # its wanted rows lie between these two, counted from its first
    end_wanted: int


@dataclass
class Batch:
    """The tensors are int64 views of one buffer, so a pass uploads them at once."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    stores: Tensor  # [rows]: the page that gets the row's K/V
    floors: Tensor  # [rows]: where the row's block begins, from which a window counts back
    seen: Tensor  # [rows]: the row sees the positions below this
    wanted: Tensor  # [wanted]: the rows whose logits are needed
    spans: Tensor  # [spans * fields of Extent]
    pages: Tensor  # the spans' page tables, end to end
    # The rest is on the host. With padding, only `padding` is the same in every replay.
    extents: list[Extent]
    padding: Padding | None
    keeps: bool  # whether any row may be stored
    embedded: Tensor | None = None  # [rows, width], if the embedding is not on the device
    memo: dict[Any, Any] = field(default_factory=dict)  # what a back end derives once for a pass


class Description:
    """A description is a batch's numbers on the host, before they are uploaded."""

    def __init__(
        self, spans: Sequence[Span], capacity: int, padding: Padding | None = None
    ) -> None:
        """Kernels trust these numbers, so each is checked against a cache of `capacity` pages."""
        self.padding, self.keeps, self.extents = padding, padding is not None, list[Extent]()
        tokens, positions, stores, floors, seen, wanted, extents, pages = sections = [
            array("q") for _ in range(8)
        ]
        for span in (*spans, *repeat(_FILLER, padding.spans - len(spans) if padding else 0)):
            start, stop, keys, grid, row = span.start, span.stop, span.keys, span.grid, len(tokens)
            first, last = (min(span.wanted), max(span.wanted)) if span.wanted else (start, start)
            if not 0 <= start <= first <= last < stop <= keys:
                raise ValueError("a span lies outside its pages, or a wanted position outside it")
            own, table = range(start, stop), len(pages)
            tokens.extend(span.tokens)
            positions.extend(own)
            if span.keep and span.pages:
                stores.extend(span.pages[start:stop])
                self.keeps = True
            if not grid:
                floors.extend(repeat(start, len(own)))
                seen.extend(repeat(keys, len(own)))
            else:
                floors.extend(map(grid.floor, own))
                seen.extend([min(keys, grid.ceiling(position + 1)) for position in own])
            wanted.extend([row + position - start for position in span.wanted])
            pages.extend(span.pages or ())

            # A padding row repeats the span's last, but is not stored.
            rows, keys = padding[1:] if padding else (len(own), keys)
            for column in (tokens, positions, floors, seen) if rows > len(own) else ():
                _fill(column, row + rows, column[-1])
            _fill(stores, row + rows, SINK_PAGE)
            _fill(pages, table + keys, BLANK_PAGE)
            place = row, rows, start, stop, table, keys
            self.extents.append(Extent(*place, seen[row] < keys, first - start, last + 1 - start))
            extents.extend(self.extents[-1])
        if padding:
            _fill(wanted, len(tokens), 0)

        self.sizes = [len(section) for section in sections]
        values = np.frombuffer(bytearray().join(sections), np.int64)
        if values[-len(pages) :].view(np.uint64).max() >= FIRST_PAGE + capacity:
            raise ValueError("a span's pages lie outside the cache")
        self.values = torch.from_numpy(values)

    @property
    def tokens(self) -> Tensor:
        return self.values[: self.sizes[0]]

    def batch(self, buffer: Tensor) -> Batch:
        """View `buffer`, which holds a copy of `values` on the model's device."""
        views: Any = buffer.split_with_sizes(self.sizes)
        return Batch(*views, extents=self.extents, padding=self.padding, keeps=self.keeps)  # type: ignore[misc]


def _fill(column: array[int], length: int, value: int) -> None:
    if length > len(column):
        column.extend(array("q", [value]) * (length - len(column)))
