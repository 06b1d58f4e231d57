"""The decoder is a pre-norm RoPE transformer like Llama, over the packed rows of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from model.backends.base import Backend, Linear, Routing
from model.batch import Batch
from model.families.architecture import Architecture
from model.kv_cache import KVCache
from model.layers.attention import Attention
from model.layers.embedding import Embedding
from model.layers.mlp import GatedMlp, RoutedMlp
from model.layers.norm import RMSNorm
from model.layers.rope import cos_sin_table

# Keyed like `Architecture.parameters`. The loader has packed each value for the back end.
Weights = Mapping[str, Any]


class Layer(Protocol):
    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        """Return the layer's output [rows, width], or only its wanted rows. May overwrite `x`."""


class DecoderLayer:
    def __init__(
        self, arch: Architecture, weights: Weights, backend: Backend, cos_sin: Tensor
    ) -> None:
        eps = arch.norm_eps
        w = weights
        self.routes_by_blocks = bool(arch.experts and arch.experts.capacity)
        self.attention_norm = RMSNorm(backend, w["attention_norm"], eps)
        self.attention = Attention(
            backend,
            qkv=w["qkv"],
            out=w["out"],
            cos_sin=cos_sin,
            qkv_bias=w.get("qkv_bias"),
            qk_norms=w.get("qk_norms"),
            eps=eps,
            query_growth=arch.query_growth,
        )
        self.mlp_norm = RMSNorm(backend, w["mlp_norm"], eps)
        dense = GatedMlp(backend, w["gate_up"], w["down"]) if "gate_up" in w else None
        if arch.experts and "router" in w:
            routing = Routing(arch.experts, w["router"], w.get("router_bias"))
            self.mlp: GatedMlp | RoutedMlp = RoutedMlp(
                backend, routing, gate_up=w["experts.gate_up"], down=w["experts.down"], shared=dense
            )
        elif dense:
            self.mlp = dense

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        if only_wanted and self.routes_by_blocks:  # the router needs every row of a block
            return self(x, batch, cache, only_wanted=False).index_select(0, batch.wanted)
        x = self.attention(self.attention_norm(x), x, batch, cache, only_wanted)
        if isinstance(self.mlp, RoutedMlp):
            return self.mlp(self.mlp_norm(x), x, batch.live_rows(only_wanted), batch.positions)
        return self.mlp(self.mlp_norm(x), x)


class Decoder:
    def __init__(self, arch: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = arch
        self.backend = backend
        self.embedding: Embedding = weights["embedding"]
        self.head: Linear = weights["head"]
        self.norm = RMSNorm(backend, weights["norm"], arch.norm_eps)
        self.device: torch.device = self.norm.weight.device
        self.dtype: torch.dtype = self.norm.weight.dtype
        # The stacks of experts that are split between the GPU and the host.
        self.split_experts = [each.split for each in weights.values() if _is_split(each)]
        make_layer = self.layer_maker(arch, backend, self.device)
        self.layers = [
            make_layer(n, weights_under(f"layers.{n}.", weights)) for n in range(arch.layers)
        ]

    @staticmethod
    def layer_maker(
        arch: Architecture, backend: Backend, device: torch.device
    ) -> Callable[[int, Weights], Layer]:
        """Return a function that builds a layer from its index and weights. Calibration uses it."""
        cos_sin = cos_sin_table(arch.rope, arch.context).to(device)
        return lambda _, weights: DecoderLayer(arch, weights, backend, cos_sin)

    @staticmethod
    def scale(embedded: Tensor) -> Tensor:
        """Scale token embeddings to get the first layer's input."""
        return embedded

    def embed(self, batch: Batch, cache: KVCache) -> Tensor:
        return self.embedding(batch)

    def __call__(
        self, batch: Batch, cache: KVCache, heartbeat: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Return the final hidden states [wanted, width] of the wanted rows, before the LM head."""
        x = self.embed(batch, cache)
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, cache.layers[number], only_wanted=layer is self.layers[-1])
            if number in cache.outputs:
                outputs = cache.outputs[number]
                outputs.index_copy_(0, batch.slot_mapping, x.to(outputs.dtype))
            heartbeat()
        return self.norm(x)

    def save_step_state(
        self, probabilities: Tensor, rows: slice, batch: Batch, cache: KVCache
    ) -> None:
        """Save the state that the next step reads for these wanted rows, if the network has any."""


def _is_split(weight: Any) -> bool:
    return not isinstance(weight, Tensor) and getattr(weight, "split", None) is not None


def weights_under(prefix: str, weights: Weights) -> Weights:
    return {
        name.removeprefix(prefix): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
