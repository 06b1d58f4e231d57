"""Graphs replay steps at fixed shapes and fixed addresses.

A step on a GPU is some thousand small launches, which take longer than reading the weights. Only
`capture_on_cuda` needs a GPU: the rest runs, and is tested, on any device.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.batch import Description, Padding
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.spans import FIRST_PAGE, Span

log = logging.getLogger("unmask.model")

STEP_ROWS = 32  # a longer span runs eagerly
SPAN_COUNTS = (1, 2, 4, 8, 16, 32)
KEY_COUNTS = (128, 256, 512, 1024, 2048, 4096)

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]
Eager = Callable[[Sequence[Span]], Tensor]


class Limits(NamedTuple):
    """These bound one graph, over all its spans, and so the memory that the graphs keep."""

    rows: int
    keys: int


LIMITS, LEAN_LIMITS = Limits(1024, 16384), Limits(256, 4096)


class Graph:
    """A graph has one buffer for its batch, and a forward pass that reads nothing else."""

    def __init__(
        self, network: Decoder, cache: KVCache, padding: Padding, capture: Capture
    ) -> None:
        self.network, self.cache, self.padding = network, cache, padding
        description = Description([], cache.capacity, padding)
        self.buffer = description.values.to(network.device, copy=True)
        self.batch = description.batch(self.buffer)
        if (embedded := network.embedding.look_up_on_host(description.tokens)) is not None:
            self.batch.embedded = embedded.to(network.device)
        self.replay = capture(lambda: network(replace(self.batch, memo={}), cache))

    def run(self, spans: Sequence[Span]) -> Tensor:
        """Give the wanted rows, copied out before another graph can overwrite them."""
        description = Description(spans, self.cache.capacity, self.padding)
        self.buffer.copy_(description.values, non_blocking=True)
        if self.batch.embedded is not None:
            embedded = self.network.embedding.look_up_on_host(description.tokens)
            self.batch.embedded.copy_(embedded, non_blocking=True)  # type: ignore[arg-type]
        return self.replay()[: sum(len(span.wanted) for span in spans)].clone()


class Graphs:
    """This holds a graph for each padded shape, so that nothing is built while serving."""

    def __init__(self) -> None:
        self.by_shape: dict[Padding, Graph] = {}  # for each number of rows, the cheapest first

    def capture(
        self,
        network: Decoder,
        cache: KVCache,
        step_shapes: Mapping[int, int],
        limits: Limits,
        capture: Capture,
        eager: Eager,
    ) -> None:
        """Capture each shape that can occur, and keep the graphs that agree with `eager`.

        `step_shapes` has the most spans for each number of rows that a usual step can have.
        """
        longest = min(network.architecture.context, cache.capacity)
        shapes = graph_shapes(step_shapes, limits, longest)
        for layer in cache.layers:
            layer[:, FIRST_PAGE : FIRST_PAGE + min(longest, KEY_COUNTS[-1])].normal_()
        problems = []
        for shape in reversed(shapes):  # the largest first, whose memory the others reuse
            try:
                graph = Graph(network, cache, shape, capture)
                _check(graph, min(shape.keys - 1, longest), eager)
                self.by_shape = {shape: graph} | self.by_shape
            except RuntimeError as error:
                problems.append(f"{shape}: {str(error).strip().splitlines()[0]}")
        if problems:
            log.warning(
                "%d of %d CUDA graphs are unusable, so those steps run eagerly (%s)",
                *(len(problems), len(shapes), problems[0]),
            )

    def group(self, spans: Sequence[Span]) -> list[tuple[Graph | None, list[int]]]:
        """Put the spans' indices in as few groups as there can be. None is the eager pass."""
        groups: list[tuple[Graph | None, list[int]]] = []
        rest, rows, keys = [], 0, 0
        for index, span in enumerate(spans):
            members = groups[-1][1] if groups else []
            joined = max(rows, len(span.tokens)), max(keys, span.keys)
            if members and (graph := self._fit(len(members) + 1, *joined)):
                groups[-1], (rows, keys) = (graph, [*members, index]), joined
            elif graph := self._fit(1, len(span.tokens), span.keys):
                groups.append((graph, [index]))
                rows, keys = len(span.tokens), span.keys
            else:
                rest.append(index)
        return [*groups, (None, rest)] if rest else groups

    def _fit(self, spans: int, rows: int, keys: int) -> Graph | None:
        for shape, graph in self.by_shape.items():
            if shape.spans >= spans and shape.rows >= rows and shape.keys >= keys:
                return graph
        return None


def graph_shapes(step_shapes: Mapping[int, int], limits: Limits, longest: int) -> list[Padding]:
    return [
        Padding(spans, rows, keys)
        for rows, most_spans in sorted(step_shapes.items())
        for spans in SPAN_COUNTS
        for keys in KEY_COUNTS
        if rows <= STEP_ROWS and spans // 2 < most_spans
        if spans * rows <= limits.rows and spans * keys <= limits.keys
        if keys // 2 < longest or keys == KEY_COUNTS[0]
    ]


def _check(graph: Graph, keys: int, eager: Eager) -> None:
    """Compare on inputs that the capture never saw, with padding in both rows and keys."""
    count = min(max(1, graph.padding.rows - 1), keys)
    start, vocabulary = (keys - count) // 2, graph.network.architecture.vocab_size
    spans = [
        Span(
            [(7919 * (n * count + row) + 11) % vocabulary for row in range(count)],
            start,
            wanted=range(start, start + count),
            pages=range(FIRST_PAGE, FIRST_PAGE + keys),
        )
        for n in range(graph.padding.spans)
    ]
    ours, expected = graph.run(spans).float(), eager(spans).float()
    error = ((ours - expected).norm() / expected.norm()).item()
    if not error < (0.03 if graph.network.dtype == torch.float32 else 0.1):  # int8 rounds too
        raise RuntimeError(f"it differs from the eager pass by {error:.0%}")


def capture_on_cuda(forward: Forward) -> Forward:
    stream, memory = _capture_stream_and_memory()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()  # libraries set themselves up on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory, stream=stream):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def _capture_stream_and_memory() -> tuple[torch.cuda.Stream, Any]:
    """All graphs share these: one runs at a time, and cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()
