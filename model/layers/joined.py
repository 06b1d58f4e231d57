"""A GGUF file may hold the queries, keys and values of one layer in different formats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from model.backends.base import Linear


@dataclass(frozen=True)
class JoinedLinear:
    parts: Sequence[Linear]  # each gives the next range of outputs

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        matmul = torch.cat([part(x) for part in self.parts], 1)
        return matmul if residual is None else residual.add_(matmul)
