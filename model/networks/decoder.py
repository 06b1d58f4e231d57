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

# By the names of `Architecture.parameters`, each as the loader has prepared it for the back end.
Weights = Mapping[str, Any]


class Layer(Protocol):
    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        """Give the next x [rows, width], or only its wanted rows. It may overwrite x."""


class DecoderLayer:
    def __init__(
        self, shape: Architecture, weights: Weights, backend: Backend, cos_sin: Tensor
    ) -> None:
        eps, w = shape.norm_eps, weights
        self.attention_norm = RMSNorm(backend, w["attention_norm"], eps)
        extras = w.get("qkv_bias"), w.get("qk_norms"), eps, shape.query_growth
        self.attention = Attention(backend, w["qkv"], w["out"], cos_sin, *extras)
        self.mlp_norm = RMSNorm(backend, w["mlp_norm"], eps)
        dense = GatedMlp(backend, w["gate_up"], w["down"]) if "gate_up" in w else None
        if shape.experts and "router" in w:
            routing = Routing(shape.experts, w["router"], w.get("router_bias"))
            experts = w["experts.gate_up"], w["experts.down"]
            self.mlp: GatedMlp | RoutedMlp = RoutedMlp(backend, routing, *experts, shared=dense)
        elif dense:
            self.mlp = dense

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor, only_wanted: bool) -> Tensor:
        x = self.attention(self.attention_norm(x), x, batch, cache, only_wanted)
        if isinstance(self.mlp, RoutedMlp):
            return self.mlp(self.mlp_norm(x), x, batch.live_rows(only_wanted))
        return self.mlp(self.mlp_norm(x), x)


class Decoder:
    def __init__(self, shape: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture, self.backend = shape, backend
        self.embedding: Embedding = weights["embedding"]
        self.head: Linear = weights["head"]
        self.norm = RMSNorm(backend, weights["norm"], shape.norm_eps)
        self.device: torch.device = self.norm.weight.device
        self.dtype: torch.dtype = self.norm.weight.dtype
        make = self.layer_maker(shape, backend, self.device)
        self.layers = [make(n, under(f"layers.{n}.", weights)) for n in range(shape.layers)]

    @staticmethod
    def layer_maker(
        shape: Architecture, backend: Backend, device: torch.device
    ) -> Callable[[int, Weights], Layer]:
        """Give a function that builds a layer from its number and weights. Calibration uses it."""
        cos_sin = cos_sin_table(shape.rope, shape.context).to(device)
        return lambda _, weights: DecoderLayer(shape, weights, backend, cos_sin)

    @staticmethod
    def scale(embedded: Tensor) -> Tensor:
        """Turn rows of the embedding into the first layer's input."""
        return embedded

    def embed(self, batch: Batch, cache: KVCache) -> Tensor:
        return self.embedding(batch)

    def __call__(
        self, batch: Batch, cache: KVCache, heartbeat: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Give the wanted rows' final hidden states [wanted, width]. `head` makes them logits."""
        x = self.embed(batch, cache)
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, cache.layers[number], only_wanted=layer is self.layers[-1])
            if number in cache.outputs:
                outputs = cache.outputs[number]
                outputs.index_copy_(0, batch.slot_mapping, x.to(outputs.dtype))
            heartbeat()
        return self.norm(x)

    def remember(self, probabilities: Tensor, rows: slice, batch: Batch, cache: KVCache) -> None:
        """A network that conditions itself keeps what its next step needs of those wanted rows."""


def under(prefix: str, weights: Weights) -> Weights:
    return {n.removeprefix(prefix): each for n, each in weights.items() if n.startswith(prefix)}
