"""A batch describes one pass as flat tensors. Every back end and every graph reads the same one."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.settings import Settings, describe_sampling
from model.spans import BLANK_PAGE, FIRST_PAGE, SINK_PAGE, Span

STEP_ROWS = 32  # the usual block length
MOST_GRAPH_SPANS = 128


class Bucket(NamedTuple):
    """A graph has a fixed shape, to which a batch is padded at its end."""

    rows: int
    wanted: int

    @property
    def spans(self) -> int:
        return min(self.rows, MOST_GRAPH_SPANS)


class CacheShape(NamedTuple):
    """A batch is described for a cache with this many pages, and with these parts."""

    capacity: int
    window_capacity: int | None = None  # if some layers have a window
    has_soft: bool = False  # if the model conditions itself


class Extent(NamedTuple):
    """An extent says where one span lies in a batch."""

    row: int  # its first row
    rows: int
    start: int  # it brings fresh K/V for the positions from `start` to `stop`
    stop: int
    table: int  # where its page table begins in `tables`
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
    extent_table: Tensor  # [spans * fields of Extent]
    live: Tensor  # [2]: how many of the rows, and of the wanted rows, are not padding
    # These are empty unless the back end samples from the batch. See `describe_sampling`.
    settings: Tensor  # [spans * fields of Settings]
    sampled_spans: Tensor  # [wanted]
    targets: Tensor  # [wanted]
    # These are empty unless some layers have a window.
    window_slot_mapping: Tensor
    window_extent_table: Tensor
    # These are empty unless the model conditions itself. The last two are rows of `KVCache.soft`.
    is_canvas: Tensor  # [rows]: 1 if the row is being denoised, and 0 if it is context
    soft_reads: Tensor  # [rows]
    soft_writes: Tensor  # [wanted]
    tables: Tensor  # the spans' page tables end to end, then those for windows, then adjustments
    # The rest is on the host, and so is not the same in every replay of a graph.
    extents: list[Extent]
    window_extents: list[Extent]
    keeps: bool  # whether any row may be stored
    embedded: Tensor | None = None  # [rows, width], if the embedding is not on the device
    memo: dict[Any, Any] = field(default_factory=dict)  # what a back end derives once for a pass

    def windowed(self) -> Batch:
        """Return this batch as the layers with a window see it, which is on pages of their own."""
        return replace(
            self,
            slot_mapping=self.window_slot_mapping,
            extent_table=self.window_extent_table,
            extents=self.window_extents,
            memo={},
        )

    def live_rows(self, only_wanted: bool) -> Tensor:
        """Return [1]: how many of a layer's rows are not padding."""
        return self.live[1:] if only_wanted else self.live[:1]


def _words(value: int = 0, count: int = 0) -> array[int]:
    return array("q", [value]) * count


class Description:
    """A description is a batch's numbers on the host, before they are uploaded."""

    def __init__(
        self,
        spans: Sequence[Span],
        cache: CacheShape,
        bucket: Bucket | None = None,
        with_sampling: bool = False,
        embed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Kernels trust these numbers, so each is checked against the cache.

        `embed` looks tokens up in an embedding that is on the host.
        """
        self.extents: list[Extent] = []
        self.window_extents: list[Extent] = []
        self.keeps = bucket is not None or any(span.keep and span.pages for span in spans)
        tables = _words()
        by_row = _describe_rows(spans, self.extents, tables)
        _check_pages(tables, cache.capacity)
        window_slot_mapping = _words()
        if cache.window_capacity is not None:
            window_slot_mapping = self._describe_windows(spans, cache.window_capacity, tables)
        soft = _describe_soft(spans) if cache.has_soft else (_words(),) * 3
        sampling = describe_sampling(spans, tables) if with_sampling else (_words(),) * 3
        columns = [
            *by_row,
            array("q", list(chain.from_iterable(self.extents))),
            array("q", [len(by_row[0]), len(by_row[-1])]),
            *sampling,
            window_slot_mapping,
            array("q", list(chain.from_iterable(self.window_extents))),
            *soft,
        ]
        if bucket:
            columns = _padded(columns, bucket, cache, with_sampling)
        self.sizes = [len(column) for column in columns]  # of all but the tables
        self.values = torch.from_numpy(
            np.frombuffer(bytearray().join([*columns, tables]), np.int64)
        )
        self.embedded = None
        if embed:
            self.embedded = embed(self.values[: self.sizes[0]])
            self.values = torch.cat([self.embedded.flatten().view(torch.int64), self.values])

    def _describe_windows(
        self, spans: Sequence[Span], capacity: int, tables: array[int]
    ) -> array[int]:
        """Append a table for each span, as long as its other. Return the slot mapping."""
        slot_mapping = _words()
        first = len(tables)
        for span, extent in zip(spans, self.extents, strict=True):
            table = span.window_pages[: extent.keys]
            if span.keep and span.pages:
                kept = table[extent.start : extent.stop]
                if len(kept) < extent.rows or BLANK_PAGE in kept:
                    raise ValueError("a span that is kept lies outside its window's pages")
                slot_mapping.extend(kept)
            else:
                slot_mapping += _words(SINK_PAGE, extent.rows)
            self.window_extents.append(extent._replace(table=len(tables)))
            tables.extend(table)
            tables += _words(BLANK_PAGE, extent.keys - len(table))
        _check_pages(tables, capacity, first)
        return slot_mapping

    def batch(self, buffer: Tensor) -> Batch:
        """View `buffer`, which begins with a copy of `values`. Its rest is room for more tables."""
        embedded = None
        if self.embedded is not None:
            words = self.embedded.nbytes // 8
            embedded = buffer[:words].view(self.embedded.dtype).view(self.embedded.shape)
            buffer = buffer[words:]
        tensors: Any = buffer.split_with_sizes([*self.sizes, len(buffer) - sum(self.sizes)])
        return Batch(
            *tensors,
            extents=self.extents,
            window_extents=self.window_extents,
            keeps=self.keeps,
            embedded=embedded,
        )  # type: ignore[misc]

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


def _describe_rows(
    spans: Sequence[Span], extents: list[Extent], tables: array[int]
) -> list[array[int]]:
    """Return the first six columns of a batch, and append to `extents` and `tables`."""
    columns = [_words() for _ in range(6)]
    tokens, positions, slot_mapping, block_start, kv_end, wanted = columns
    for span in spans:
        start = span.start
        rows = len(span.tokens)
        stop = start + rows
        keys = span.keys
        first = min(span.wanted, default=start)
        last = max(span.wanted, default=start)
        if not 0 <= start <= first <= last < stop <= keys:
            raise ValueError("a span lies outside its pages, or a wanted position outside it")
        row = len(tokens)
        tokens += array("q", span.tokens)
        positions.fromlist(list(range(start, stop)))
        if span.keep and span.pages:
            slot_mapping.extend(span.pages[start:stop])
        else:
            slot_mapping += _words(SINK_PAGE, rows)
        if grid := span.grid:
            block_start.extend(map(grid.floor, range(start, stop)))
            kv_end.fromlist([min(keys, grid.ceiling(at + 1)) for at in range(start, stop)])
        else:
            block_start += _words(start, rows)
            kv_end += _words(keys, rows)
        to_row = row - start
        wanted.fromlist([position + to_row for position in span.wanted])
        extent = Extent(
            row=row,
            rows=rows,
            start=start,
            stop=stop,
            table=len(tables),
            keys=keys,
            is_masked=kv_end[row] < keys,
            first_wanted=first - start,
            end_wanted=last + 1 - start,
        )
        extents.append(extent)
        tables.extend(span.pages or _words(BLANK_PAGE, keys))
    return columns


def _check_pages(tables: array[int], capacity: int, first: int = 0) -> None:
    if np.frombuffer(tables, np.uint64)[first:].max() >= FIRST_PAGE + capacity:
        raise ValueError("a span's pages lie outside the cache")


def _describe_soft(spans: Sequence[Span]) -> tuple[array[int], ...]:
    """Steps take turns with a page's two rows, so that a pass which fails can be repeated."""
    is_canvas = _words()
    reads = _words()
    writes = _words()
    for span in spans:
        rows = len(span.tokens)
        turn = span.step % 2
        is_canvas += _words(0 if span.grid else 1, rows)
        if span.grid or not span.pages:
            reads += _words(2 * BLANK_PAGE, rows)
            writes += _words(2 * SINK_PAGE, len(span.wanted))
            continue
        own = 2 * np.array(span.pages[span.start : span.stop], np.int64)
        if span.conditioned:
            reads.frombytes((own + (1 - turn)).tobytes())
        else:
            reads += _words(2 * BLANK_PAGE, rows)
        writes.frombytes((own[np.array(span.wanted, np.int64) - span.start] + turn).tobytes())
    return is_canvas, reads, writes


def _padded(
    columns: list[array[int]], bucket: Bucket, cache: CacheShape, with_sampling: bool
) -> list[array[int]]:
    """A padding row belongs to no span, is not stored, goes to no expert and is not sampled."""
    rows, wanted = bucket
    extents = bucket.spans * len(Extent._fields)
    sampling = [(0, bucket.spans * len(Settings._fields)), (-1, wanted), (-1, wanted)]
    windows = [(SINK_PAGE, rows), (0, extents)]
    soft = [(0, rows), (2 * BLANK_PAGE, rows), (2 * SINK_PAGE, wanted)]
    absent = (0, 0)
    paddings = [  # the value and the length, for each tensor of a batch
        *[(0, rows), (0, rows), (SINK_PAGE, rows), (0, rows), (0, rows), (0, wanted)],
        *[(0, extents), (0, 2)],
        *(sampling if with_sampling else [absent] * 3),
        *(windows if cache.window_capacity is not None else [absent] * 2),
        *(soft if cache.has_soft else [absent] * 3),
    ]
    return [
        column + _words(value, length - len(column))
        for column, (value, length) in zip(columns, paddings, strict=True)
    ]
