"""Start-up test cases for each operation, with the model's own shapes and random values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.base import Backend, Choices, ExpertOutputs, Routing
from model.batch import STEP_ROWS, Batch, CacheShape, Description
from model.families.architecture import Heads
from model.layers.rope import cos_sin_table
from model.quant.groups import base_format
from model.quant.quantizer import quantize
from model.quant.weights import Weight, dequantize
from model.runtime.plan import Plan
from model.sampling import SAMPLED_FIELDS, Head, whole_chunk
from model.spans import FIRST_PAGE, Adjustment, Grid, Sampling, Span

_CACHED_KEYS = 1000
_CANVAS_ROWS = 256
# Test weights repeat this many distinct rows (a prime), so even a head is quick to build and check.
_DISTINCT_ROWS = 509
_CHECKED_OUTPUTS = 16384  # how many of an LM head's outputs to compare, evenly spaced
# These settings give results that do not depend on the noise, which differs between back ends.
_SAMPLINGS = (
    Sampling(uncertainty="entropy"),
    Sampling(top_k=20, top_p=0.9, tempered=True, uncertainty="margin"),
    Sampling(temperature=0.7, top_k=1, seed=1),
)
_SCHEDULED_SAMPLINGS = (
    Sampling(uncertainty="entropy", schedule_temperature=0.4),
    Sampling(temperature=1.0, top_k=1, uncertainty="entropy", schedule_temperature=0.8),
)
_ADJUSTMENT = Adjustment(
    written=(9, 9, 3),
    draft=(),
    prompt=(8,),
    presence=0.2,
    frequency=0.1,
    repetition=1.1,
    bias=((4, 1.5),),
    barred=(10,),
    suppressed_rows=4,
)


class Case(NamedTuple):
    """One test case for one back end. Every back end gets the same input values."""

    rows: int
    results: Callable[[], list[Tensor]]  # runs the operation, without modifying its inputs
    # The fields below are only for kernels with tiles to autotune.
    tuned: Choices = ()
    timed: Callable[[], Sequence[Callable[[], object]]] | None = None  # calls to time in turn


Cases = Callable[[Backend], Iterator[Case]]


class Matrix(NamedTuple):
    format: str
    outputs: int
    inputs: int
    is_gated: bool
    max_rows: int


class Trials:
    def __init__(self, plan: Plan, row_counts: Sequence[int], cold_bytes: int = 0) -> None:
        """Timing cycles through copies of a weight that total `cold_bytes`, to avoid L2 hits."""
        self.plan = plan
        self.arch = plan.architecture
        self.row_counts = row_counts
        self.cold_bytes = cold_bytes
        heads_by_window = {heads.window: heads for heads in self.arch.layer_heads}
        self.attention_types = list(heads_by_window.values())

    def operations(self) -> dict[str, Cases]:
        """Return the cases for each operation that the model uses.

        Matmuls are keyed by base format.
        """
        operations: dict[str, Cases] = {
            "swiglu": self._swiglu,
            "rope": self._rope,
            "attention": self._attention,
            "norm": self._norm,
        }
        for format_ in self.plan.formats("head", "transposed_embedding", "matrix"):
            operations[format_] = partial(self._matmuls, format_)
        if self.arch.experts:
            operations["experts"] = self._experts
        return operations | {"sampler": self._sampler}

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return random values, seeded by the shape so that every back end gets the same ones."""
        generator = torch.Generator(self.plan.device).manual_seed(sum(shape))
        values = torch.empty(shape, dtype=dtype or self.plan.dtype, device=self.plan.device)
        return values.normal_(generator=generator)

    def _weight(self, format_: str, outputs: int, inputs: int) -> tuple[Weight, Tensor]:
        """Return a few distinct rows, and for each output the index of its row."""
        count = min(outputs, _DISTINCT_ROWS)
        rows = quantize(self._random(count, inputs).mul_(inputs**-0.5), format_, self.plan.device)
        return rows, torch.arange(outputs, device=self.plan.device) % count

    def _extreme_row_counts(self) -> list[int]:
        """Return the smallest and the largest row count.

        A kernel with no tiles has at most two variants: one for steps and one for larger passes.
        """
        return sorted({self.row_counts[0], self.row_counts[-1]})

    def _swiglu(self, backend: Backend) -> Iterator[Case]:
        def results(gate_up: Tensor) -> list[Tensor]:
            return [backend.swiglu(gate_up, lambda x, residual=None: x, self.arch.gelu)]

        for rows in self._extreme_row_counts():
            yield Case(rows, partial(results, self._random(rows, 2 * self.arch.mlp_width)))

    def _norm(self, backend: Backend) -> Iterator[Case]:
        width = self.arch.width
        eps = self.arch.norm_eps
        weights = self._random(4, width)

        def results(x: Tensor) -> list[Tensor]:
            normed = backend.norm(x, weights[0], eps)
            if not (experts := self.arch.experts) or not self.arch.has_sandwich_norms:
                return [normed]
            residual = x.flip(0)
            middle = backend.add_and_norm(residual, x, weights, eps)
            expert_weights = self._random(len(x), experts.active, dtype=torch.float32)
            routed = ExpertOutputs(self._random(len(x), experts.active, width), expert_weights)
            kinds = torch.arange(len(x), device=x.device) % 2
            merged = backend.merge_branches(
                residual, x, routed, weights[:3], self._random(2), kinds, weights[3], eps
            )
            return [normed, *middle, residual, merged]

        for rows in self._extreme_row_counts():
            yield Case(rows, partial(results, self._random(rows, width)))

    def _attention_inputs(self, rows: int, heads: Heads) -> tuple[Tensor, Batch, Tensor]:
        """Return qkv, a batch and a cache layer.

        Each block attends to all of its scattered pages. Half of a large pass is one masked
        prefill.
        """
        block = _CANVAS_ROWS if self.arch.is_self_conditioning else STEP_ROWS
        lengths = [rows]
        if rows >= 2 * block:
            lengths = [rows // 2, *[block] * (rows // 2 // block)]
        capacity = _CACHED_KEYS + rows
        spans = []
        first = _CACHED_KEYS
        for length in lengths:
            cached = [n * 7 % _CACHED_KEYS for n in range(_CACHED_KEYS)]
            pages = [FIRST_PAGE + page for page in (*cached, *range(first, first + length))]
            grid = Grid(4) if length > block else None
            spans.append(
                Span(
                    [0] * length,
                    start=_CACHED_KEYS,
                    wanted=[_CACHED_KEYS],
                    pages=pages,
                    keep=True,
                    grid=grid,
                )
            )
            first += length
        qkv = self._random(sum(lengths), self.arch.heads + 2 * heads.kv_heads, heads.size)
        batch = Description(spans, CacheShape(capacity)).on(self.plan.device)
        cache = self._random(2 * heads.kv_heads, FIRST_PAGE + capacity, heads.size)
        return qkv, batch, cache

    def _rope(self, backend: Backend) -> Iterator[Case]:
        def results(heads: Heads) -> list[Tensor]:
            qkv, batch, cache = self._attention_inputs(self.row_counts[0], heads)
            cos_sin = cos_sin_table(heads.rope, 2 * _CACHED_KEYS).to(self.plan.device)
            parts = 3 if self.arch.has_sandwich_norms else 2
            norms = self._random(parts * heads.size) if self.arch.qk_norm else None
            backend.rope(qkv, cos_sin, norms, self.arch.norm_eps, batch, cache)
            return [qkv, cache[:, FIRST_PAGE + _CACHED_KEYS :]]

        for heads in self.attention_types:
            yield Case(self.row_counts[0], partial(results, heads))

    def _attention(self, backend: Backend) -> Iterator[Case]:
        def results(qkv: Tensor, batch: Batch, cache: Tensor, window: int) -> list[Tensor]:
            return [backend.attention(qkv, replace(batch, memo={}), cache, window)]

        for heads in self.attention_types:
            for rows in self.row_counts:
                qkv, batch, cache = self._attention_inputs(rows, heads)
                run = partial(results, qkv, batch, cache, heads.window)
                yield Case(rows, run, backend.attention_choices(qkv, cache))

    def _matrices(self, *kinds: str) -> list[Matrix]:
        """Return each distinct matrix, as the loader will give it to the back end."""
        plan = self.plan
        matrices = []
        for name, (kind, tensors) in plan.parameters.items():
            if kind not in kinds:
                continue
            for format_, run in groupby(tensors, partial(plan.format_of, kind)):
                shapes = [tensors[tensor_name] for tensor_name in run]
                inputs = shapes[0][-1]
                outputs = sum(torch.Size(shape).numel() for shape in shapes) // inputs
                if kind == "transposed_embedding":
                    outputs, inputs = inputs, outputs
                max_rows = self.row_counts[-1] if kind in ("matrix", "experts") else plan.logit_rows
                is_gated = name.endswith("gate_up") and outputs % 2 == 0
                matrices.append(Matrix(format_, outputs, inputs, is_gated, max_rows))
        return list(dict.fromkeys(matrices))

    def _matmuls(self, base: str, backend: Backend) -> Iterator[Case]:
        for matrix in self._matrices("head", "transposed_embedding", "matrix"):
            if base_format(matrix.format) == base:
                yield from self._matmul(matrix, backend)
        for head in self._matrices("head"):
            if self.plan.shares_embedding and base_format(head.format) == base:
                yield from self._tied_table(head, backend)

    def _tied_table(self, head: Matrix, backend: Backend) -> Iterator[Case]:
        distinct, order = self._weight(head.format, head.outputs, head.inputs)
        is_reference = backend.matmuls[base_format(head.format)].is_reference
        table: Any = backend.table(distinct if is_reference else distinct[order])
        ids = torch.arange(head.outputs - 1, 0, -(head.outputs // 40), device=order.device)
        yield Case(len(ids), lambda: [table.rows(order[ids] if is_reference else ids)])

        def results(x: Tensor) -> list[Tensor]:
            if not is_reference:
                return [table.transposed(x)]
            # The table repeats its distinct rows, so sum each row's probabilities first.
            padded = F.pad(x, (0, -head.outputs % len(distinct)))
            sums = padded.unflatten(1, (-1, len(distinct))).sum(1, dtype=torch.float32)
            return [sums @ dequantize(distinct, torch.float32)]

        for rows in self.row_counts if self.plan.transposes_head else ():
            if rows <= max(head.max_rows, self.row_counts[0]):
                x = backend.as_input(self._random(rows, head.outputs))
                is_tunable = hasattr(table, "transposed_choices")
                tuned = table.transposed_choices(rows) if is_tunable else ()
                yield Case(rows, partial(results, x), tuned)

    def _matmul(self, matrix: Matrix, backend: Backend) -> Iterator[Case]:
        distinct, order = self._weight(matrix.format, matrix.outputs, matrix.inputs)
        if backend.matmuls[base_format(matrix.format)].is_reference:
            distinct_linear = backend.linear(distinct)

            def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
                y = distinct_linear(x)[:, order]
                return y if residual is None else residual.add_(y)

            linears: list[Any] = [linear]
        else:
            whole = distinct[order]
            linears = [backend.linear(whole)]
            size = sum(t.nbytes for t in ([whole] if isinstance(whole, Tensor) else whole.fields))
            del whole
        gelu = self.arch.gelu

        def call(linear: Any, x: Tensor) -> Tensor:
            return backend.swiglu(x, linear, gelu) if matrix.is_gated else linear(x)

        def results(x: Tensor) -> list[Tensor]:
            stride = (matrix.outputs // _CHECKED_OUTPUTS) | 1
            y = call(linears[0], x)[:, ::stride]
            if matrix.is_gated or matrix.outputs != self.arch.width:
                return [y]
            return [y, linears[0](x, self._random(len(x), matrix.outputs))]

        def timed(x: Tensor) -> list[Callable[[], object]]:
            while len(linears) < min(32, self.cold_bytes / size):
                linears.append(backend.linear(distinct[order]))
            return [partial(call, linear, x) for linear in linears]

        for rows in self.row_counts:
            if rows <= max(matrix.max_rows, self.row_counts[0]):
                x = backend.as_input(self._random(rows, matrix.inputs))
                tuned = linears[0].choices(rows) if hasattr(linears[0], "choices") else ()
                yield Case(rows, partial(results, x), tuned, partial(timed, x) if tuned else None)

    def _experts(self, backend: Backend) -> Iterator[Case]:
        """Yield enough cases to cover every gate_up format and every down format of the experts."""
        experts = self.arch.experts
        assert experts
        width = self.arch.width
        # Real experts are far from equally popular.
        router = self._random(experts.count, width, dtype=torch.float32) * width**-0.5
        router *= torch.linspace(0.3, 1.5, experts.count, device=router.device)[:, None]
        by_expert = self._random(experts.count, dtype=torch.float32)
        bias = by_expert / 10 if experts.sigmoid else None
        gains = by_expert if self.arch.has_sandwich_norms else None
        routing = Routing(experts, router, bias, gains, self.arch.gelu)

        def stack(matrix: Matrix) -> Any:
            distinct, order = self._weight(matrix.format, matrix.outputs, matrix.inputs)
            # One offloaded expert is enough to check the kernels, and leaves their timing alone.
            offloaded = min(self.plan.offloaded_experts, 1)
            return backend.stack(distinct[order], experts.count, offloaded)

        def results(x: Tensor, stacks: list[Any], live: Tensor) -> list[Tensor]:
            gate_up, down = stacks
            positions = torch.arange(len(x), device=x.device) if experts.capacity else None
            residual = torch.zeros_like(x)
            return [backend.experts(x, routing, gate_up, down, residual, None, live, positions)]

        matrices = self._matrices("experts")
        gate_ups = [matrix for matrix in matrices if matrix.is_gated]
        downs = [matrix for matrix in matrices if not matrix.is_gated]
        for number in range(max(len(gate_ups), len(downs))):
            stacks = [stack(group[number % len(group)]) for group in (gate_ups, downs)]
            for rows in self.row_counts:
                x = backend.as_input(self._random(rows, width))
                live = torch.full([1], rows, device=x.device)
                active_fraction = experts.active / experts.count
                tunable = [packed for packed in stacks if hasattr(packed, "choices")]
                tuned = [
                    choice for packed in tunable for choice in packed.choices(rows, active_fraction)
                ]
                yield Case(rows, partial(results, x, stacks, live), tuned)

    def _sampler(self, backend: Backend) -> Iterator[Case]:
        arch = self.arch
        head = Head(arch.vocab_size, [0, 5], arch.softcap, arch.is_self_conditioning)
        samplings = _SCHEDULED_SAMPLINGS if arch.is_self_conditioning else _SAMPLINGS

        def results(rows: int) -> list[Tensor]:
            spans = [Span([0] * rows, 0, range(rows), sampling=sampling) for sampling in samplings]
            spans[0].adjustment = _ADJUSTMENT
            spans[0].top_logprobs = 0
            chunk = whole_chunk(spans)
            batch = Description(spans, CacheShape(0), with_sampling=True).on(self.plan.device)
            logits = self._random(chunk.stop, arch.vocab_size)
            logits[:, 7:].diagonal().fill_(7)  # so that no row has a tie for the argmax
            table, probabilities = backend.sampler(head, chunk.stop)(logits, batch, chunk)
            outputs = list(table[:SAMPLED_FIELDS])
            if probabilities is not None:
                outputs.append(probabilities)
            return outputs

        # The larger case has more rows than a step, which matters only for the matmul of
        # self-conditioning.
        row_counts = (2, STEP_ROWS) if arch.is_self_conditioning else (2,)
        for rows in row_counts:
            yield Case(rows, partial(results, rows))
