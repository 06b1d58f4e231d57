"""Graphs replay passes at fixed shapes and fixed addresses.

A pass on a GPU is hundreds of small launches, which take longer than reading the weights. A graph
is chosen by a batch's total rows and wanted rows alone. The kernels read all else from the batch,
so one graph serves any mix of spans, of any lengths, with any sampling.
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
# A pass that fills the cache wants the logits of few rows, so each size has graphs for these too.
FEW_WANTED = (32, 256)
_TABLE_WORDS = 2**19  # of page tables and adjustments in one pass
_CHECKED_KEYS = 600

Result = TypeVar("Result")
Capture = Callable[[Callable[[], Result]], Callable[[], Result]]

# Even one that is dropped is never destroyed, which would free the cuBLAS workspace of them all.
_lasting: list[torch.cuda.CUDAGraph] = []


class Passes(Protocol):
    """Graphs record the passes of a runner."""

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
        for wanted in sorted({min(each, rows, largest.wanted) for each in (*FEW_WANTED, rows)})
    ]


class Graphs:
    """This holds a graph for each bucket, so that nothing is built while serving."""

    def __init__(self) -> None:
        self.replays: dict[Bucket, Callable[[], Tensor]] = {}  # the cheapest first

    def make_buffer(self, passes: Passes, largest: Bucket) -> None:
        """One graph runs at a time, so all read their batch from the same buffer."""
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
        for bucket in reversed(buckets):  # the largest first, whose memory the others reuse
            try:
                replay = self._capture(bucket, capture)
                self._check(bucket, replay)
                self.replays = {bucket: replay} | self.replays
            except RuntimeError as error:
                problems.append(f"{bucket}: {str(error).strip().splitlines()[0]}")
        if problems:
            log.warning(
                "%d of %d CUDA graphs are unusable, so those passes run eagerly (%s)",
                *(len(problems), len(buckets), problems[0]),
            )

    def bucket_for(self, spans: Sequence[Span]) -> Bucket | None:
        rows = sum(len(span.tokens) for span in spans)
        wanted = sum(len(span.wanted) for span in spans)
        for bucket in self.replays:
            if rows <= bucket.rows and wanted <= bucket.wanted and len(spans) <= bucket.spans:
                return bucket
        return None

    def replay(self, spans: Sequence[Span]) -> Tensor | None:
        """Return the table of samples, which lasts until the next pass. If no graph fits, None."""
        if not self.replays or not (bucket := self.bucket_for(spans)):
            return None
        description = self._passes.describe(spans, bucket)
        if len(description.values) > len(self._buffer):
            return None
        description.upload(self._buffer)
        return self.replays[bucket]()

    def _capture(self, bucket: Bucket, capture: Capture[Tensor]) -> Callable[[], Tensor]:
        description = self._passes.describe([_checked_span(self._passes, 1, 1)], bucket)
        description.upload(self._buffer)
        batch = description.batch(self._buffer)
        return capture(lambda: self._passes.whole_pass(replace(batch, memo={})))

    def _check(self, bucket: Bucket, replay: Callable[[], Tensor]) -> None:
        """Compare on two spans that the capture never saw, with padding after them."""
        passes = self._passes
        rows = bucket.rows - 3
        wanted = min(rows, bucket.wanted - 1)
        spans = [_checked_span(passes, rows - 5, max(1, wanted - 5)), _checked_span(passes, 5, 1)]
        compared = slice(0, min(32, sum(len(span.wanted) for span in spans)))
        passes.whole_pass(passes.describe(spans).on(passes.network.device))
        expected = passes.last_logits(compared).float().clone()
        passes.last_logits(compared).zero_()
        passes.describe(spans, bucket).upload(self._buffer)
        replay()
        errors = (passes.last_logits(compared) - expected).norm(dim=1) / expected.norm(dim=1)
        # The median, since rounding may send a row to another expert.
        error = errors.median().item()
        if not error < (0.03 if passes.network.dtype == torch.float32 else 0.1):  # int8 rounds too
            raise RuntimeError(f"it differs from the eager pass by {error:.0%}")


def _checked_span(passes: Passes, rows: int, wanted: int) -> Span:
    """Return a span with some cached keys before it, of which it stores none."""
    shape = passes.network.architecture
    rows = min(rows, shape.context)
    wanted = min(wanted, rows)
    cached = min(_CHECKED_KEYS, shape.context - rows, passes.cache.capacity)
    table = [*range(FIRST_PAGE, FIRST_PAGE + cached), *[BLANK_PAGE] * rows]
    return Span(
        [(7919 * (rows + row) + 11) % shape.vocab_size for row in range(rows)],
        start=cached,
        wanted=range(cached + rows - wanted, cached + rows),
        pages=table,
        grid=Grid(rows, -cached % rows),  # one block, which is context and so leaves no state
        window_pages=table[: passes.cache.shape.window_capacity or 0],
    )


def capture_on_cuda(work: Callable[[], Result], pool: Any = None) -> Callable[[], Result]:
    """A graph with another memory `pool` is for timing, and must go before a lasting one comes."""
    stream, lasting_pool = _capture_stream_and_memory()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up on first use, which cannot be captured
        if pool is None:
            _lasting.append(graph)
            torch.cuda.empty_cache()  # which a capture cannot do when memory runs out
        graph.capture_begin(pool=lasting_pool if pool is None else pool)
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
def _capture_stream_and_memory() -> tuple[torch.cuda.Stream, Any]:
    """All graphs share these: one runs at a time, and cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()
