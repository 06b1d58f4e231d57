"""Block steps at fixed shapes and fixed addresses, so that a CUDA graph can replay them.

A step on a GPU is some thousand small launches, which take longer than reading the weights. Only
`cuda_graph_capture` needs a GPU: the rest runs, and is tested, on any device.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.features import Features
from model.spans import Span
from model.transformer import Batch, Transformer

log = logging.getLogger("unmask.model")

MOST_ROWS = 32
SPAN_COUNTS = (1, 2, 4, 8, 16, 32)
MOST_SPANS = SPAN_COUNTS[-1]
KEY_COUNTS = (128, 256, 512, 1024, 2048, 4096)
SCRATCH_SLOTS = MOST_ROWS * MOST_SPANS  # at the pool's end, for K/V that are not kept
_MOST_KEYS = 16384  # over a bucket's spans, which bounds the memory that a layer gathers

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]


class Bucket(NamedTuple):
    spans: int
    keys: int


class StaticStep:
    """One bucket's input buffer, and a forward pass that reads nothing else."""

    def __init__(
        self, model: Transformer, pool: Tensor, features: Features, bucket: Bucket, rows: int
    ) -> None:
        self.features = features
        self.model, self.pool, self.bucket, self.rows = model, pool, bucket, rows
        # For each span: four numbers a row (its token, its position, how many keys it sees and
        # where its K/V go), then the slot of each key.
        self._columns = [rows, 2 * rows, 3 * rows, 4 * rows]
        shape = (bucket.spans, 4 * rows + bucket.keys)
        self.inputs = torch.zeros(shape, dtype=torch.long, device=pool.device)
        self.replay: Forward = self.forward
        self._load([])

    def run(self, spans: Sequence[Span]) -> Tensor:
        """The wanted rows, copied out before another graph can overwrite them."""
        self._load(spans)
        rows = [n * self.rows + at - s.start for n, s in enumerate(spans) for at in s.wanted]
        return self.replay()[torch.tensor(rows).to(self.pool.device, non_blocking=True)]

    def _load(self, spans: Sequence[Span]) -> None:
        inputs = np.zeros(self.inputs.shape, dtype=np.int64)
        tokens, positions, seen, stores, slots = np.split(inputs, self._columns, axis=1)
        scratch = self.pool.shape[2] - SCRATCH_SLOTS
        stores[:] = np.arange(scratch, scratch + stores.size).reshape(stores.shape)
        seen[:] = 1
        for n, span in enumerate(spans):
            count, first = len(span.tokens), span.slots.start if span.slots else 0
            own = range(span.start, span.stop)
            tokens[n, :count], positions[n, :count] = span.tokens, own
            seen[n, :count] = (
                [min(span.keys, span.grid.ceiling(at + 1)) for at in own]
                if span.grid
                else span.keys
            )
            if span.keep and span.slots:
                stores[n, :count] = span.slots[span.start : span.stop]
            slots[n, : span.keys] = np.arange(first, first + span.keys)
            slots[n, span.start : span.stop] = stores[n, :count]
        # Padding points at a slot that this pass writes: masking cannot hide a NaN.
        for n in range(len(inputs)):
            slots[n, spans[n].keys if n < len(spans) else 0 :] = stores[n, 0]
        self.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)

    def forward(self) -> Tensor:
        """[spans * rows, width]. All rows are kept: in a step they are nearly free."""
        tokens, positions, seen, stores, slots = (
            part.flatten() for part in self.inputs.tensor_split(self._columns, 1)
        )
        (spans, keys), pool, rows = self.bucket, self.pool, self.rows
        kv_heads, size = pool.shape[1] // 2, pool.shape[3]
        # Heads that share K/V become more rows, because the masked kernel has no GQA.
        group = self.model.architecture.heads // kv_heads
        limits = seen[:, None].expand(-1, group).reshape(spans, 1, -1, 1)
        hidden = torch.arange(keys, device=pool.device) >= limits
        mask = pool.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, fresh = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads :]
            pool[layer].index_copy_(1, stores, fresh.transpose(0, 1))
            gathered = pool[layer].index_select(1, slots).view(2, kv_heads, spans, keys, size)
            k, v = gathered.transpose(1, 2)
            q = queries.view(spans, rows, kv_heads, group, size).transpose(1, 2).flatten(2, 3)
            mixed = F.scaled_dot_product_attention(q, k, v, mask).unflatten(2, (rows, group))
            return mixed.transpose(1, 2).reshape(len(qkv), -1).contiguous()

        return self.model(Batch(tokens, positions, None, attend, self.features.writer(stores)))


class StepGraphs:
    def __init__(self, rows: int, most_spans: int) -> None:
        self.most_spans = most_spans
        self.rows = rows  # that each span is padded to
        self.steps: dict[Bucket, StaticStep] = {}  # the cheapest first

    def build(
        self,
        model: Transformer,
        pool: Tensor,
        features: Features,
        capture: Capture,
        eager: Callable[[Sequence[Span]], Tensor],
    ) -> None:
        """Capture each bucket that the pool can fill, and keep those that agree with `eager`."""
        longest = min(model.architecture.context, pool.shape[2] - SCRATCH_SLOTS)
        buckets = [
            Bucket(spans, keys)
            for spans in SPAN_COUNTS
            for keys in KEY_COUNTS
            if spans * keys <= _MOST_KEYS and keys // 2 < longest and spans // 2 < self.most_spans
        ]
        pool[:, :, : min(longest, KEY_COUNTS[-1])].normal_()
        problems = []
        for bucket in reversed(buckets):  # the largest first, whose memory the others reuse
            try:
                step = StaticStep(model, pool, features, bucket, self.rows)
                step.replay = capture(step.forward)
                _check(step, min(bucket.keys - 1, longest), eager)
                self.steps = {bucket: step} | self.steps
            except RuntimeError as error:
                problems.append(f"{bucket}: {str(error).strip().splitlines()[0]}")
        if problems:
            log.warning(
                "%d of %d CUDA graphs are unusable, so those steps run eagerly (%s)",
                *(len(problems), len(buckets), problems[0]),
            )

    def group(self, spans: Sequence[Span]) -> list[tuple[StaticStep | None, list[int]]]:
        """The spans' indices in as few groups as there can be. None is for the eager pass."""
        groups: list[tuple[StaticStep | None, list[int]]] = []
        rest, keys = [], 0
        for index, span in enumerate(spans):
            is_step = len(span.tokens) <= self.rows
            members = groups[-1][1] if groups else []
            if is_step and members and (step := self._fit(len(members) + 1, max(keys, span.keys))):
                groups[-1], keys = (step, [*members, index]), max(keys, span.keys)
            elif is_step and (step := self._fit(1, span.keys)):
                groups.append((step, [index]))
                keys = span.keys
            else:
                rest.append(index)
        return [*groups, (None, rest)] if rest else groups

    def _fit(self, spans: int, keys: int) -> StaticStep | None:
        fitting = (s for b, s in self.steps.items() if b.spans >= spans and b.keys >= keys)
        return next(fitting, None)


def _check(step: StaticStep, keys: int, eager: Callable[[Sequence[Span]], Tensor]) -> None:
    """On inputs that the capture never saw, with padding in both rows and keys."""
    count, vocabulary = min(max(1, step.rows - 1), keys), step.model.architecture.vocab_size
    start = (keys - count) // 2
    spans = [
        Span(
            [(7919 * (n * count + row) + 11) % vocabulary for row in range(count)],
            start,
            wanted=range(start, start + count),
            slots=range(keys),
        )
        for n in range(step.bucket.spans)
    ]
    ours, expected = step.run(spans).float(), eager(spans).float()
    error = ((ours - expected).norm() / expected.norm()).item()
    if not error < (0.03 if step.pool.dtype == torch.float32 else 0.1):  # int8 rounds too
        raise RuntimeError(f"it differs from the eager pass by {error:.0%}")


def cuda_graph_capture() -> Capture:
    memory = torch.cuda.graph_pool_handle()  # shared, since one graph runs at a time

    def capture(forward: Forward) -> Forward:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            forward()  # libraries set themselves up on first use, which cannot be captured
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture
