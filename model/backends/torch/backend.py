"""The torch back end has every operation. Another back end overrides those that it does faster."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.base import (
    Backend,
    Choices,
    ExpertOutputs,
    Linear,
    Matmul,
    Routing,
    Sampler,
    Table,
)
from model.backends.torch import matmuls
from model.backends.torch.attention import attention
from model.backends.torch.sampler import TorchSampler
from model.batch import Batch
from model.quant.groups import GROUPED, base_format
from model.quant.quantizer import quantize, quantize_groups
from model.quant.weights import Weight, format_of, quantize_rows
from model.sampling import Head


class TorchBackend(Backend):
    name = "torch"
    is_batch_invariant = False
    is_capturable = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.matmuls = {
            "none": Matmul("torch", partial(matmuls.DenseLinear, dtype=dtype), is_plain=True),
            "int8": Matmul("torch int8", matmuls.Int8Linear, is_plain=True),
        }
        for format_ in ("fp8", "int4", *map(base_format, GROUPED)):
            self.matmuls[format_] = Matmul(
                f"torch {format_}", matmuls.WideningLinear, is_plain=True
            )
        self.plain_matmuls = dict(self.matmuls)

    def candidates(self, format_: str) -> list[Matmul]:
        on_cpu, dtype = self.device.type == "cpu", self.dtype
        onednn_int8 = partial(matmuls.OneDnnInt8Linear, round_rows=self.quantize_rows)
        faster = {
            "none": [Matmul("oneDNN", partial(matmuls.OneDnnLinear, dtype=dtype))] * on_cpu,
            "int8": [Matmul("oneDNN int8", onednn_int8)]
            if on_cpu
            else [Matmul("cuBLAS int8", matmuls.CublasInt8Linear)],
            "int4": [Matmul("tinygemm int4", partial(matmuls.pack_for_tinygemm, dtype=dtype))],
        }
        return [*faster.get(format_, ()), self.plain_matmuls[format_]]

    def quantize_rows(self, x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        return quantize_rows(x, levels)

    def quantize_groups(self, x: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
        return quantize_groups(x, importance)

    def quantize(self, weight: Tensor, format_: str, importance: Tensor | None = None) -> Weight:
        rounders = self.quantize_rows, self.quantize_groups
        return quantize(weight, format_, self.device, importance, *rounders)

    def linear(self, weight: Weight) -> Linear:
        return self.matmuls[base_format(format_of(weight))].pack(weight)

    def matmul_into(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        return out.copy_(linear(x))

    def table(self, weight: Weight) -> Table:
        assert isinstance(weight, Tensor)
        return matmuls.DenseLinear(weight, self.dtype)

    def stack(self, weight: Weight, count: int) -> Any:
        outputs = weight.shape[0] // count
        return [self.linear(weight[n * outputs : (n + 1) * outputs]) for n in range(count)]

    def as_input(self, x: Tensor) -> Tensor:
        return x

    def attention_choices(self, qkv: Tensor, cache: Tensor) -> Choices:
        return ()

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x, weight, eps)

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, weights: Tensor, eps: float
    ) -> list[Tensor]:
        of_branch, *others = weights.unbind()
        residual += self.norm(branch, of_branch, eps)
        return [self.norm(residual, weight, eps) for weight in others]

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
        of_dense, of_routed, of_both = weights.unbind()
        summed = routed.outputs[:, 0]
        if routed.weights is not None:
            summed = (routed.outputs * routed.weights[..., None]).sum(1).to(dense.dtype)
        both = self.norm(dense, of_dense, eps).add_(self.norm(summed, of_routed, eps))
        residual += self.norm(both, of_both, eps)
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
        routed: Tensor | None = None,
        live: Tensor | None = None,
    ) -> Tensor:
        """Each expert runs once, on just the rows that chose it."""
        weights, chosen = route(x if routed is None else routed, routing)
        by_expert, order = chosen.flatten().sort(stable=True)
        numbers, counts = (t.tolist() for t in by_expert.unique_consecutive(return_counts=True))
        inputs = zip(
            numbers, x.index_select(0, order // chosen.shape[1]).split(counts), strict=True
        )
        outputs = torch.cat(
            [down[n](self.swiglu(rows, gate_up[n], routing.gelu)) for n, rows in inputs]
        )
        # Back in the rows' own order, since adding by index has no fixed order on a GPU.
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return residual.add_((by_row * weights[..., None]).sum(1))

    def expert_outputs(
        self, x: Tensor, routing: Routing, gate_up: Any, down: Any, routed: Tensor, live: Tensor
    ) -> ExpertOutputs:
        summed = self.experts(x, routing, gate_up, down, torch.zeros_like(x), routed)
        return ExpertOutputs(summed[:, None], None)

    def sampler(self, head: Head, most_rows: int) -> Sampler:
        return TorchSampler(head, self.device)


def route(x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Give the weights and the numbers of each row's experts, both [rows, active]."""
    experts, logits = routing.shape, F.linear(x.float(), routing.router)
    if routing.bias is None:
        weights, chosen = logits.softmax(-1).topk(experts.active)
    else:
        scores = logits.sigmoid()
        # The bias and the groups decide which experts are chosen, but not their weights.
        groups = (scores + routing.bias).unflatten(1, (experts.groups, -1))
        group_scores = groups.topk(2).values.sum(-1)
        losers = group_scores.topk(experts.groups - experts.active_groups, largest=False).indices
        groups.scatter_(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = groups.flatten(1).topk(experts.active).indices
        weights = scores.gather(1, chosen)
    if experts.normalized:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if routing.gains is not None:
        weights *= routing.gains[chosen]
    return weights * experts.scale, chosen


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, eps=eps) * weight
