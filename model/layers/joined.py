"""A GGUF file may hold the queries, keys and values of one layer in different formats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from model.backends.base import Backend, Linear


@dataclass(frozen=True)
class JoinedLinear:
    backend: Backend
    parts: Sequence[Linear]
    widths: Sequence[int]  # each part gives the next so many outputs

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), sum(self.widths))
        for part, columns in zip(self.parts, y.split(list(self.widths), 1), strict=True):
            self.backend.matmul_into(part, x, columns)
        return y if residual is None else residual.add_(y)
