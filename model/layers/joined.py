"""A linear layer made of several matmuls, whose outputs are concatenated.

A GGUF file may store the Q, K and V weights of one layer in different formats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from model.backends.base import Backend, Linear


@dataclass(frozen=True)
class JoinedLinear:
    backend: Backend
    parts: Sequence[Linear]
    widths: Sequence[int]  # the number of outputs of each part

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), sum(self.widths))
        for part, columns in zip(self.parts, y.split(list(self.widths), 1), strict=True):
            self.backend.matmul_into(part, x, columns)
        return y if residual is None else residual.add_(y)
