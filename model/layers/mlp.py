"""A layer's MLP is either gated, or routes each row to a few gated experts out of many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from model.backends.base import Backend, Linear, Routing


@dataclass(frozen=True)
class GatedMlp:
    backend: Backend
    gate_up: Linear
    down: Linear
    gelu: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Add to any `residual`, which like x is [rows, width]."""
        return self.down(self.backend.swiglu(x, self.gate_up, self.gelu), residual)


@dataclass(frozen=True)
class RoutedMlp:
    backend: Backend
    routing: Routing
    gate_up: Any  # these two are all the experts' weights, as the back end has stacked them
    down: Any
    shared: GatedMlp | None  # an expert that every row goes through

    def __call__(self, x: Tensor, residual: Tensor, live: Tensor) -> Tensor:
        """Add to `residual`, which like x is [rows, width]. Rows from `live` on are padding."""
        residual = self.backend.experts(
            x, self.routing, self.gate_up, self.down, residual, live=live
        )
        return self.shared(x, residual) if self.shared else residual
