"""A forward pass as flat tensors. All back ends and CUDA graphs read the same `Batch`."""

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
MAX_GRAPH_SPANS = 128


class Bucket(NamedTuple):
    """The fixed shape of a CUDA graph. A batch is padded at the end to fit it."""

    rows: int
    wanted: int

    @property
    def spans(self) -> int:
        return min(self.rows, MAX_GRAPH_SPANS)


class CacheShape(NamedTuple):
    """The size and the optional parts of the KV cache that a batch is built for."""

    capacity: int
    window_capacity: int | None = None  # if some layers use a sliding window
    has_step_state: bool = False  # if the network carries state between denoising steps
    window: int = 0  # the sliding window's size


class Extent(NamedTuple):
    """The location of one span within a batch."""

    row: int  # its first row
    rows: int
    start: int  # the span computes new K/V for the positions from `start` to `stop`
    stop: int
    table: int  # where its page table begins in `tables`
    keys: int  # the length of that table
    is_masked: int  # whether some row attends to fewer than `keys` positions
    first_wanted: int  # its wanted rows are in [first_wanted, end_wanted), relative to `row`
    end_wanted: int


@dataclass
class Batch:
    """The inputs of a pass. The tensors are int64 views of one buffer, uploaded in one copy."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]: the page that gets the row's K/V
    block_start: Tensor  # [rows]: the start of the row's block, which anchors a sliding window
    kv_end: Tensor  # [rows]: the row attends to the positions below this
    wanted: Tensor  # [wanted]: the rows whose logits are needed
    extent_table: Tensor  # [spans * fields of Extent]
    live: Tensor  # [2]: how many of the rows, and of the wanted rows, are not padding
    # These are empty unless the back end samples from the batch. See `describe_sampling`.
    settings: Tensor  # [spans * fields of Settings]
    sampled_spans: Tensor  # [wanted]
    targets: Tensor  # [wanted]
    # These are empty unless some layers use a sliding window.
    window_slot_mapping: Tensor
    window_extent_table: Tensor
    # These are empty unless the network has step state. The last two index `KVCache.step_state`.
    is_canvas: Tensor  # [rows]: 1 if the row is being denoised, and 0 if it is context
    state_reads: Tensor  # [rows]
    state_writes: Tensor  # [wanted]
    tables: Tensor  # concatenated: page tables, sliding-window page tables, then adjustments
    # The fields below live on the host. They differ between replays of one CUDA graph.
    extents: list[Extent]
    window_extents: list[Extent]
    keeps: bool  # whether any row may write its K/V to the cache
    embedded: Tensor | None = None  # [rows, width], if the embedding is not on the device
    images: Sequence[tuple[int, Tensor]] = ()  # each image's first row, and its embeddings
    # Per-pass cache for values derived from the batch.
    memo: dict[Any, Any] = field(default_factory=dict)

    def windowed(self) -> Batch:
        """Return the view of this batch for sliding-window layers, which have their own pages."""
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
    """The host-side contents of a batch, before they are uploaded to the device."""

    def __init__(
        self,
        spans: Sequence[Span],
        cache: CacheShape,
        bucket: Bucket | None = None,
        with_sampling: bool = False,
        embed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Build the batch and bounds-check it against the cache, since the kernels do not.

        `embed` looks up token embeddings, for an embedding table that is kept on the host.
        """
        self.extents: list[Extent] = []
        self.window_extents: list[Extent] = []
        self.keeps = bucket is not None or any(span.keep and span.pages for span in spans)
        tables = _words()
        by_row = _describe_rows(spans, cache.window, self.extents, tables)
        row_count = len(by_row[0])
        wanted_count = len(by_row[-1])
        _check_pages(tables, cache.capacity)
        window_slot_mapping = _words()
        if cache.window_capacity is not None:
            window_slot_mapping = self._describe_windows(spans, cache.window_capacity, tables)
        step_state = _describe_step_state(spans) if cache.has_step_state else (_words(),) * 3
        sampling = describe_sampling(spans, tables) if with_sampling else (_words(),) * 3
        columns = [
            *by_row,
            array("q", list(chain.from_iterable(self.extents))),
            array("q", [row_count, wanted_count]),
            *sampling,
            window_slot_mapping,
            array("q", list(chain.from_iterable(self.window_extents))),
            *step_state,
        ]
        if bucket:
            columns = _padded(columns, bucket, cache, with_sampling)
        self.sizes = [len(column) for column in columns]  # excluding `tables`
        joined = bytearray().join([*columns, tables])
        self.values = torch.from_numpy(np.frombuffer(joined, np.int64))
        self.embedded = None
        if embed:
            self.embedded = embed(self.values[: self.sizes[0]])
            self.values = torch.cat([self.embedded.flatten().view(torch.int64), self.values])

    def _describe_windows(
        self, spans: Sequence[Span], capacity: int, tables: array[int]
    ) -> array[int]:
        """Append each span's sliding-window page table to `tables`, and return the slot mapping.

        Each table is padded to the length of the span's main page table.
        """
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
        """Return a batch of views into `buffer`, which must start with a copy of `values`.

        Any space after that becomes part of `tables`, so that a graph can replay longer ones.
        """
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
        """Copy `values` to the start of `buffer`. Pinned memory makes a GPU copy asynchronous."""
        values = self.values.pin_memory() if buffer.is_cuda else self.values
        buffer[: len(values)].copy_(values, non_blocking=True)

    def on(self, device: torch.device) -> Batch:
        if device.type == "cpu":
            return self.batch(self.values)
        buffer = torch.empty_like(self.values, device=device)
        self.upload(buffer)
        return self.batch(buffer)


def _describe_rows(
    spans: Sequence[Span], window: int, extents: list[Extent], tables: array[int]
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
            kv_end.fromlist(
                [min(keys, grid.ceiling(position + 1)) for position in range(start, stop)]
            )
        else:
            block_start += _words(start, rows)
            kv_end += _words(keys, rows)
        row_offset = row - start
        for image in span.images:  # each row sees the whole image, even beyond its window
            for position in image.positions:
                kv_end[position + row_offset] = image.positions.stop
                block_start[position + row_offset] = min(position, image.positions[0] + window - 1)
        wanted.fromlist([position + row_offset for position in span.wanted])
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


def _describe_step_state(spans: Sequence[Span]) -> tuple[array[int], ...]:
    """Return the `is_canvas`, `state_reads` and `state_writes` columns.

    Each page has two state rows, which steps use alternately, so a failed pass can be retried.
    """
    is_canvas = _words()
    reads = _words()
    writes = _words()
    for span in spans:
        rows = len(span.tokens)
        parity = span.step % 2
        is_canvas += _words(0 if span.is_context else 1, rows)
        if span.is_context or not span.pages:
            reads += _words(2 * BLANK_PAGE, rows)
            writes += _words(2 * SINK_PAGE, len(span.wanted))
            continue
        state_rows = 2 * np.array(span.pages[span.start : span.stop], np.int64)
        if span.reads_step_state:
            reads.frombytes((state_rows + (1 - parity)).tobytes())
        else:
            reads += _words(2 * BLANK_PAGE, rows)
        writes.frombytes(
            (state_rows[np.array(span.wanted, np.int64) - span.start] + parity).tobytes()
        )
    return is_canvas, reads, writes


def _padded(
    columns: list[array[int]], bucket: Bucket, cache: CacheShape, with_sampling: bool
) -> list[array[int]]:
    """Pad each column to the bucket's size.

    A padding row belongs to no span. It is not cached, routed to an expert or sampled.
    """
    rows, wanted = bucket
    extents = bucket.spans * len(Extent._fields)
    sampling = [(0, bucket.spans * len(Settings._fields)), (-1, wanted), (-1, wanted)]
    windows = [(SINK_PAGE, rows), (0, extents)]
    step_state = [(0, rows), (2 * BLANK_PAGE, rows), (2 * SINK_PAGE, wanted)]
    absent = (0, 0)
    paddings = [  # (fill value, length) for each tensor of a batch
        *[(0, rows), (0, rows), (SINK_PAGE, rows), (0, rows), (0, rows), (0, wanted)],
        *[(0, extents), (0, 2)],
        *(sampling if with_sampling else [absent] * 3),
        *(windows if cache.window_capacity is not None else [absent] * 2),
        *(step_state if cache.has_step_state else [absent] * 3),
    ]
    return [
        column + _words(value, length - len(column))
        for column, (value, length) in zip(columns, paddings, strict=True)
    ]
