"""The one transformer: a pre-norm RoPE decoder over a packed list of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from model.architecture import Architecture
from model.kernels.plain import Attend, Kernels, Linear
from model.mlp import Mlp, RoutedMlp, Weight
from model.rope import rope_table


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    wanted: Tensor | None  # the rows to return; None for all
    attend: Attend  # the only place where rows meet, and only those of one span
    tap: Callable[[int, Tensor], None] | None = None  # is shown each layer's output


class Layer(nn.Module):
    # The loader sets these, because a kernel packs a matrix in its own way.
    qkv: Linear
    out: Linear

    def __init__(self, shape: Architecture, number: int, kernels: Kernels) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = Weight(shape.width), Weight(shape.width)
        if shape.qkv_bias:
            self.qkv_bias = Weight((shape.heads + 2 * shape.kv_heads) * shape.head_size)
        if shape.qk_norm:
            self.qk_norm = Weight(2 * shape.head_size)  # for queries, then for keys
        self.mlp: nn.Module = Mlp(kernels)
        if shape.experts and number in shape.experts.layers:
            self.mlp = RoutedMlp(shape.width, shape.experts, kernels)


class Transformer(nn.Module):
    head: Linear
    fuse: Linear  # only in a DFlash drafter

    def __init__(self, shape: Architecture, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.architecture, self.kernels = shape, kernels
        self.embedding = Weight(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(Layer(shape, n, kernels) for n in range(shape.layers))
        self.norm = Weight(shape.width)
        if shape.drafts:
            self.fused_norm = Weight(shape.width)
        self.turns = rope_table(shape.rope, shape.context).to(device)

    def forward(self, batch: Batch, heartbeat: Callable[[], None] = lambda: None) -> Tensor:
        """The final hidden states of the wanted rows. `head` turns them into logits."""
        shape, kernels, eps = self.architecture, self.kernels, self.architecture.norm_eps
        x = self.embedding.weight.index_select(0, batch.tokens).to(self.norm.weight.dtype)
        turns = self.turns.index_select(0, batch.positions)
        for number, layer in enumerate(cast(Iterable[Layer], self.layers)):
            qkv = self.project(layer, kernels.norm(x, layer.attention_norm.weight, eps), turns)
            mixed = batch.attend(number, qkv)
            if number == shape.layers - 1 and batch.wanted is not None:  # nothing reads the rest
                x, mixed = x.index_select(0, batch.wanted), mixed.index_select(0, batch.wanted)
            x = layer.out(mixed, x)
            x = layer.mlp(kernels.norm(x, layer.mlp_norm.weight, eps), x)
            if batch.tap:
                batch.tap(number, x)
            heartbeat()
        return kernels.norm(x, self.norm.weight, eps)

    def project(self, layer: Layer, x: Tensor, turns: Tensor) -> Tensor:
        """Queries, keys and values, ready for attention: [rows, all their heads, head size]."""
        shape, qkv = self.architecture, layer.qkv(x)
        if shape.qkv_bias:
            qkv += layer.qkv_bias.weight
        qkv = qkv.view(x.shape[0], -1, shape.head_size)
        if shape.qk_norm:
            self.kernels.norm_heads(
                qkv, layer.qk_norm.weight, shape.heads, shape.kv_heads, shape.norm_eps
            )
        self.kernels.rotate(qkv, turns, shape.heads + shape.kv_heads)
        return qkv
