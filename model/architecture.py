"""The shape of a decoder, and the checkpoint's name for each of its tensors. Free of torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

Shape = tuple[int, ...]
Tensors = dict[str, Shape]


@dataclass(frozen=True)
class Rope:
    theta: float
    size: int  # the channels of a head that are rotated
    kind: str = "default"  # or linear, llama3, yarn
    scaling: Mapping[str, float] = field(default_factory=dict)  # that kind's config keys


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]  # the others are dense
    count: int
    active: int
    width: int
    shared_width: int = 0
    # Otherwise scores are a softmax, and are used as they are.
    sigmoid: bool = False  # with a bias for choosing, and weights that sum to `scale`
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1


@dataclass(frozen=True)
class Drafts:
    """What makes a decoder a DFlash drafter, with no embedding or head of its own."""

    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    target_layers: int
    block_size: int


@dataclass(frozen=True)
class Architecture:
    """A pre-norm RoPE decoder with a SwiGLU MLP, dense or routed."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocab_size: int  # rows of the embedding, padding included
    context: int
    rope: Rope
    norm_eps: float
    # The checkpoint's module name for each role. `{}` stands for the layer's number.
    names: Mapping[str, str]
    tied: bool = False  # the head is the embedding
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    drafts: Drafts | None = None

    def modules(self) -> dict[str, Tensors]:
        """For each module of the transformer, the tensors that are stacked to make its weight."""
        table = (self.vocab_size, self.width)
        modules: dict[str, Tensors] = {
            "head": {f"{self.names['embedding' if self.tied else 'head']}.weight": table},
            "embedding": {f"{self.names['embedding']}.weight": table},
        }
        if self.drafts:
            modules = {
                "fuse": {"fc.weight": (self.width, len(self.drafts.taps) * self.width)},
                "fused_norm": {"hidden_norm.weight": (self.width,)},
            }
        modules["norm"] = {f"{self.names['norm']}.weight": (self.width,)}
        for n in range(self.layers):
            modules |= {f"layers.{n}.{name}": parts for name, parts in self._layer(n).items()}
        return modules

    def _layer(self, number: int) -> dict[str, Tensors]:
        width, head = self.width, (self.head_size,)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def tensors(prefix: str = "", suffix: str = ".weight", **shapes: Shape) -> Tensors:
            return {
                prefix + self.names[role].format(number) + suffix: s for role, s in shapes.items()
            }

        def mlp(ours: str, role: str, inner: int, index: str = "") -> dict[str, Tensors]:
            prefix = self.names[role].format(number) + index + "."
            return {
                f"{ours}{index}.gate_up": tensors(prefix, gate=(inner, width), up=(inner, width)),
                f"{ours}{index}.down": tensors(prefix, down=(width, inner)),
            }

        layer: dict[str, Tensors] = {
            "attention_norm": tensors(attention_norm=(width,)),
            "qkv": tensors(qkv=(queries + 2 * keys, width))
            if "qkv" in self.names
            else tensors(q=(queries, width), k=(keys, width), v=(keys, width)),
            "out": tensors(out=(width, queries)),
            "mlp_norm": tensors(mlp_norm=(width,)),
        }
        if self.qkv_bias:
            layer["qkv_bias"] = tensors(suffix=".bias", q=(queries,), k=(keys,), v=(keys,))
        if self.qk_norm:
            layer["qk_norm"] = tensors(q_norm=head, k_norm=head)
        if not (experts := self.experts) or number not in experts.layers:
            return layer | mlp("mlp", "mlp", self.mlp_width)
        layer["mlp.router"] = tensors(router=(experts.count, width))
        if experts.sigmoid:
            layer["mlp.router_bias"] = tensors(suffix=".expert_bias", router=(experts.count,))
        if experts.shared_width:
            layer |= mlp("mlp.shared", "shared", experts.shared_width)
        for expert in range(experts.count):
            layer |= mlp("mlp.experts", "experts", experts.width, f".{expert}")
        return layer

    def tensors(self) -> Tensors:
        """Every tensor that the checkpoint must hold."""
        return {name: shape for parts in self.modules().values() for name, shape in parts.items()}

    def is_redundant(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor as well, to no effect."""
        return tensor.endswith(".inv_freq") or (
            self.tied and tensor == f"{self.names['head']}.weight"
        )

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.width + self.table_parameters * (2 - self.tied)

    @property
    def table_parameters(self) -> int:
        return 0 if self.drafts else self.vocab_size * self.width

    @cached_property
    def layer_parameters(self) -> int:
        layers = (parts for n in range(self.layers) for parts in self._layer(n).values())
        return sum(math.prod(shape) for parts in layers for shape in parts.values())

    @property
    def mlp_widths(self) -> list[int]:
        routed = [self.experts.width, self.experts.shared_width] if self.experts else []
        return [self.mlp_width, *routed]

    @property
    def activations_per_token(self) -> int:
        """The values that are alive at a layer's widest point, in its MLP."""
        attention = (2 * self.heads + 2 * self.kv_heads) * self.head_size
        return 2 * self.width + attention + 3 * max(self.mlp_widths)

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size
