"""The Triton back end has a kernel for every operation."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from model.backends.base import (
    Choices,
    EmbeddingTable,
    ExpertOutputs,
    Linear,
    Matmul,
    Routing,
    Sampler,
)
from model.backends.torch.backend import TorchBackend
from model.backends.triton import matmuls, norms
from model.backends.triton.activations import norm_and_round_rows, round_groups
from model.backends.triton.attention import attention, attention_choice
from model.backends.triton.card import INTERPRETED, Card
from model.backends.triton.experts import TritonStack, add_weighted
from model.backends.triton.matmuls import TritonLinear
from model.backends.triton.packing import Packed, pack
from model.backends.triton.rope import rope
from model.backends.triton.routing import route
from model.backends.triton.sampler import TritonSampler
from model.backends.triton.tile import GELU_GATE, SILU_GATE, STORE
from model.batch import Batch
from model.quant.groups import GROUP_SIZE
from model.quant.weights import Weight, format_of
from model.sampling import Head


class TritonBackend(TorchBackend):
    name = "triton"
    is_capturable = True

    def __init__(self, card: Card, quantize: str = "none", allows_ptx: bool = True) -> None:
        """`quantize` is the layers' weight format. `allows_ptx` allows inline PTX to dequantize."""
        super().__init__(card.arrivals.device, card.dtype)
        self.card = card
        self.uses_ptx = allows_ptx and card.dtype.itemsize == 2 and not INTERPRETED
        self._norm_rounds_rows = quantize == "int8" and card.has_tensor_cores
        self.matmuls = {format_: self.candidates(format_)[0] for format_ in self.matmuls}

    def candidates(self, format_: str) -> list[Matmul]:
        return [Matmul("triton" if format_ == "none" else f"triton {format_}", self._linear)]

    def _pack(self, weight: Weight, count: int = 1) -> Packed:
        if format_of(weight) == "int8" and not self.card.has_tensor_cores:
            raise NotImplementedError("Triton cannot multiply int8 before sm_80")
        return pack(weight, self.dtype, count)

    def _linear(self, weight: Weight) -> TritonLinear:
        return TritonLinear(self._pack(weight), self.card, self.uses_ptx)

    def matmul_into(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        if isinstance(linear, TritonLinear):
            return linear.into(x, out)
        return super().matmul_into(linear, x, out)

    def table(self, weight: Weight) -> EmbeddingTable:
        return self._linear(weight)

    def stack(self, weight: Weight, count: int, offloaded: int = 0) -> TritonStack:
        return TritonStack(self._pack(weight, count), self.card, self.uses_ptx, count, offloaded)

    def as_input(self, x: Tensor) -> Tensor:
        if self.card.rounds(len(x)) and x.shape[1] % GROUP_SIZE == 0:
            x.rounded = round_groups(x, self.card, len(x))  # type: ignore[attr-defined]
        return x

    def attention_choices(self, qkv: Tensor, cache: Tensor) -> Choices:
        return [attention_choice(qkv, cache, self.card)]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self._norm_rounds_rows:
            return norm_and_round_rows(x, weight, eps, self.card)
        return norms.norm(x, weight, eps, self.card)

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, weights: Tensor, eps: float
    ) -> list[Tensor]:
        return norms.add_and_norm(residual, branch, weights, eps, self.card)

    def merge_branches(
        self,
        residual: Tensor,
        dense: Tensor,
        routed: ExpertOutputs,
        weights: Tensor,
        scalars: Tensor,
        kinds: Tensor,
        next_weight: Tensor,
        eps: float,
    ) -> Tensor:
        return norms.merge_branches(
            residual, dense, routed, weights, scalars, kinds, next_weight, eps, self.card
        )

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        if isinstance(gate_up, TritonLinear):
            return gate_up.swiglu(x, gelu)
        projected = gate_up(x)
        y = projected.new_empty(len(x), projected.shape[1] // 2)
        return matmuls.swiglu(projected, y, gelu, self.card)

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        rope(qkv, cos_sin, norms, eps, batch, cache, self.card)

    def attention(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: Tensor,
        window: int = 0,
        only_wanted: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        return attention(qkv, batch, cache, window, only_wanted, scale, self.card)

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        residual: Tensor,
        router_input: Tensor | None = None,
        live: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        router_input = x if router_input is None else router_input
        outputs = self.expert_outputs(x, routing, gate_up, down, router_input, live, positions)
        return add_weighted(outputs, residual, self.card)

    def expert_outputs(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        router_input: Tensor,
        live: Tensor | None,
        positions: Tensor | None = None,
    ) -> ExpertOutputs:
        routes = route(router_input, routing, live, positions, self.card)
        gated = gate_up(x, routes, GELU_GATE if routing.gelu else SILU_GATE)
        outputs = down(gated, routes, STORE).view(*routes.weights.shape, -1)
        return ExpertOutputs(outputs, routes.weights)

    def sampler(self, head: Head, max_rows: int) -> Sampler:
        return TritonSampler(head, max_rows, self.card)
