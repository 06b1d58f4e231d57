"""The MLP of a layer: dense, or a few experts out of many."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.architecture import Experts
from model.kernels.plain import Kernels, Linear


class Weight(nn.Module):
    """A tensor that is used as it is. A wide one stays float32 whatever the model's type."""

    def __init__(self, *shape: int, wide: bool = False) -> None:
        super().__init__()
        self.weight, self.wide = nn.Parameter(torch.empty(shape), requires_grad=False), wide


class Mlp(nn.Module):
    # The loader sets these, because a kernel packs a matrix in its own way.
    gate_up: Linear
    down: Linear

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.kernels.swiglu(self.gate_up(x)), residual)


class RoutedMlp(nn.Module):
    def __init__(self, width: int, shape: Experts, kernels: Kernels) -> None:
        super().__init__()
        self.shape = shape
        self.router = Weight(shape.count, width, wide=True)
        if shape.sigmoid:
            self.router_bias = Weight(shape.count, wide=True)
        self.experts = nn.ModuleList(Mlp(kernels) for _ in range(shape.count))
        self.shared = Mlp(kernels) if shape.shared_width else None

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """Each expert runs once, on just the rows that chose it."""
        weights, chosen = self._route(F.linear(x.float(), self.router.weight))
        by_expert, order = chosen.flatten().sort(stable=True)
        experts, counts = (t.tolist() for t in by_expert.unique_consecutive(return_counts=True))
        rows = order // self.shape.active
        inputs = x.index_select(0, rows).split(counts)
        outputs = torch.cat(
            [self.experts[n](part) for n, part in zip(experts, inputs, strict=True)]
        )
        # Back in the rows' own order, since adding by index has no fixed order on a GPU.
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        residual.add_((by_row * weights[..., None]).sum(1))
        return self.shared(x, residual) if self.shared else residual

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and numbers of each row's experts, both [rows, active]."""
        shape = self.shape
        if not shape.sigmoid:
            return logits.softmax(-1).topk(shape.active)
        scores = logits.sigmoid()
        # The bias and the groups decide which experts are chosen, but not their weights.
        groups = (scores + self.router_bias.weight).unflatten(1, (shape.groups, -1))
        merit = groups.topk(2).values.sum(-1)
        losers = merit.topk(shape.groups - shape.active_groups, largest=False).indices
        groups.scatter_(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = groups.flatten(1).topk(shape.active).indices
        weights = scores.gather(1, chosen)
        if shape.active > 1:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return weights * shape.scale, chosen
