"""Every operation in plain torch: the path for GPUs, and the measure of all faster ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model.spans import Span

# (layer, qkv [rows, heads + 2 * kv_heads, head_size]) -> [rows, heads * head_size]
# In the last layer, rows that are not wanted may hold anything.
Attend = Callable[[int, Tensor], Tensor]


class Linear:
    """x Wᵀ. Subclasses keep W in the form that their kernel reads.

    It is no nn.Module, whose calls and attribute look-ups are felt in a step.
    """

    name = "torch"

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With `residual`, the product is added to it in place."""
        product = self.multiply(x)
        return product if residual is None else residual.add_(product)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class Kernels:
    name = "torch"

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, eps=eps) * weight

    def norm_heads(
        self, qkv: Tensor, weights: Tensor, heads: int, kv_heads: int, eps: float
    ) -> None:
        """In place, on each query head and each key head. `weights` is theirs, joined."""
        queries, keys, _ = qkv.split([heads, kv_heads, kv_heads], 1)
        for part, weight in zip((queries, keys), weights.chunk(2), strict=True):
            part.copy_(self.norm(part, weight, eps))

    def rotate(self, qkv: Tensor, turns: Tensor, heads: int) -> None:
        """Half-split RoPE on the first `heads`, in place. `turns` is [rows, (cos, sin), half]."""
        cos, sin = turns[:, None].unbind(2)  # float32, so the arithmetic is too
        first, second = qkv[:, :heads, : 2 * cos.shape[-1]].chunk(2, -1)
        rotated = torch.addcmul(first * cos, second, sin, value=-1)
        second.copy_(torch.addcmul(second * cos, first, sin))
        first.copy_(rotated)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def attention(self, spans: Sequence[Span], pool: Tensor) -> Attend:
        """Prepare one pass. `pool` is [layers, 2 * kv_heads, slots, head_size], keys first."""
        counts = [len(span.tokens) for span in spans]
        masks = [_causal_mask(span, pool.device) for span in spans]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            heads, mixed = qkv.shape[1] - pool.shape[1], []
            for span, own, mask in zip(
                spans, qkv.transpose(0, 1).split(counts, 1), masks, strict=True
            ):
                queries, kv = own[:heads], own[heads:]
                if span.slots is not None:
                    # Storing even what is not to be kept lets the cache be read in place.
                    cached = pool[layer, :, span.slots.start : span.slots.stop]
                    cached[:, span.start : span.stop] = kv
                    kv = cached
                keys, values = kv[None].chunk(2, 1)
                out = F.scaled_dot_product_attention(
                    queries[None], keys, values, mask, enable_gqa=keys.shape[1] != heads
                )
                mixed.append(out[0].transpose(0, 1).flatten(1))
            return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

        return attend


def _causal_mask(span: Span, device: torch.device) -> Tensor | None:
    if not span.grid:
        return None
    blocks = (torch.arange(span.keys, device=device) + span.grid.offset) // span.grid.size
    return blocks <= blocks[span.start : span.stop, None]
