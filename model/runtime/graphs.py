"""Capture and replay CUDA graphs, which run a pass at fixed shapes and addresses.

A pass on a GPU is hundreds of small kernel launches, which take longer than reading the weights. A
graph is chosen only by a batch's total rows and wanted rows. The kernels read everything else from
the batch, so one graph serves any mix of spans, of any lengths, with any sampling settings.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from model.batch import Batch, Bucket, Description
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.spans import BLANK_PAGE, FIRST_PAGE, Grid, Span

log = logging.getLogger("unmask.model")

ROWS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# A prefill needs logits for only a few rows, so each size also gets graphs for these wanted counts.
FEW_WANTED = (32, 256)
_TABLE_WORDS = 2**19  # the buffer space for one pass's page tables and adjustments
_CHECKED_KEYS = 600

Result = TypeVar("Result")
Capture = Callable[[Callable[[], Result]], Callable[[], Result]]

# Graphs are never destroyed, even unused ones: that would free the cuBLAS workspace they all share.
_permanent_graphs: list[torch.cuda.CUDAGraph] = []


class Passes(Protocol):
    """The interface that `Graphs` needs from a runner."""

    network: Decoder
    cache: KVCache

    def describe(self, spans: Sequence[Span], bucket: Bucket | None = None) -> Description: ...

    def whole_pass(self, batch: Batch) -> Tensor: ...

    def last_logits(self, rows: slice) -> Tensor: ...


def buckets_up_to(largest: Bucket) -> list[Bucket]:
    """Return the shapes to capture, the cheapest first."""
    return [
        Bucket(rows, wanted)
        for rows in ROWS
        if rows <= largest.rows
        for wanted in sorted({min(count, rows, largest.wanted) for count in (*FEW_WANTED, rows)})
    ]


class Graphs:
    """Holds one CUDA graph per bucket, all captured at start-up."""

    def __init__(self) -> None:
        self.replays: dict[Bucket, Callable[[], Tensor]] = {}  # the cheapest first

    def make_buffer(self, passes: Passes, largest: Bucket) -> None:
        """Allocate the input buffer. Only one graph runs at a time, so they all share it."""
        self._passes = passes
        words = len(passes.describe([Span([0], 0, [0])], largest).values) + _TABLE_WORDS
        self._buffer = torch.zeros(words, dtype=torch.int64, device=passes.network.device)

    def capture(self, passes: Passes, largest: Bucket, capture: Capture[Tensor]) -> None:
        """Capture each bucket, and keep the graphs that agree with an eager pass."""
        buckets = buckets_up_to(largest)
        self.make_buffer(passes, buckets[-1])
        for layer in passes.cache.layers:
            layer[:, FIRST_PAGE : FIRST_PAGE + _CHECKED_KEYS].normal_()
        problems = []
        for bucket in reversed(buckets):  # largest first, so that the others reuse its memory
            try:
                replay = self._capture(bucket, capture)
                self._check(bucket, replay)
                self.replays = {bucket: replay} | self.replays
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                problems.append(f"{bucket}: {cause}")
        if problems:
            log.warning(
                "%d of %d CUDA graphs are unusable, so those passes run eagerly (%s)",
                len(problems),
                len(buckets),
                problems[0],
            )

    def bucket_for(self, spans: Sequence[Span]) -> Bucket | None:
        rows = sum(len(span.tokens) for span in spans)
        wanted = sum(len(span.wanted) for span in spans)
        for bucket in self.replays:
            if rows <= bucket.rows and wanted <= bucket.wanted and len(spans) <= bucket.spans:
                return bucket
        return None

    def replay(self, spans: Sequence[Span]) -> Tensor | None:
        """Replay a graph and return its samples table, or None if no graph fits.

        The table is valid until the next pass.
        """
        if not self.replays or not (bucket := self.bucket_for(spans)):
            return None
        if any(span.images for span in spans):  # the vision tower is in no graph
            return None
        description = self._passes.describe(spans, bucket)
        if len(description.values) > len(self._buffer):
            return None
        description.upload(self._buffer)
        return self.replays[bucket]()

    def _capture(self, bucket: Bucket, capture: Capture[Tensor]) -> Callable[[], Tensor]:
        description = self._passes.describe([_synthetic_span(self._passes, 1, 1)], bucket)
        description.upload(self._buffer)
        batch = description.batch(self._buffer)
        return capture(lambda: self._passes.whole_pass(replace(batch, memo={})))

    def _check(self, bucket: Bucket, replay: Callable[[], Tensor]) -> None:
        """Compare a replay with an eager pass, on two new spans followed by padding."""
        passes = self._passes
        rows = bucket.rows - 3
        wanted = min(rows, bucket.wanted - 1)
        spans = [
            _synthetic_span(passes, rows - 5, max(1, wanted - 5)),
            _synthetic_span(passes, 5, 1),
        ]
        compared = slice(0, min(32, sum(len(span.wanted) for span in spans)))
        passes.whole_pass(passes.describe(spans).on(passes.network.device))
        expected = passes.last_logits(compared).float().clone()
        passes.last_logits(compared).zero_()
        passes.describe(spans, bucket).upload(self._buffer)
        replay()
        errors = (passes.last_logits(compared) - expected).norm(dim=1) / expected.norm(dim=1)
        # Use the median, since rounding may route a row to another expert.
        error = errors.median().item()
        # Even float32 needs some slack, because int8 matmuls quantize their activations.
        tolerance = 0.03 if passes.network.dtype == torch.float32 else 0.1
        if not error < tolerance:
            raise RuntimeError(f"it differs from the eager pass by {error:.0%}")


def _synthetic_span(passes: Passes, rows: int, wanted: int) -> Span:
    """Return a synthetic span that attends to some cached keys and writes none."""
    arch = passes.network.architecture
    rows = min(rows, arch.context)
    wanted = min(wanted, rows)
    cached = min(_CHECKED_KEYS, arch.context - rows, passes.cache.capacity)
    if arch.experts:  # a router that works by blocks skips any rows before the first block's start
        cached -= cached % arch.experts.block_size
    table = [*range(FIRST_PAGE, FIRST_PAGE + cached), *[BLANK_PAGE] * rows]
    return Span(
        [(7919 * (rows + row) + 11) % arch.vocab_size for row in range(rows)],
        start=cached,
        wanted=range(cached + rows - wanted, cached + rows),
        pages=table,
        grid=Grid(rows, -cached % rows),  # a single block
        window_pages=table[: passes.cache.shape.window_capacity or 0],
        is_context=True,  # so that it saves no step state, which would overwrite the blank page's
    )


def capture_on_cuda(work: Callable[[], Result], pool: Any = None) -> Callable[[], Result]:
    """Capture `work` in a CUDA graph, and return a function that replays it.

    With no `pool`, the graph is permanent. A graph in another memory `pool` is for timing, and must
    be destroyed before any permanent one is captured.
    """
    stream, shared_pool = _capture_stream_and_pool()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # warm up: libraries initialize on first use, which cannot be captured
        if pool is None:
            _permanent_graphs.append(graph)
            torch.cuda.empty_cache()  # the allocator cannot do this itself during a capture
        graph.capture_begin(pool=shared_pool if pool is None else pool)
        try:
            output = work()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Result:
        graph.replay()
        return output

    return replay


@functools.cache
def _capture_stream_and_pool() -> tuple[torch.cuda.Stream, Any]:
    """Return the stream and the memory pool that all graphs share.

    Only one graph runs at a time, and cuBLAS allocates a workspace for each stream.
    """
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()
