"""The DiffusionGemma network.

The same weights encode the context and denoise the canvas, so one pass can mix both kinds of row.
"""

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
from model.networks.decoder import Decoder, Layer, Weights, weights_under


class GemmaAttention:
    """Attention that also normalizes V, and does not scale the scores."""

    def __init__(self, heads: Heads, weights: Weights, backend: Backend, eps: float) -> None:
        self.heads = heads
        self.backend = backend
        self.eps = eps
        self.qkv: Linear = weights["qkv"]
        self.out: Linear = weights["out"]
        self.norms = torch.cat([weights["qk_norms"], weights["qk_norms"].new_ones(heads.size)])
        self.frequencies = frequencies_of(heads.rope).to(self.norms.device)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        kv_heads, head_size, _, window = self.heads
        layer_batch, rope_batch, angles = self._views(batch)
        qkv = self.qkv(x).view(len(x), -1, head_size)
        if not window:
            qkv = torch.cat([qkv, qkv[:, -kv_heads:]], 1)
        self.backend.rope(qkv, angles, self.norms, self.eps, rope_batch, cache)
        output = self.backend.attention(qkv, layer_batch, cache, window, only_wanted, scale=1.0)
        return self.out(output.index_select(0, batch.wanted) if only_wanted else output)

    def _views(self, batch: Batch) -> tuple[Batch, Batch, Tensor]:
        """Return this layer type's batch, a copy of it for RoPE, and a per-row cos/sin table.

        The copy's positions are row indices into that table. Tables for the whole context would
        take 0.8 GB.
        """
        key = ("views", self.heads.window)
        if key not in batch.memo:
            layer_batch = batch.windowed() if self.heads.window else replace(batch, memo={})
            rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
            angles = cos_sin(batch.positions, self.frequencies)
            batch.memo[key] = layer_batch, replace(layer_batch, positions=rows), angles
        return batch.memo[key]


class GemmaLayer:
    """A layer with a norm before and after each branch, and a dense MLP parallel to the MoE."""

    def __init__(self, arch: Architecture, number: int, w: Weights, backend: Backend) -> None:
        assert arch.experts
        self.backend = backend
        self.eps = arch.norm_eps
        self.input_norm = RMSNorm(backend, w["attention_norm"], self.eps)
        self.attention = GemmaAttention(arch.heads_of(number), w, backend, self.eps)
        names = "attended_norm", "mlp_norm", "experts_norm", "router_norm"
        self.middle_norms = torch.stack([w[name] for name in names])
        self.mlp = GatedMlp(backend, w["gate_up"], w["down"], gelu=arch.gelu)
        router = w["router"] * arch.width**-0.5
        self.routing = Routing(arch.experts, router, gains=w["expert_gains"], gelu=arch.gelu)
        self.experts = w["experts.gate_up"], w["experts.down"]
        self.last_norms = torch.stack([w["dense_norm"], w["routed_norm"], w["fed_norm"]])
        self.scalars = w["scalars"]  # the output scales for encoder rows and for decoder rows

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
        """Return the layer's output, and that output after `next_norm`.

        `normed` must be `input_norm(x)`.
        """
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
    def __init__(self, arch: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(arch, weights, backend)
        conditioning = weights_under("conditioning.", weights)
        eps = arch.norm_eps
        self.transposed_embedding: Linear = weights["transposed_embedding"]
        # The mean embeddings are stored without the embedding scale. For an RMSNorm, that is
        # equivalent to a change of epsilon.
        self.soft_norm = RMSNorm(backend, conditioning["norm"], eps / arch.width)
        self.soft_mlp = GatedMlp(
            backend, conditioning["gate_up"], conditioning["down"], gelu=arch.gelu
        )
        self.canvas_norm = RMSNorm(backend, torch.ones_like(conditioning["norm"]), eps)

    @staticmethod
    def layer_maker(
        arch: Architecture, backend: Backend, device: torch.device
    ) -> Callable[[int, Weights], Layer]:
        return lambda number, weights: GemmaLayer(arch, number, weights, backend)

    @staticmethod
    def scale(embedded: Tensor) -> Tensor:
        """Multiply by sqrt(width), first rounded to the activation dtype as in transformers."""
        return embedded.mul_(embedded.new_full((), embedded.shape[1] ** 0.5))

    def embed(self, batch: Batch, cache: KVCache) -> Tensor:
        """Embed the tokens, and add self-conditioning to canvas rows.

        A canvas's first step reads an all-zero state, which the MLP maps to zeros.
        """
        x = self.scale(self.embedding(batch))
        for row, embedded in batch.images:  # these are not scaled
            x[row : row + len(embedded)] = embedded
        soft = self.soft_norm(cache.step_state.index_select(0, batch.state_reads).to(x.dtype))
        canvas = self.canvas_norm(self.soft_mlp(soft, x.clone()))
        return torch.where(batch.is_canvas[:, None] > 0, canvas, x)

    def __call__(
        self, batch: Batch, cache: KVCache, heartbeat: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Run the layers. Each layer's last kernel is fused with the norm that follows it."""
        layers = cast(list[GemmaLayer], self.layers)
        next_norms = [*(layer.input_norm for layer in layers[1:]), self.norm]
        x = self.embed(batch, cache)
        normed = layers[0].input_norm(x)
        for layer, next_norm, pages in zip(layers, next_norms, cache.layers, strict=True):
            x, normed = layer.run(x, normed, next_norm, batch, pages, layer is layers[-1])
            heartbeat()
        return normed

    def save_step_state(
        self, probabilities: Tensor, rows: slice, batch: Batch, cache: KVCache
    ) -> None:
        """Save the probability-weighted mean embedding of each row, for self-conditioning."""
        means = self.transposed_embedding(probabilities).to(cache.step_state.dtype)
        cache.step_state.index_copy_(0, batch.state_writes[rows], means)
