"""Graphs replay steps at fixed shapes and fixed addresses.

A step on a GPU is hundreds of small launches, which take longer than reading the weights. Only
`capture_on_cuda` needs a GPU: the rest runs, and is tested, on any device.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from model.batch import Batch, Description, Padding
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.spans import FIRST_PAGE, Span

log = logging.getLogger("unmask.model")

SPAN_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Attention that gathers its keys needs a graph for each of these too, and so has fewer spans.
KEY_COUNTS = (128, 256, 512, 1024, 2048, 4096)

Result = TypeVar("Result")
Capture = Callable[[Callable[[], Result]], Callable[[], Result]]


class Output(NamedTuple):
    """A pass gives these for its wanted rows. From a graph, padding may follow those."""

    hidden: Tensor  # [wanted, width]
    sampled: Tensor | None = None  # [wanted, fields of Prediction], if the pass samples too
    writes: Tensor | None = None  # as in `Conditioning`, if the model conditions itself


class Limits(NamedTuple):
    """These bound one graph, over all its spans, and so the memory that the graphs keep."""

    rows: int
    gathered_keys: int


LIMITS, LEAN_LIMITS = Limits(1024, 16384), Limits(256, 4096)
_MOST_PAGES = 2**18  # in the tables of one graph
# Even one that is dropped is never destroyed, which would free the cuBLAS workspace of them all.
_lasting: list[torch.cuda.CUDAGraph] = []


class Passes(Protocol):
    """Graphs record the passes of a runner."""

    network: Decoder
    cache: KVCache

    def describe(self, spans: Sequence[Span], padding: Padding | None = None) -> Description: ...

    def compute(self, batch: Batch) -> Output: ...


class Graph:
    """A graph has one buffer for its batch, and a pass that reads nothing else."""

    def __init__(
        self, passes: Passes, padding: Padding, longest: int, capture: Capture[Output]
    ) -> None:
        self.passes, self.padding = passes, padding
        self.most_pages = min(padding.spans * (padding.keys or longest), _MOST_PAGES)
        description = passes.describe([], padding)
        tables = 1 if passes.cache.shape.window_capacity is None else 2
        size = len(description.values) + (0 if padding.keys else tables * self.most_pages)
        self.buffer = torch.zeros(size, dtype=torch.int64, device=passes.network.device)
        description.upload(self.buffer)
        batch = description.batch(self.buffer)
        self.replay = capture(lambda: passes.compute(replace(batch, memo={})))

    def run(self, spans: Sequence[Span]) -> Output:
        """The output lasts until any graph next runs."""
        self.passes.describe(spans, self.padding).upload(self.buffer)
        return self.replay()


class Graphs:
    """This holds a graph for each padded shape, so that nothing is built while serving."""

    def __init__(self) -> None:
        self.by_shape: dict[Padding, Graph] = {}  # for each number of rows, the cheapest first

    def capture(
        self,
        passes: Passes,
        step_shapes: Mapping[int, int],
        limits: Limits,
        capture: Capture[Output],
    ) -> None:
        """Capture each shape that can occur, and keep the graphs that agree with an eager pass.

        `step_shapes` has the most spans for each number of rows that a usual step can have.
        """
        network, cache = passes.network, passes.cache
        longest = min(network.architecture.context, cache.capacity)
        shapes = graph_shapes(step_shapes, limits, longest, network.backend.reads_pages_in_place)
        for layer in cache.layers:
            layer[:, FIRST_PAGE : FIRST_PAGE + min(longest, KEY_COUNTS[-1])].normal_()
        problems = []
        for shape in reversed(shapes):  # the largest first, whose memory the others reuse
            try:
                graph = Graph(passes, shape, longest, capture)
                _check(graph, min((shape.keys or 600) - 1, longest))
                self.by_shape = {shape: graph} | self.by_shape
            except RuntimeError as error:
                problems.append(f"{shape}: {str(error).strip().splitlines()[0]}")
        if problems:
            log.warning(
                "%d of %d CUDA graphs are unusable, so those steps run eagerly (%s)",
                *(len(problems), len(shapes), problems[0]),
            )

    def find(self, spans: Sequence[Span]) -> Graph | None:
        """Give the cheapest graph that holds all the spans, which then read the weights once."""
        if not self.by_shape:
            return None
        rows, keys = max(len(span.tokens) for span in spans), [span.keys for span in spans]
        for shape, graph in self.by_shape.items():
            is_short = max(keys) <= shape.keys if shape.keys else sum(keys) <= graph.most_pages
            if shape.spans >= len(spans) and shape.rows >= rows and is_short:
                return graph
        return None


def graph_shapes(
    step_shapes: Mapping[int, int], limits: Limits, longest: int, in_place: bool
) -> list[Padding]:
    counts = [spans for spans in SPAN_COUNTS if in_place or spans.bit_count() == 1]
    lengths = [keys for keys in KEY_COUNTS if keys // 2 < longest] or KEY_COUNTS[:1]
    return [
        Padding(spans, rows, keys)
        for rows, most_spans in sorted(step_shapes.items())
        for fewer, spans in zip([0, *counts], counts, strict=False)
        for keys in ([0] if in_place else lengths)
        if fewer < most_spans
        if spans * rows <= limits.rows and spans * keys <= limits.gathered_keys
    ]


def _check(graph: Graph, keys: int) -> None:
    """Compare on inputs that the capture never saw, with padding in both rows and keys."""
    passes, count = graph.passes, min(max(1, graph.padding.rows - 1), keys)
    start, network = (keys - count) // 2, passes.network
    windowed = passes.cache.shape.window_capacity or 0
    spans = [
        Span(
            [
                (7919 * (n * count + row) + 11) % network.architecture.vocab_size
                for row in range(count)
            ],
            start,
            wanted=range(start, start + count),
            pages=range(FIRST_PAGE, FIRST_PAGE + keys),
            window_pages=range(FIRST_PAGE, FIRST_PAGE + min(keys, windowed)),
        )
        for n in range(graph.padding.spans)
    ]
    expected = passes.compute(passes.describe(spans).on(network.device)).hidden.float()
    ours = graph.run(spans).hidden[: len(expected)].float()
    error = ((ours - expected).norm() / expected.norm()).item()
    if not error < (0.03 if network.dtype == torch.float32 else 0.1):  # int8 rounds too
        raise RuntimeError(f"it differs from the eager pass by {error:.0%}")


def capture_on_cuda(work: Callable[[], Result], lasting: bool = True) -> Callable[[], Result]:
    """A graph that is not `lasting` has memory of its own, and must go before one that is comes."""
    stream, memory = _capture_stream_and_memory()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    if lasting:
        _lasting.append(graph)
    with torch.cuda.graph(graph, pool=memory if lasting else None, stream=stream):
        output = work()

    def replay() -> Result:
        graph.replay()
        return output

    return replay


@functools.cache
def _capture_stream_and_memory() -> tuple[torch.cuda.Stream, Any]:
    """All graphs share these: one runs at a time, and cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()
