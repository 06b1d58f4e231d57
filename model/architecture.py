"""The description that a family gives of a checkpoint. Free of torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    """A pre-norm RoPE decoder with a SwiGLU MLP."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocab_size: int  # rows of the embedding, padding included
    context: int
    rope_theta: float
    norm_eps: float
    mask_id: int
    stop_ids: tuple[int, ...]
    stop_tokens: tuple[str, ...]  # further stop tokens, which only the tokenizer knows
    # The checkpoint's module name for each role. `{}` stands for the layer's number.
    names: Mapping[str, str]

    def modules(self) -> dict[str, dict[str, Shape]]:
        """For each module of the transformer, the tensors that are stacked to make its weight."""
        width, mlp = self.width, self.mlp_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def tensors(layer: int | None = None, **shapes: Shape) -> dict[str, Shape]:
            return {f"{self.names[role].format(layer)}.weight": s for role, s in shapes.items()}

        # The largest come first, so that their temporary copies never add to a full model.
        modules = {
            "head": tensors(head=(self.vocab_size, width)),
            "embedding": tensors(embedding=(self.vocab_size, width)),
            "norm": tensors(norm=(width,)),
        }
        for n in range(self.layers):
            layer = {
                "attention_norm": tensors(n, attention_norm=(width,)),
                "qkv": tensors(n, q=(queries, width), k=(keys, width), v=(keys, width)),
                "out": tensors(n, out=(width, queries)),
                "mlp_norm": tensors(n, mlp_norm=(width,)),
                "gate_up": tensors(n, gate=(mlp, width), up=(mlp, width)),
                "down": tensors(n, down=(width, mlp)),
            }
            modules |= {f"layers.{n}.{name}": parts for name, parts in layer.items()}
        return modules

    def tensors(self) -> dict[str, Shape]:
        """Every tensor that the checkpoint must hold."""
        return {name: shape for parts in self.modules().values() for name, shape in parts.items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    @property
    def layer_parameters(self) -> int:
        """All but the embedding and the head."""
        layers = (parts for name, parts in self.modules().items() if name.startswith("layers."))
        return sum(math.prod(shape) for parts in layers for shape in parts.values())

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size
