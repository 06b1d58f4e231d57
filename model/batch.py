"""A batch describes one pass as flat tensors. Every back end and every graph reads the same one."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.spans import BLANK_PAGE, FIRST_PAGE, SINK_PAGE, Span

# This is the usual block length, which kernels are tuned for.
STEP_ROWS = 32
# A span's temperature, top_p, top_k, seed, step, whether it is tempered, uncertainty and schedule_temperature.
SETTINGS = struct.Struct("2d5qd")
UNCERTAINTIES = (None, "entropy", "margin")
_FILLER = Span([0], 0, wanted=())


class Padding(NamedTuple):
    """A graph has a fixed shape: this many spans, each with this many rows and keys."""

    spans: int
    rows: int
    keys: int  # 0 leaves each page table its own length


class CacheShape(NamedTuple):
    """A batch is described for a cache with this many pages, and with these parts."""

    capacity: int
    window_capacity: int | None = None  # if some layers have a window
    has_soft: bool = False  # if the model conditions itself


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
    slot_mapping: Tensor  # [rows]: the page that gets the row's K/V
    block_start: Tensor  # [rows]: where the row's block begins, from which a window counts back
    kv_end: Tensor  # [rows]: the row sees the positions below this
    wanted: Tensor  # [wanted]: the rows whose logits are needed
    spans: Tensor  # [spans * fields of Extent]
    # These two are empty unless the back end samples from the batch.
    settings: Tensor  # [spans * words of SETTINGS]
    picks: Tensor  # [wanted * 3]: the row's span, its position and its target, or else -1
    # These two are empty unless the cache has those parts. The methods below read them.
    windows: Tensor  # `slot_mapping` and `spans` for the layers that have a window
    soft: Tensor  # [rows] twice and [wanted]
    pages: Tensor  # the spans' page tables, end to end, and then any for the windows
    # The rest is on the host. With padding, only `padding` is the same in every replay.
    extents: list[Extent]
    padding: Padding | None
    keeps: bool  # whether any row may be stored
    embedded: Tensor | None = None  # [rows, width], if the embedding is not on the device
    memo: dict[Any, Any] = field(default_factory=dict)  # what a back end derives once for a pass

    def windowed(self) -> Batch:
        """Give this batch as the layers with a window see it, which is on pages of their own."""
        rows, extents = len(self.tokens), _on_window_tables(self.extents)
        slot_mapping, spans = self.windows[:rows], self.windows[rows:]
        return replace(self, slot_mapping=slot_mapping, spans=spans, extents=extents, memo={})

    def conditioning(self) -> Conditioning:
        rows = len(self.tokens)
        return Conditioning(*self.soft.split_with_sizes([rows, rows, len(self.wanted)]))


class Conditioning(NamedTuple):
    """The last two are rows of `KVCache.soft`."""

    is_canvas: Tensor  # [rows]: 1 if the row is being denoised, and 0 if it is context
    reads: Tensor  # [rows]
    writes: Tensor  # [wanted]


class Description:
    """A description is a batch's numbers on the host, before they are uploaded."""

    def __init__(
        self,
        spans: Sequence[Span],
        cache: CacheShape,
        padding: Padding | None = None,
        with_sampling: bool = False,
        embed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Kernels trust these numbers, so each is checked against the cache.

        `embed` looks tokens up in an embedding that is on the host.
        """
        self.padding, self.keeps, self.extents = padding, padding is not None, list[Extent]()
        columns: list[list[int]] = [[] for _ in range(9)]
        tokens, positions, slot_mapping, block_start, kv_end, wanted, extents, settings, picks = (
            columns
        )
        pages = array("q")
        spans = [*spans, *repeat(_FILLER, padding.spans - len(spans) if padding else 0)]
        for span in spans:
            start, rows, keys, grid = span.start, len(span.tokens), span.keys, span.grid
            stop, row, table = start + rows, len(tokens), len(pages)
            first, last = (min(span.wanted), max(span.wanted)) if span.wanted else (start, start)
            if not 0 <= start <= first <= last < stop <= keys:
                raise ValueError("a span lies outside its pages, or a wanted position outside it")
            tokens += span.tokens
            positions += range(start, stop)
            if span.keep and span.pages:
                slot_mapping += span.pages[start:stop]
                self.keeps = True
            else:
                slot_mapping += [SINK_PAGE] * rows
            if not grid:
                block_start += [start] * rows
                kv_end += [keys] * rows
            else:
                block_start += map(grid.floor, range(start, stop))
                kv_end += [min(keys, grid.ceiling(at + 1)) for at in range(start, stop)]
            wanted += [row + position - start for position in span.wanted]
            pages.extend(span.pages or array("q", [BLANK_PAGE]) * keys)
            if padding:  # a padding row repeats the span's last, but is not stored
                for column in (tokens, positions, block_start, kv_end):
                    column += column[-1:] * (padding.rows - rows)
                slot_mapping += [SINK_PAGE] * (padding.rows - rows)
                pages += array("q", [BLANK_PAGE]) * (padding.keys - keys)
                rows, keys = padding.rows, padding.keys or keys
            if with_sampling:
                _describe_sampling(span, len(self.extents), settings, picks)
            is_masked = kv_end[row] < keys
            extent = Extent(
                row, rows, start, stop, table, keys, is_masked, first - start, last + 1 - start
            )
            self.extents.append(extent)
            extents += extent
        if padding:
            wanted += (wanted[-1:] or [0]) * (len(tokens) - len(wanted))
            picks += [-1] * (3 * len(tokens) * with_sampling - len(picks))

        _check_pages(pages, cache.capacity)
        windows: list[int] = []
        if cache.window_capacity is not None:
            pages += _describe_windows(spans, self.extents, cache.window_capacity, windows)
        columns += (
            windows,
            _describe_soft(spans, self.extents, len(wanted)) if cache.has_soft else [],
        )
        self.sizes = [len(column) for column in columns]  # of all but the pages
        numbers = array("q", list(chain.from_iterable(columns))) + pages
        values = np.frombuffer(numbers, np.int64)
        self.values, self.embedded = torch.from_numpy(values), None
        if embed:
            self.embedded = embed(self.values[: len(tokens)])
            self.values = torch.cat([self.embedded.flatten().view(torch.int64), self.values])

    def batch(self, buffer: Tensor) -> Batch:
        """View `buffer`, which begins with a copy of `values`. Its rest is room for more pages."""
        embedded = None
        if self.embedded is not None:
            words = self.embedded.nbytes // 8
            embedded = buffer[:words].view(self.embedded.dtype).view(self.embedded.shape)
            buffer = buffer[words:]
        fields: Any = (
            *buffer.split_with_sizes([*self.sizes, len(buffer) - sum(self.sizes)]),
            self.extents,
            self.padding,
            self.keeps,
            embedded,
        )
        return Batch(*fields)

    def upload(self, buffer: Tensor) -> None:
        """Copy `values` to the start of `buffer`. From pinned memory, the host need not wait."""
        values = self.values.pin_memory() if buffer.is_cuda else self.values
        buffer[: len(values)].copy_(values, non_blocking=True)

    def on(self, device: torch.device) -> Batch:
        if device.type == "cpu":
            return self.batch(self.values)
        buffer = torch.empty_like(self.values, device=device)
        self.upload(buffer)
        return self.batch(buffer)


def _check_pages(pages: array[int], capacity: int) -> None:
    if np.frombuffer(pages, np.uint64).max() >= FIRST_PAGE + capacity:
        raise ValueError("a span's pages lie outside the cache")


def _describe_sampling(span: Span, number: int, settings: list[int], picks: list[int]) -> None:
    temperature, top_p, top_k, seed, tempered, uncertainty, schedule_temperature, _ = span.sampling
    measures = tempered, UNCERTAINTIES.index(uncertainty), schedule_temperature
    settings += array("q", SETTINGS.pack(temperature, top_p, top_k, seed, span.step, *measures))
    picks += chain.from_iterable(zip(repeat(number), span.wanted, span.targets or repeat(-1)))


def _on_window_tables(extents: Sequence[Extent]) -> list[Extent]:
    """The windows' tables follow all the others, in the same order and with the same lengths."""
    offset = extents[-1].table + extents[-1].keys
    return [each._replace(table=each.table + offset) for each in extents]


def _describe_windows(
    spans: Sequence[Span], extents: Sequence[Extent], capacity: int, column: list[int]
) -> array[int]:
    """Fill `column` as `Batch.windows`, and give the tables, each as long as the span's other."""
    pages = array("q")
    for span, extent in zip(spans, extents, strict=True):
        table = span.window_pages[: span.keys]
        kept = table[span.start : span.stop] if span.keep and span.pages else ()
        if span.keep and span.pages and (len(kept) < len(span.tokens) or BLANK_PAGE in kept):
            raise ValueError("a span that is kept lies outside its window's pages")
        column += [*kept, *[SINK_PAGE] * (extent.rows - len(kept))]
        pages.extend(table)
        pages += array("q", [BLANK_PAGE]) * (extent.keys - len(table))
    column += chain.from_iterable(_on_window_tables(extents))
    _check_pages(pages, capacity)
    return pages


def _describe_soft(spans: Sequence[Span], extents: Sequence[Extent], wanted: int) -> list[int]:
    """Steps take turns with a page's two rows, so that a pass which fails can be repeated."""
    is_canvas, reads, writes = list[int](), list[int](), list[int]()
    for span, extent in zip(spans, extents, strict=True):
        own, turn = span.pages if not span.grid else None, span.step % 2
        is_canvas += [not span.grid] * extent.rows
        last = own[span.start : span.stop] if own and span.conditioned else [BLANK_PAGE]
        reads += [2 * page + 1 - turn for page in last]
        reads += reads[-1:] * (extent.rows - len(last))
        writes += [2 * (own[at] if own else SINK_PAGE) + turn for at in span.wanted]
    return [*is_canvas, *reads, *writes, *[2 * SINK_PAGE] * (wanted - len(writes))]
