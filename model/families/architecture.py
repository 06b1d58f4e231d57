"""A decoder's dimensions and options, and the checkpoint's name for each of its tensors."""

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
# `transposed_embedding` multiplies probabilities by the embedding table, for self-conditioning.
Kind = Literal["embedding", "head", "transposed_embedding", "matrix", "experts", "vector", "router"]


class Parameter(NamedTuple):
    kind: Kind
    tensors: Tensors  # the checkpoint tensors that are concatenated by rows to form it

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.tensors.values()))


def expert_matrices(name: str, shape: Shape) -> list[str]:
    """Return the per-expert matrix names of a stacked expert tensor, or [] for other tensors."""
    module, _, stack = name.rpartition(".")
    roles = stack.removesuffix("_proj").split("_") if len(shape) == 3 else []
    return [f"{module}.{n}.{role}_proj.weight" for n in range(shape[0]) for role in roles]


@dataclass(frozen=True)
class Rope:
    theta: float
    size: int  # the channels of a head that are rotated
    kind: str = "default"  # or linear, llama3, yarn
    # The config keys for `kind`. `gain` multiplies cos and sin, and `turning` is the number of
    # frequencies that rotate.
    scaling: Mapping[str, float] = field(default_factory=dict)
    divisors: tuple[float, ...] = ()  # one for each frequency, as a GGUF file gives them


class Heads(NamedTuple):
    """The attention settings of one layer."""

    kv_heads: int
    size: int
    rope: Rope
    window: int = 0  # if nonzero, a row attends to only `window - 1` positions before its block


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]  # the others are dense
    count: int
    active: int
    width: int
    shared_width: int = 0
    sigmoid: bool = False  # sigmoid scores with a selection bias; otherwise softmax
    normalized: bool = False  # the chosen experts' weights sum to `scale`
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1
    # Block-level routing. If `capacity` is set, each aligned block of `block_size` positions first
    # selects that many experts, by their best score in the block. Its rows then choose among those.
    capacity: int = 0
    block_size: int = 1


@dataclass(frozen=True)
class Drafts:
    """The settings of a DFlash drafter, a decoder with no embedding or LM head of its own."""

    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    target_layers: int
    block_size: int


@dataclass(frozen=True)
class Architecture:
    """A pre-norm RoPE decoder whose gated MLPs are dense or mixture-of-experts."""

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
    gelu: bool = False  # the MLPs use tanh GELU instead of SiLU
    window: int = 0  # the sliding window size, for the layers that use one
    # With (beta, length), queries are multiplied by 1 + beta * ln(1 + position // length).
    query_growth: tuple[float, int] | None = None
    # As in Gemma: each branch has a norm before and after it, and attention normalizes V too.
    has_sandwich_norms: bool = False
    softcap: float = 0.0  # of the logits
    # Self-conditioning: a step reads the previous step's probabilities.
    is_self_conditioning: bool = False

    @property
    def step_state_width(self) -> int:
        """How many values the network keeps for each position from one step to the next."""
        return self.width if self.is_self_conditioning else 0

    @property
    def rope_table_size(self) -> int:
        """How many cosines and sines the network computes once and keeps."""
        return self.context * self.rope.size

    def heads_of(self, layer: int) -> Heads:
        return Heads(self.kv_heads, self.head_size, self.rope, self.window)

    @cached_property
    def layer_heads(self) -> list[Heads]:
        return [self.heads_of(layer) for layer in range(self.layers)]

    def parameters(self) -> dict[str, Parameter]:
        """Return the network's parameters by our own names. A tied head is not included."""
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
            name: Parameter(kind, {f"{module}.weight": shape})
            for name, (kind, module, shape) in shapes.items()
        }
        for n in range(self.layers):
            parameters |= {f"layers.{n}.{name}": param for name, param in self._layer(n).items()}
        return parameters

    def _layer(self, number: int) -> dict[str, Parameter]:
        width = self.width
        head = (self.head_size,)
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size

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

        if "qkv" in self.names:
            qkv = stack("matrix", qkv=(queries + 2 * keys, width))
        else:
            qkv = stack("matrix", q=(queries, width), k=(keys, width), v=(keys, width))
        layer = {
            "attention_norm": stack("vector", attention_norm=(width,)),
            "qkv": qkv,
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
        """Return the shape of every tensor that the checkpoint must hold."""
        return {
            name: shape
            for parameter in self.parameters().values()
            for name, shape in parameter.tensors.items()
        }

    def tied_aliases(self) -> dict[str, str]:
        """Map each tied tensor's alias to its primary name. A file may hold either, or both."""
        head = f"{self.names['head']}.weight"
        embedding = f"{self.names['embedding']}.weight"
        return {head: embedding} if self.tied and not self.drafts else {}

    def tensors_with_aliases(self) -> Tensors:
        """Return each tensor's shape, under every name that a file may give it."""
        shapes = self.tensors()
        return shapes | {alias: shapes[name] for alias, name in self.tied_aliases().items()}

    def is_redundant(self, tensor: str) -> bool:
        """Return whether this is an extra checkpoint tensor that is safe to ignore."""
        return tensor.endswith(".inv_freq")

    @cached_property
    def sizes(self) -> Counter[Kind]:
        """The number of weights of each kind."""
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
        """The peak number of live activation values per token, which a layer reaches in its MLP."""
        attention = max(
            2 * (self.heads + heads.kv_heads) * heads.size for heads in self.layer_heads
        )
        routed = self.experts.active * (self.experts.width + 2 * self.width) if self.experts else 0
        return 2 * self.width + attention + 3 * max(*self.mlp_widths, routed)

    def cache_values(self, windowed: bool) -> int:
        """Count the cached values per token in the sliding-window layers, or in the others."""
        chosen = (heads for heads in self.layer_heads if bool(heads.window) == windowed)
        return sum(2 * heads.kv_heads * heads.size for heads in chosen)
