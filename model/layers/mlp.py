"""The gated MLP, and the mixture-of-experts (MoE) MLP that routes each row to a few experts."""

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
        """Return the MLP's output [rows, width], added to `residual` if there is one."""
        return self.down(self.backend.swiglu(x, self.gate_up, self.gelu), residual)


@dataclass(frozen=True)
class RoutedMlp:
    backend: Backend
    routing: Routing
    gate_up: Any  # `gate_up` and `down` hold all experts' weights, from `Backend.stack`
    down: Any
    shared: GatedMlp | None  # an expert that every row goes through

    def __call__(self, x: Tensor, residual: Tensor, live: Tensor, positions: Tensor) -> Tensor:
        """Add the MLP's output to `residual` [rows, width]. Rows from `live` on are padding."""
        residual = self.backend.experts(
            x, self.routing, self.gate_up, self.down, residual, live=live, positions=positions
        )
        return self.shared(x, residual) if self.shared else residual
