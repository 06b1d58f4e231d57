"""The one transformer: a pre-norm RoPE decoder over a packed list of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from model.architecture import Architecture
from model.kernels.plain import Attend, Kernels, Linear


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    wanted: Tensor | None  # the rows to return; None for all
    attend: Attend  # the only place where rows meet, and only those of one span


class Norm(nn.Module):
    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width), requires_grad=False)
        self.eps, self.kernels = eps, kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self.weight, self.eps)


class Layer(nn.Module):
    # The loader sets these, because a kernel packs a matrix in its own way.
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear

    def __init__(self, architecture: Architecture, kernels: Kernels) -> None:
        super().__init__()
        self.attention_norm = Norm(architecture.width, architecture.norm_eps, kernels)
        self.mlp_norm = Norm(architecture.width, architecture.norm_eps, kernels)


class Transformer(nn.Module):
    head: Linear

    def __init__(self, architecture: Architecture, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.architecture, self.kernels = architecture, kernels
        self.embedding = nn.Embedding(architecture.vocab_size, architecture.width)
        self.layers = nn.ModuleList(
            Layer(architecture, kernels) for _ in range(architecture.layers)
        )
        self.norm = Norm(architecture.width, architecture.norm_eps, kernels)
        self.turns = rope_table(architecture).to(device)

    def forward(self, batch: Batch, heartbeat: Callable[[], None] = lambda: None) -> Tensor:
        """The final hidden states of the wanted rows. `head` turns them into logits."""
        shape, kernels = self.architecture, self.kernels
        x = self.embedding(batch.tokens).to(self.norm.weight.dtype)
        turns = self.turns.index_select(0, batch.positions)
        for number, layer in enumerate(cast(Iterable[Layer], self.layers)):
            qkv = layer.qkv(layer.attention_norm(x)).view(x.shape[0], -1, shape.head_size)
            kernels.rotate(qkv, turns, shape.heads + shape.kv_heads)
            mixed = batch.attend(number, qkv)
            if number == shape.layers - 1 and batch.wanted is not None:  # nothing reads the rest
                x, mixed = x.index_select(0, batch.wanted), mixed.index_select(0, batch.wanted)
            x = layer.out(mixed, x)
            x = layer.down(kernels.swiglu(layer.gate_up(layer.mlp_norm(x))), x)
            heartbeat()
        return self.norm(x)


def rope_table(architecture: Architecture) -> Tensor:
    """[context, (cos, sin), head_size / 2] in float32."""
    size = architecture.head_size
    frequencies = 1 / architecture.rope_theta ** (torch.arange(0, size, 2).float() / size)
    angles = torch.arange(architecture.context).float()[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1)
