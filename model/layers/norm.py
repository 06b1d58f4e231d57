"""The RMSNorm layer."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from model.backends.base import Backend


@dataclass(frozen=True)
class RMSNorm:
    backend: Backend
    weight: Tensor  # [width]
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.norm(x, self.weight, self.eps)
