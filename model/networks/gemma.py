"""DiffusionGemma's weights both encode the context and denoise a canvas, row by row in one pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from model.backends.base import Backend, Linear, Routing
from model.batch import Batch
from model.families.architecture import Architecture, Heads
from model.kv_cache import KVCache
from model.layers.mlp import GatedMlp
from model.layers.norm import RMSNorm
from model.layers.rope import cos_sin, frequencies_of
from model.networks.decoder import Decoder, Layer, Weights, under


class GemmaAttention:
    """The values are normed too, and the scores are not scaled."""

    def __init__(self, heads: Heads, weights: Weights, backend: Backend, eps: float) -> None:
        self.heads, self.backend, self.eps = heads, backend, eps
        self.qkv: Linear = weights["qkv"]
        self.out: Linear = weights["out"]
        self.norms = torch.cat([weights["qk_norms"], weights["qk_norms"].new_ones(heads.size)])
        self.frequencies = frequencies_of(heads.rope).to(self.norms.device)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        kv_heads, size, _, window = self.heads
        own, by_row, angles = self._views(batch)
        qkv = self.qkv(x).view(len(x), -1, size)
        if not window:
            qkv = torch.cat([qkv, qkv[:, -kv_heads:]], 1)
        self.backend.rope(qkv, angles, self.norms, self.eps, by_row, cache)
        output = self.backend.attention(qkv, own, cache, window, only_wanted, scale=1.0)
        return self.out(output.index_select(0, batch.wanted) if only_wanted else output)

    def _views(self, batch: Batch) -> tuple[Batch, Batch, Tensor]:
        """Give the batch for this kind of layer, and one that reads RoPE from a table of its rows.

        Tables of the whole context would take 0.8 GB.
        """
        if (key := ("views", self.heads.window)) not in batch.memo:
            own = batch.windowed() if self.heads.window else replace(batch, memo={})
            rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
            angles = cos_sin(batch.positions, self.frequencies)
            batch.memo[key] = own, replace(own, positions=rows), angles
        return batch.memo[key]


class GemmaLayer:
    """Each branch has a norm at both ends, and a dense MLP runs beside the experts."""

    def __init__(self, shape: Architecture, number: int, w: Weights, backend: Backend) -> None:
        assert shape.experts
        self.backend, eps = backend, shape.norm_eps
        self.norms = {
            name.removesuffix("_norm"): RMSNorm(backend, weight, eps)
            for name, weight in w.items()
            if name.endswith("_norm")
        }
        self.attention = GemmaAttention(shape.heads_of(number), w, backend, eps)
        self.mlp = GatedMlp(backend, w["gate_up"], w["down"], gelu=shape.gelu)
        router = w["router"] * shape.width**-0.5
        self.routing = Routing(shape.experts, router, gains=w["expert_gains"], gelu=shape.gelu)
        self.experts = w["experts.gate_up"], w["experts.down"]
        self.scalars = w["scalars"][:, None]  # the encoder's, and the decoder's

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        norm, is_canvas = self.norms, batch.conditioning().is_canvas
        attended = self.attention(norm["attention"](x), batch, cache, only_wanted)
        if only_wanted:
            x, is_canvas = (each.index_select(0, batch.wanted) for each in (x, is_canvas))
        x += norm["attended"](attended)
        fed = norm["dense"](self.mlp(norm["mlp"](x)))
        routed = self.backend.experts(
            norm["experts"](x), self.routing, *self.experts, torch.zeros_like(x), norm["router"](x)
        )
        x += norm["fed"](fed.add_(norm["routed"](routed)))
        return x.mul_(self.scalars.index_select(0, is_canvas))


class Gemma(Decoder):
    def __init__(self, shape: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(shape, weights, backend)
        own, eps = under("conditioning.", weights), shape.norm_eps
        self.transposed_embedding: Linear = weights["transposed_embedding"]
        # The mean embeddings are stored unscaled, which to a norm is only a change of epsilon.
        self.soft_norm = RMSNorm(backend, own["norm"], eps / shape.width)
        self.soft_mlp = GatedMlp(backend, own["gate_up"], own["down"], gelu=shape.gelu)
        self.canvas_norm = RMSNorm(backend, torch.ones_like(own["norm"]), eps)

    @staticmethod
    def layer_maker(
        shape: Architecture, backend: Backend, device: torch.device
    ) -> Callable[[int, Weights], Layer]:
        return lambda number, weights: GemmaLayer(shape, number, weights, backend)

    @staticmethod
    def scale(embedded: Tensor) -> Tensor:
        """As in transformers, the factor is first rounded to the activations' type."""
        return embedded.mul_(embedded.new_full((), embedded.shape[1] ** 0.5))

    def embed(self, batch: Batch, cache: KVCache) -> Tensor:
        """A canvas's first step reads zeros, of which the MLP makes zeros."""
        x, (is_canvas, reads, _) = self.scale(self.embedding(batch)), batch.conditioning()
        soft = self.soft_norm(cache.soft.index_select(0, reads).to(x.dtype))
        canvas = self.canvas_norm(self.soft_mlp(soft, x.clone()))
        return torch.where(is_canvas[:, None] > 0, canvas, x)

    def remember(self, probabilities: Tensor, writes: Tensor, cache: KVCache) -> None:
        """Store the mean embedding under each row of `probabilities`, for the next step."""
        cache.soft.index_copy_(
            0, writes, self.transposed_embedding(probabilities).to(cache.soft.dtype)
        )
