"""DFlash is a decoder whose cached K/V come from a target model's hidden states."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from model.backends.base import Backend, Linear
from model.batch import Batch
from model.families.architecture import Architecture
from model.kv_cache import KVCache
from model.layers.norm import RMSNorm
from model.networks.decoder import Decoder, DecoderLayer, Weights


class DFlash(Decoder):
    def __init__(
        self, shape: Architecture, weights: Weights, backend: Backend, target: Decoder
    ) -> None:
        """It borrows the target's embedding and head, and reaches as far as the target does."""
        borrowed = {"embedding": target.embedding, "head": target.head}
        shape = replace(shape, context=target.architecture.context)
        super().__init__(shape, {**weights, **borrowed}, backend)
        self.fuse: Linear = weights["fuse"]
        self.fused_norm = RMSNorm(backend, weights["fused_norm"], shape.norm_eps)

    def store_context(self, target_outputs: Tensor, batch: Batch, cache: KVCache) -> None:
        """Turn the target's outputs [rows, taps * width] into the K/V of the batch's rows."""
        context = self.fused_norm(self.fuse(target_outputs.to(self.dtype)))
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            assert isinstance(layer, DecoderLayer)
            layer.attention.project(context, batch, pages)
