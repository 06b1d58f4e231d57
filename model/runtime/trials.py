"""A trial runs one operation on two back ends, at the model's own shapes, and compares them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from model.backends.base import Backend, Routing, Row
from model.batch import STEP_ROWS, Batch, CacheShape, Description
from model.families.architecture import Heads
from model.layers.rope import cos_sin_table
from model.quant.quantizer import quantize
from model.quant.weights import Weight
from model.runtime.graphs import capture_on_cuda
from model.runtime.plan import Plan
from model.spans import FIRST_PAGE, SAMPLED_FIELDS, Grid, Sampling, Span

LARGE_ROWS = 500  # as in a block's first step
_STEPS_IN_A_BLOCK = 8
_KEYS = 600
# None of these depends on the noise, which differs between back ends.
_SAMPLINGS = (
    Sampling(uncertainty="entropy"),
    Sampling(top_k=20, top_p=0.9, tempered=True, uncertainty="margin"),
    Sampling(temperature=0.7, top_k=1, seed=1),
)
_CAPPED_SAMPLINGS = (
    Sampling(uncertainty="entropy", schedule_temperature=0.4),
    Sampling(temperature=1.0, top_k=1, uncertainty="entropy", schedule_temperature=0.8),
)

Run = Callable[[], list[Tensor]]
# A back end is given the weights once, and then the inputs for each number of rows.
Operation = Callable[[Backend], Callable[[int], Run]]


class Outcome(NamedTuple):
    error: float
    speed: float | None  # over the reference's, if it was timed


class Trials:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.shape = plan, plan.architecture
        self.kinds_of_heads = list({each.window: each for each in self.shape.layer_heads}.values())

    def operations(self) -> Iterator[tuple[str, Operation]]:
        """Give those that the model uses. The matmuls are named by their format."""
        yield from (("swiglu", self._swiglu), ("rope", self._rope), ("attention", self._attention))
        for format_ in self.plan.formats("head", "transposed_embedding", "matrix"):
            yield format_, partial(self._matmuls, format_)
        yield "norm", self._norm  # whose kernel depends on whether int8's matmuls have passed
        if self.shape.experts:
            yield "experts", self._experts
        yield "sampler", self._sampler

    @torch.inference_mode()
    def compare(
        self, name: str, operation: Operation, ours: Backend, reference: Backend, timed: bool
    ) -> Outcome:
        """Each size of tile runs here, so no kernel is first compiled while serving."""
        makers, errors, seconds = (operation(ours), operation(reference)), [], [0.0, 0.0]
        for rows, share in ((STEP_ROWS, _STEPS_IN_A_BLOCK - 1), (LARGE_ROWS, 1)):
            runs = [make(rows) for make in makers]
            for result, expected in zip(runs[0](), runs[1](), strict=True):
                difference = (result.float() - expected.float()).norm()
                errors.append(difference / expected.float().norm())
            for n, run in enumerate(runs if timed else ()):
                # Steps run in graphs, which torch's experts and sampler cannot.
                in_graph = rows == STEP_ROWS and not (n and name in ("experts", "sampler"))
                seconds[n] += share * self._seconds(run, in_graph)
        return Outcome(torch.stack(errors).max().item(), seconds[1] / seconds[0] if timed else None)

    def _seconds(self, run: Run, in_graph: bool) -> float:
        def repeated() -> Tensor:
            return [run()[0].flatten()[:1].clone() for _ in range(4)][-1]

        is_captured = in_graph and self.plan.graph_limits
        work, best = capture_on_cuda(repeated, lasting=False) if is_captured else repeated, []
        for _ in range(4):
            began = time.perf_counter()
            work().item()  # which waits for the GPU
            best.append(time.perf_counter() - began)
        return min(best)

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Give the same values for the same shape, so that both back ends get them."""
        generator = torch.Generator(self.plan.device).manual_seed(sum(shape))
        values = torch.empty(shape, dtype=dtype or self.plan.dtype, device=self.plan.device)
        return values.normal_(generator=generator)

    def _weight(self, format_: str, outputs: int, inputs: int) -> Weight:
        return quantize(self._random(outputs, inputs).mul_(inputs**-0.5), format_, self.plan.device)

    def _norm(self, backend: Backend) -> Callable[[int], Run]:
        def make(rows: int) -> Run:
            x, weight = self._random(rows, self.shape.width), self._random(self.shape.width)
            return lambda: [backend.norm(x, weight, self.shape.norm_eps)]

        return make

    def _swiglu(self, backend: Backend) -> Callable[[int], Run]:
        def make(rows: int) -> Run:
            both = self._random(rows, 2 * self.shape.mlp_width)
            return lambda: [backend.swiglu(both, lambda x, residual=None: x, self.shape.gelu)]

        return make

    def _attention_inputs(self, rows: int) -> list[tuple[Heads, Tensor, Batch, Tensor]]:
        """A step sees all of its scattered pages, and a larger span is masked by blocks."""
        start, pages = (_KEYS - rows) // 2, [FIRST_PAGE + n * 7 % _KEYS for n in range(_KEYS)]
        grid = None if rows == STEP_ROWS else Grid(4)
        span = Span([0] * rows, start, [start], pages, keep=True, grid=grid)
        return [
            (
                heads,
                self._random(rows, self.shape.heads + 2 * heads.kv_heads, heads.size),
                Description([span], CacheShape(_KEYS)).on(self.plan.device),
                self._random(2 * heads.kv_heads, FIRST_PAGE + _KEYS, heads.size),
            )
            for heads in self.kinds_of_heads
        ]

    def _rope(self, backend: Backend) -> Callable[[int], Run]:
        shape, parts = self.shape, 3 if self.shape.network == "gemma" else 2
        tables = [
            (
                cos_sin_table(heads.rope, _KEYS).to(self.plan.device),
                self._random(parts * heads.size) if shape.qk_norm else None,
            )
            for heads in self.kinds_of_heads
        ]

        def run(inputs: list[tuple[Heads, Tensor, Batch, Tensor]]) -> list[Tensor]:
            for (cos_sin, norms), (_, qkv, batch, cache) in zip(tables, inputs, strict=True):
                backend.rope(qkv, cos_sin, norms, shape.norm_eps, replace(batch, memo={}), cache)
            return [each for _, qkv, _, cache in inputs for each in (qkv, cache)]

        return lambda rows: partial(run, self._attention_inputs(rows))

    def _attention(self, backend: Backend) -> Callable[[int], Run]:
        def run(inputs: list[tuple[Heads, Tensor, Batch, Tensor]]) -> list[Tensor]:
            return [
                backend.attention(qkv, batch, cache, h.window) for h, qkv, batch, cache in inputs
            ]

        return lambda rows: partial(run, self._attention_inputs(rows))

    def _matmuls(self, format_: str, backend: Backend) -> Callable[[int], Run]:
        shape = self.shape
        width = self.shape.width
        queries = self.shape.heads * self.shape.head_size
        kinds = {kind for kind, each in self.plan.sizes if each == format_}
        sizes = {"head": (shape.vocab_size, width)} if "head" in kinds else {}
        if "transposed_embedding" in kinds:
            sizes["transposed_embedding"] = width, shape.vocab_size
        if "matrix" in kinds:
            sizes["qkv"] = queries + 2 * shape.kv_heads * shape.head_size, width
            sizes["out"], sizes["down"] = (width, queries), (width, shape.mlp_width)
            sizes["gate_up"] = 2 * shape.mlp_width, width
        linears = {
            name: backend.linear(self._weight(format_, *size)) for name, size in sizes.items()
        }

        def make(rows: int) -> Run:
            x, attended = self._random(rows, width), self._random(rows, queries)
            gains = self._random(width).sign()

            def run() -> list[Tensor]:
                is_rounded = self.plan.quantize == "int8"  # by the norm
                normed = backend.norm(x, gains, shape.norm_eps) if is_rounded else x
                results = [linears[name](normed) for name in ("head", "qkv") if name in linears]
                if "transposed_embedding" in linears:
                    logits = (
                        results[0] if "head" in linears else self._random(rows, shape.vocab_size)
                    )
                    results.append(linears["transposed_embedding"](logits))
                if "out" in linears:
                    gated = backend.swiglu(normed, linears["gate_up"], shape.gelu)
                    results += linears["out"](attended, x.clone()), linears["down"](gated)
                return results

            return run

        return make

    def _experts(self, backend: Backend) -> Callable[[int], Run]:
        experts, width = self.shape.experts, self.shape.width
        assert experts
        router = self._random(experts.count, width, dtype=torch.float32) * width**-0.5
        bias = self._random(experts.count, dtype=torch.float32) / 10 if experts.sigmoid else None
        gains = (
            self._random(experts.count, dtype=torch.float32)
            if self.shape.network == "gemma"
            else None
        )
        # Each format that an expert has is tried in both matmuls.
        sizes = (2 * experts.width, width), (width, experts.width)
        stacks = [
            [backend.stack(self._weight(f, experts.count * n, k), experts.count) for n, k in sizes]
            for f in self.plan.formats("experts")
        ]

        def make(rows: int) -> Run:
            x = self._random(rows, width)
            routing = Routing(experts, router, bias, gains, self.shape.gelu)
            return lambda: [
                backend.experts(x, routing, a, b, torch.zeros_like(x)) for a, b in stacks
            ]

        return make

    def _sampler(self, backend: Backend) -> Callable[[int], Run]:
        size, banned = self.shape.vocab_size, [0, 5]
        from_batch = backend.batch_sampler(banned, size, self.shape.softcap)
        from_rows = backend.sampler(banned, self.shape.softcap)
        samplings = _CAPPED_SAMPLINGS if self.shape.softcap else _SAMPLINGS

        def make(_: int) -> Run:
            """Even a large pass wants only a block's logits."""
            spans = [Span([0] * 8, 0, range(8), sampling=each) for each in samplings]
            rows = [Row(span.sampling, at, 0) for span in spans for at in span.wanted]
            batch = Description(spans, CacheShape(0), with_sampling=True).on(self.plan.device)
            logits = self._random(len(rows), size)
            logits[:, 7:].diagonal().fill_(6)  # so that no row's best is a tie

            def run() -> list[Tensor]:
                left = logits.clone() if self.shape.softcap or not from_batch else logits
                if from_batch:
                    out = logits.new_empty(len(rows), SAMPLED_FIELDS, dtype=torch.float32)
                    from_batch(left, batch, 0, out)
                else:
                    out = from_rows(left, rows)
                return [*out[:, :3].unbind(1), out[:, 4], *[left] * self.shape.conditions_itself]

            return run

        return make
