"""An architecture is a decoder's shape, with the checkpoint's name for each of its tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
Tensors = dict[str, Shape]
# A parameter's kind decides how it is stored: a router stays float32, and matrices are quantized.
# `transposed_embedding` is the embedding as a matmul that takes probabilities.
Kind = Literal["embedding", "head", "transposed_embedding", "matrix", "experts", "vector", "router"]


class Parameter(NamedTuple):
    kind: Kind
    tensors: Tensors  # the checkpoint's, which are stacked by rows to make it

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.tensors.values()))


def expert_matrices(name: str, shape: Shape) -> list[str]:
    """If that tensor is a stack of experts, give the names that its matrices have when apart."""
    module, _, stack = name.rpartition(".")
    roles = stack.removesuffix("_proj").split("_") if len(shape) == 3 else []
    return [
        f"{module}.{n}.{role}_proj.weight" for n in range(shape[0] * bool(roles)) for role in roles
    ]


@dataclass(frozen=True)
class Rope:
    theta: float
    size: int  # the channels of a head that are rotated
    kind: str = "default"  # or linear, llama3, yarn
    # That kind's config keys, a `gain` on the result, and how many frequencies are `turning`.
    scaling: Mapping[str, float] = field(default_factory=dict)
    divisors: tuple[float, ...] = ()  # one for each frequency, as a GGUF file gives them


class Heads(NamedTuple):
    """These are the sizes of one layer's attention."""

    kv_heads: int
    size: int
    rope: Rope
    window: int = 0  # with one, a row sees only `window - 1` positions before its block


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]  # the others are dense
    count: int
    active: int
    width: int
    shared_width: int = 0
    sigmoid: bool = False  # with a bias for choosing; otherwise the scores are a softmax
    normalized: bool = False  # the chosen experts' weights sum to `scale`
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1


@dataclass(frozen=True)
class Drafts:
    """These settings make a decoder a DFlash drafter, with no embedding or head of its own."""

    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    target_layers: int
    block_size: int


@dataclass(frozen=True)
class Architecture:
    """This describes a pre-norm RoPE decoder whose gated MLPs are dense or routed."""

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
    network: Literal["decoder", "gemma"] = "decoder"
    gelu: bool = False  # gates the MLPs, in its tanh form, in place of SiLU
    window: int = 0  # of the layers that have one
    # With (beta, length), queries are multiplied by 1 + beta * ln(1 + position // length).
    query_growth: tuple[float, int] | None = None
    # As in Gemma: both ends of each branch have a norm, and so have the values of attention.
    has_sandwich_norms: bool = False
    softcap: float = 0.0  # of the logits
    conditions_itself: bool = False  # whether a step reads the last step's probabilities

    def heads_of(self, layer: int) -> Heads:
        return Heads(self.kv_heads, self.head_size, self.rope, self.window)

    @cached_property
    def layer_heads(self) -> list[Heads]:
        return [self.heads_of(layer) for layer in range(self.layers)]

    def parameters(self) -> dict[str, Parameter]:
        """Give the network's parameters by its own names. A tied head is none of them."""
        table = (self.vocab_size, self.width)
        shapes: dict[str, tuple[Kind, str, Shape]] = {
            "norm": ("vector", self.names["norm"], (self.width,))
        }
        if self.drafts:
            shapes["fuse"] = "matrix", "fc", (self.width, len(self.drafts.taps) * self.width)
            shapes["fused_norm"] = "vector", "hidden_norm", (self.width,)
        else:
            shapes["embedding"] = "embedding", self.names["embedding"], table
            if not self.tied:
                shapes["head"] = "head", self.names["head"], table
        parameters = {
            name: Parameter(kind, {f"{theirs}.weight": shape})
            for name, (kind, theirs, shape) in shapes.items()
        }
        for n in range(self.layers):
            parameters |= {f"layers.{n}.{name}": each for name, each in self._layer(n).items()}
        return parameters

    def _layer(self, number: int) -> dict[str, Parameter]:
        width, head = self.width, (self.head_size,)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def stack(
            kind: Kind, prefixes: Sequence[str] = ("",), suffix: str = ".weight", **shapes: Shape
        ) -> Parameter:
            names = {self.names[role].format(number): shape for role, shape in shapes.items()}
            return Parameter(kind, {p + n + suffix: s for p in prefixes for n, s in names.items()})

        def mlp(role: str, inner: int, count: int = 0) -> tuple[Parameter, Parameter]:
            module = self.names[role].format(number)
            prefixes = [f"{module}.{expert}." for expert in range(count)] or [f"{module}."]
            kind: Kind = "experts" if count else "matrix"
            gate_up = stack(kind, prefixes, gate=(inner, width), up=(inner, width))
            return gate_up, stack(kind, prefixes, down=(width, inner))

        layer = {
            "attention_norm": stack("vector", attention_norm=(width,)),
            "qkv": stack("matrix", qkv=(queries + 2 * keys, width))
            if "qkv" in self.names
            else stack("matrix", q=(queries, width), k=(keys, width), v=(keys, width)),
            "out": stack("matrix", out=(width, queries)),
            "mlp_norm": stack("vector", mlp_norm=(width,)),
        }
        if self.qkv_bias:
            layer["qkv_bias"] = stack("vector", suffix=".bias", q=(queries,), k=(keys,), v=(keys,))
        if self.qk_norm:
            layer["qk_norms"] = stack("vector", q_norm=head, k_norm=head)
        if not (experts := self.experts) or number not in experts.layers:
            layer["gate_up"], layer["down"] = mlp("mlp", self.mlp_width)
            return layer
        layer["router"] = stack("router", router=(experts.count, width))
        if experts.sigmoid:
            layer["router_bias"] = stack("router", suffix=".expert_bias", router=(experts.count,))
        if experts.shared_width:
            layer["gate_up"], layer["down"] = mlp("shared", experts.shared_width)
        layer["experts.gate_up"], layer["experts.down"] = mlp(
            "experts", experts.width, experts.count
        )
        return layer

    def tensors(self) -> Tensors:
        """Give every tensor that the checkpoint must hold."""
        return {
            n: shape for each in self.parameters().values() for n, shape in each.tensors.items()
        }

    def twins(self) -> dict[str, str]:
        """Map the second name of each tied tensor to its first. A file may hold either, or both."""
        head, embedding = (f"{self.names[role]}.weight" for role in ("head", "embedding"))
        return {head: embedding} if self.tied and not self.drafts else {}

    def is_redundant(self, tensor: str) -> bool:
        """Say whether a checkpoint may hold this tensor as well, to no effect."""
        return tensor.endswith(".inv_freq")

    @cached_property
    def sizes(self) -> Counter[Kind]:
        """These are the numbers of weights of each kind."""
        sizes: Counter[Kind] = Counter()
        for parameter in self.parameters().values():
            sizes[parameter.kind] += parameter.size
        return sizes

    @property
    def mlp_widths(self) -> list[int]:
        routed = [self.experts.width, self.experts.shared_width] if self.experts else []
        return [self.mlp_width, *routed]

    @property
    def activations_per_token(self) -> int:
        """This many values are alive at a layer's widest point, which is in its MLP."""
        attention = max(2 * (self.heads + each.kv_heads) * each.size for each in self.layer_heads)
        routed = self.experts.active * (self.experts.width + 2 * self.width) if self.experts else 0
        return 2 * self.width + attention + 3 * max(*self.mlp_widths, routed)

    def cache_values(self, windowed: bool) -> int:
        """Count a token's K/V in the layers that have a window, or in the others."""
        chosen = (each for each in self.layer_heads if bool(each.window) == windowed)
        return sum(2 * each.kv_heads * each.size for each in chosen)
