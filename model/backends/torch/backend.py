"""The torch back end implements every operation. Others override those that they do faster."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.base import (
    Backend,
    Choices,
    EmbeddingTable,
    ExpertOutputs,
    Linear,
    Matmul,
    Routing,
    Sampler,
)
from model.backends.torch import matmuls
from model.backends.torch.attention import attention
from model.backends.torch.sampler import TorchSampler
from model.batch import Batch
from model.families.architecture import Experts
from model.quant.groups import GROUPED, base_format
from model.quant.quantizer import quantize, quantize_groups
from model.quant.weights import Weight, format_of, quantize_rows
from model.sampling import Head


class TorchBackend(Backend):
    name = "torch"
    is_batch_invariant = False
    is_capturable = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.matmuls = {
            "none": Matmul("torch", partial(matmuls.DenseLinear, dtype=dtype), is_reference=True),
            "int8": Matmul("torch int8", matmuls.Int8Linear, is_reference=True),
        }
        for format_ in ("fp8", "int4", *map(base_format, GROUPED)):
            self.matmuls[format_] = Matmul(
                f"torch {format_}", matmuls.DequantizingLinear, is_reference=True
            )
        self.reference_matmuls = dict(self.matmuls)

    def candidates(self, format_: str) -> list[Matmul]:
        on_cpu = self.device.type == "cpu"
        faster = []
        if format_ == "none" and on_cpu:
            faster.append(Matmul("oneDNN", partial(matmuls.OneDnnLinear, dtype=self.dtype)))
        elif format_ == "int8" and on_cpu:
            pack = partial(matmuls.OneDnnInt8Linear, round_rows=self.quantize_rows)
            faster.append(Matmul("oneDNN int8", pack))
        elif format_ == "int8":
            faster.append(Matmul("cuBLAS int8", matmuls.CublasInt8Linear))
        elif format_ == "int4":
            pack_int4 = partial(matmuls.pack_for_tinygemm, dtype=self.dtype)
            faster.append(Matmul("tinygemm int4", pack_int4))
        return [*faster, self.reference_matmuls[format_]]

    def quantize_rows(self, x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        return quantize_rows(x, levels)

    def quantize_groups(self, x: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
        return quantize_groups(x, importance)

    def quantize(self, weight: Tensor, format_: str, importance: Tensor | None = None) -> Weight:
        return quantize(
            weight, format_, self.device, importance, self.quantize_rows, self.quantize_groups
        )

    def linear(self, weight: Weight) -> Linear:
        return self.matmuls[base_format(format_of(weight))].pack(weight)

    def matmul_into(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        return out.copy_(linear(x))

    def table(self, weight: Weight) -> EmbeddingTable:
        if isinstance(weight, Tensor):
            return matmuls.DenseLinear(weight, self.dtype)
        return matmuls.DequantizingTable(weight, self.dtype)

    def stack(self, weight: Weight, count: int, offloaded: int = 0) -> Any:
        outputs = weight.shape[0] // count
        experts = [weight[n * outputs : (n + 1) * outputs] for n in range(count)]
        if not offloaded:
            return [self.linear(expert) for expert in experts]
        pack = self.reference_matmuls[base_format(format_of(weight))].pack
        resident = [self.linear(expert.clone()) for expert in experts[:-offloaded]]
        return resident + [matmuls.OffloadedLinear(each, pack) for each in experts[-offloaded:]]

    def as_input(self, x: Tensor) -> Tensor:
        return x

    def attention_choices(self, qkv: Tensor, cache: Tensor) -> Choices:
        return ()

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x, weight, eps)

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, weights: Tensor, eps: float
    ) -> list[Tensor]:
        branch_weight, *output_weights = weights.unbind()
        residual += self.norm(branch, branch_weight, eps)
        return [self.norm(residual, weight, eps) for weight in output_weights]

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
        dense_weight, routed_weight, outer_weight = weights.unbind()
        summed = routed.outputs[:, 0]
        if routed.weights is not None:
            summed = (routed.outputs * routed.weights[..., None]).sum(1).to(dense.dtype)
        merged = self.norm(dense, dense_weight, eps).add_(self.norm(summed, routed_weight, eps))
        residual += self.norm(merged, outer_weight, eps)
        residual *= scalars.index_select(0, kinds)[:, None]
        return self.norm(residual, next_weight, eps)

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        gate, up = gate_up(x).chunk(2, -1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        kv_heads = len(cache) // 2
        heads = qkv.shape[1] - 2 * kv_heads
        if norms is not None:
            parts = qkv.split([heads, kv_heads, kv_heads], 1)
            for part, weight in zip(parts, norms.split(qkv.shape[2]), strict=False):
                part.copy_(_norm(part, weight, eps))
        if id(cos_sin) not in batch.memo:  # float32, so the arithmetic is too
            batch.memo[id(cos_sin)] = cos_sin.index_select(0, batch.positions)[:, None].unbind(2)
        cos, sin = batch.memo[id(cos_sin)]
        first, second = qkv[:, : heads + kv_heads, : 2 * cos.shape[-1]].chunk(2, -1)
        rotated = torch.addcmul(first * cos, second, sin, value=-1)
        second.copy_(torch.addcmul(second * cos, first, sin))
        first.copy_(rotated)
        if batch.keeps:
            cache.index_copy_(1, batch.slot_mapping, qkv[:, heads:].transpose(0, 1))

    def attention(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: Tensor,
        window: int = 0,
        only_wanted: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        return attention(qkv, batch, cache, window, scale)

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
        """Run each expert once, on only the rows that were routed to it."""
        weights, chosen = route(x if router_input is None else router_input, routing, positions)
        by_expert, order = chosen.flatten().sort(stable=True)
        expert_ids, counts = by_expert.unique_consecutive(return_counts=True)
        sorted_rows = x.index_select(0, order // chosen.shape[1])
        inputs = zip(expert_ids.tolist(), sorted_rows.split(counts.tolist()), strict=True)
        outputs = torch.cat(
            [down[n](self.swiglu(rows, gate_up[n], routing.gelu)) for n, rows in inputs]
        )
        # Restore the row order and then sum, since index_add is not deterministic on a GPU.
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return residual.add_((by_row * weights[..., None]).sum(1))

    def expert_outputs(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        router_input: Tensor,
        live: Tensor,
    ) -> ExpertOutputs:
        summed = self.experts(x, routing, gate_up, down, torch.zeros_like(x), router_input)
        return ExpertOutputs(summed[:, None], None)

    def sampler(self, head: Head, max_rows: int) -> Sampler:
        return TorchSampler(head, self.device)


def route(x: Tensor, routing: Routing, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the routing weights and the ids of each row's experts, both [rows, active]."""
    experts = routing.shape
    logits = F.linear(x.float(), routing.router)
    if routing.bias is None:
        weights, chosen = logits.softmax(-1).topk(experts.active)
    elif experts.capacity:
        assert positions is not None
        scores = logits.sigmoid()
        chosen = (
            _limit_to_capacity(scores + routing.bias, positions, experts)
            .topk(experts.active)
            .indices
        )
        weights = scores.gather(1, chosen)
    else:
        scores = logits.sigmoid()
        # The bias and the groups decide which experts are chosen, but not their weights.
        groups = (scores + routing.bias).unflatten(1, (experts.groups, -1))
        group_scores = groups.topk(2).values.sum(-1)
        dropped = group_scores.topk(experts.groups - experts.active_groups, largest=False).indices
        groups.scatter_(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = groups.flatten(1).topk(experts.active).indices
        weights = scores.gather(1, chosen)
    if experts.normalized:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if routing.gains is not None:
        weights *= routing.gains[chosen]
    return weights * experts.scale, chosen


def _limit_to_capacity(ranks: Tensor, positions: Tensor, experts: Experts) -> Tensor:
    """Mask all but each block's top `capacity` experts, ranked by their best score in the block."""
    blocks = (positions % experts.block_size == 0).cumsum(0)  # each row's block, from 1
    best = ranks.new_full((len(ranks) + 1, experts.count), -torch.inf)
    best.scatter_reduce_(0, blocks[:, None].expand_as(ranks), ranks, "amax")
    is_admitted = torch.zeros_like(best, dtype=torch.bool)
    is_admitted.scatter_(1, best.topk(experts.capacity).indices, True)
    return ranks.masked_fill(~is_admitted[blocks], -torch.inf)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, eps=eps) * weight
