"""A layer's MLP is either gated, or routes each row to a few gated experts out of many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from model.backends.base import Backend, Linear
from model.families.architecture import Experts


@dataclass(frozen=True)
class GatedMlp:
    backend: Backend
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add to `residual`, which like x is [rows, width]."""
        return self.down(self.backend.swiglu(x, self.gate_up), residual)


@dataclass(frozen=True)
class RoutedMlp:
    backend: Backend
    experts: Experts
    router: Tensor  # [experts, width]
    router_bias: Tensor | None  # [experts]
    gate_up: Sequence[Linear]
    down: Sequence[Linear]
    shared: GatedMlp | None  # an expert that every row goes through

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add to `residual`, which like x is [rows, width]."""
        weights, chosen = self.backend.route(x, self.router, self.router_bias, self.experts)
        residual = self.backend.experts(x, self.gate_up, self.down, weights, chosen, residual)
        return self.shared(x, residual) if self.shared else residual
