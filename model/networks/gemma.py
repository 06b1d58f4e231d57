"""DiffusionGemma's weights both encode the context and denoise a canvas, row by row in one pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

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
        self.backend = backend
        self.eps = shape.norm_eps
        self.input_norm = RMSNorm(backend, w["attention_norm"], self.eps)
        self.attention = GemmaAttention(shape.heads_of(number), w, backend, self.eps)
        names = "attended_norm", "mlp_norm", "experts_norm", "router_norm"
        self.middle_norms = torch.stack([w[name] for name in names])
        self.mlp = GatedMlp(backend, w["gate_up"], w["down"], gelu=shape.gelu)
        router = w["router"] * shape.width**-0.5
        self.routing = Routing(shape.experts, router, gains=w["expert_gains"], gelu=shape.gelu)
        self.experts = w["experts.gate_up"], w["experts.down"]
        self.last_norms = torch.stack([w["dense_norm"], w["routed_norm"], w["fed_norm"]])
        self.scalars = w["scalars"]  # the encoder's, and the decoder's

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        """Run this layer by itself, as calibration does."""
        return self.run(x, self.input_norm(x), self.input_norm, batch, cache, only_wanted)[0]

    def run(
        self,
        x: Tensor,
        normed: Tensor,
        next_norm: RMSNorm,
        batch: Batch,
        cache: Tensor,
        only_wanted: bool,
    ) -> tuple[Tensor, Tensor]:
        """Take x and its `input_norm`, and return the next x and its `next_norm`."""
        backend = self.backend
        is_canvas = batch.is_canvas
        attended = self.attention(normed, batch, cache, only_wanted)
        if only_wanted:
            x = x.index_select(0, batch.wanted)
            is_canvas = is_canvas.index_select(0, batch.wanted)
        for_mlp, for_experts, for_router = backend.add_and_norm(
            x, attended, self.middle_norms, self.eps
        )
        dense = self.mlp(for_mlp)
        routed = backend.expert_outputs(
            for_experts, self.routing, *self.experts, for_router, batch.live_rows(only_wanted)
        )
        normed = backend.merge_branches(
            x, dense, routed, self.last_norms, self.scalars, is_canvas, next_norm.weight, self.eps
        )
        return x, normed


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
        x = self.scale(self.embedding(batch))
        soft = self.soft_norm(cache.soft.index_select(0, batch.soft_reads).to(x.dtype))
        canvas = self.canvas_norm(self.soft_mlp(soft, x.clone()))
        return torch.where(batch.is_canvas[:, None] > 0, canvas, x)

    def __call__(
        self, batch: Batch, cache: KVCache, heartbeat: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Each layer's last kernel also makes the norm that follows the layer."""
        layers = cast(list[GemmaLayer], self.layers)
        next_norms = [*(layer.input_norm for layer in layers[1:]), self.norm]
        x = self.embed(batch, cache)
        normed = layers[0].input_norm(x)
        for layer, next_norm, pages in zip(layers, next_norms, cache.layers, strict=True):
            x, normed = layer.run(x, normed, next_norm, batch, pages, layer is layers[-1])
            heartbeat()
        return normed

    def remember(self, probabilities: Tensor, rows: slice, batch: Batch, cache: KVCache) -> None:
        """Store the mean embedding under each row of `probabilities`."""
        means = self.transposed_embedding(probabilities).to(cache.soft.dtype)
        cache.soft.index_copy_(0, batch.soft_writes[rows], means)
