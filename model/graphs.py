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

from model.spans import Span
from model.transformer import Batch, Transformer

log = logging.getLogger("unmask.model")

SPAN_ROWS = 32
SPAN_COUNTS = (1, 2, 4, 8, 16, 32)
KEY_COUNTS = (128, 256, 512, 1024, 2048, 4096)
SCRATCH_SLOTS = SPAN_ROWS * SPAN_COUNTS[-1]  # at the pool's end, for the spans' own K/V
_MOST_KEYS = 16384  # over a bucket's spans, which bounds the memory that a layer gathers

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]


class Bucket(NamedTuple):
    spans: int
    keys: int


class StaticStep:
    """One bucket's input buffer, and a forward pass that reads nothing else."""

    def __init__(self, model: Transformer, pool: Tensor, bucket: Bucket) -> None:
        self.model, self.pool, self.bucket = model, pool, bucket
        self.scratch = pool.shape[2] - SCRATCH_SLOTS
        self.inputs = torch.zeros(
            bucket.spans, 2 * SPAN_ROWS + 1 + bucket.keys, dtype=torch.long, device=pool.device
        )
        self.replay: Forward = self.forward
        self.load([])

    def load(self, spans: Sequence[Span]) -> None:
        """A row is tokens, positions, the number of keys, and the slot of each key."""
        inputs = np.zeros(self.inputs.shape, dtype=np.int64)
        tokens, positions, key_counts, slots = np.split(inputs, self._columns(), axis=1)
        # Padding points at a slot that this pass writes: masking cannot hide a NaN.
        key_counts[:], slots[:] = 1, self.scratch
        for n, span in enumerate(spans):
            count, own = len(span.tokens), self.scratch + n * SPAN_ROWS
            first = span.slots.start if span.slots else 0
            tokens[n, :count] = span.tokens
            positions[n, :count] = np.arange(span.start, span.start + count)
            key_counts[n] = span.keys
            slots[n, : span.keys] = np.arange(first, first + span.keys)
            slots[n, span.start : span.start + count] = np.arange(own, own + count)
        self.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)

    def forward(self) -> Tensor:
        """[spans * SPAN_ROWS, width]. All rows are kept: in a step they are nearly free."""
        tokens, positions, key_counts, slots = self.inputs.tensor_split(self._columns(), 1)
        (spans, keys), pool, slots = self.bucket, self.pool, slots.flatten()
        kv_heads, size = pool.shape[1] // 2, pool.shape[3]
        hidden = torch.arange(keys, device=pool.device) >= key_counts
        mask = pool.new_zeros(spans, keys).masked_fill_(hidden, -torch.inf)[:, None, None]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, fresh = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads :]
            pool[layer, :, self.scratch : self.scratch + len(qkv)] = fresh.transpose(0, 1)
            gathered = pool[layer].index_select(1, slots).view(2, kv_heads, spans, keys, size)
            k, v = gathered.transpose(1, 2)
            # Heads that share K/V become more rows, because the masked kernel has no GQA.
            q = queries.view(spans, SPAN_ROWS, kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
            return (
                mixed.unflatten(2, (SPAN_ROWS, -1))
                .transpose(1, 2)
                .reshape(len(qkv), -1)
                .contiguous()
            )

        return self.model(Batch(tokens.flatten(), positions.flatten(), None, attend))

    @staticmethod
    def _columns() -> list[int]:
        return [SPAN_ROWS, 2 * SPAN_ROWS, 2 * SPAN_ROWS + 1]


class StepGraphs:
    def __init__(self) -> None:
        self.steps: dict[Bucket, StaticStep] = {}  # the cheapest first

    def build(
        self,
        model: Transformer,
        pool: Tensor,
        capture: Capture,
        eager: Callable[[Sequence[Span]], Tensor],
    ) -> None:
        """Capture each bucket that the pool can fill, and keep those that agree with `eager`."""
        longest = min(model.architecture.context, pool.shape[2] - SCRATCH_SLOTS)
        buckets = [
            Bucket(spans, keys)
            for spans in SPAN_COUNTS
            for keys in KEY_COUNTS
            if spans * keys <= _MOST_KEYS and keys // 2 < longest
        ]
        pool[:, :, : min(longest, KEY_COUNTS[-1])].normal_()
        problems = []
        for bucket in reversed(buckets):  # the largest first, whose memory the others reuse
            try:
                step = StaticStep(model, pool, bucket)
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
            is_step = len(span.tokens) <= SPAN_ROWS and not span.keep and not span.causal_block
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


def run_step(step: StaticStep, spans: Sequence[Span]) -> Tensor:
    """The wanted rows, copied out before another graph can overwrite them."""
    step.load(spans)
    rows = [n * SPAN_ROWS + at - span.start for n, span in enumerate(spans) for at in span.wanted]
    return step.replay()[torch.tensor(rows).to(step.pool.device, non_blocking=True)]


def _check(step: StaticStep, keys: int, eager: Callable[[Sequence[Span]], Tensor]) -> None:
    """On inputs that the capture never saw, with padding in both rows and keys."""
    count, vocabulary = min(SPAN_ROWS - 1, keys), step.model.architecture.vocab_size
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
    ours, expected = run_step(step, spans).float(), eager(spans).float()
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
