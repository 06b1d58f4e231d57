"""DFlash is a decoder whose cached K/V come from a target model's hidden states."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from torch import Tensor

from model.backends.base import Backend, Linear
from model.batch import Batch
from model.families.architecture import Architecture
from model.kv_cache import KVCache
from model.layers.norm import RMSNorm
from model.networks.decoder import Decoder, DecoderLayer, Weights


class DFlash(Decoder):
    def __init__(
        self, arch: Architecture, weights: Weights, backend: Backend, target: Decoder
    ) -> None:
        """Share the target model's embedding, LM head and context length."""
        shared = {"embedding": target.embedding, "head": target.head}
        arch = replace(arch, context=target.architecture.context)
        super().__init__(arch, {**weights, **shared}, backend)
        self.fuse: Linear = weights["fuse"]
        self.fused_norm = RMSNorm(backend, weights["fused_norm"], arch.norm_eps)

    def store_context(self, target_outputs: Tensor, batch: Batch, cache: KVCache) -> None:
        """Turn the target's outputs [rows, taps * width] into the K/V of the batch's rows."""
        context = self.fused_norm(self.fuse(target_outputs.to(self.dtype)))
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            cast(DecoderLayer, layer).attention.project(context, batch, pages)
