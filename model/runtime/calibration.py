"""Calibration runs some text through each layer as it loads, and balances the layer for int4.

A weight's rounding error costs in proportion to the activation that it meets. So each input
channel of a matrix is multiplied by a factor that grows with its activations, which gives it more
of its group's 16 levels. Whatever makes that channel is divided by the same factor. The layer
computes what it did before, and no kernel needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.backends.base import Backend
from model.batch import Description
from model.families.architecture import Architecture
from model.kv_cache import cache_shape
from model.networks import NETWORKS
from model.spans import FIRST_PAGE, Span

_POWER = 0.15  # of an activation's mean square, which gives its factor. 0.12 to 0.2 do as well
_LARGEST_FACTOR = 16  # and its inverse is the least, so that no channel is lost or overflows
_PRIOR_ROWS = 16  # that an expert is taken to have seen at the mean of all experts


class _Observed:
    """This is a linear layer that adds up the squares of its inputs."""

    def __init__(self, backend: Backend, weight: Tensor) -> None:
        self.backend, self.weight, self.rows = backend, weight, 0
        self.squares = torch.zeros(weight.shape[1], device=weight.device)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.squares += x.float().square().sum(0)
        self.rows += len(x)
        return self.backend.linear(self.weight)(x, residual)


class Calibration:
    def __init__(
        self, shape: Architecture, backend: Backend, spans: Sequence[Span], embedded: Tensor
    ) -> None:
        """`embedded` is the spans' tokens as [rows, width], in the back end's type and device."""
        network, device = NETWORKS[shape.network], embedded.device
        self._shape, self._backend, self._x = shape, backend, network.scale(embedded)
        self._batch = Description(spans, cache_shape(shape, 0)).on(device)
        longest = max(span.stop for span in spans)
        self._make_layer = network.layer_maker(replace(shape, context=longest), backend, device)
        self._number = 0  # of the next layer

    def balance(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rescale the next layer in place. Give the mean squares of each matrix's new inputs."""
        squares, shape = self._observe(layer), self._shape

        def rescale(name: str, factors: Tensor) -> None:
            """`factors` is [inputs], or [experts, inputs]."""
            inputs = factors.shape[-1]
            stack = layer[name].view(factors.numel() // inputs, -1, inputs)
            stack.mul_(factors.view(-1, 1, inputs))
            if name in squares:
                squares[name] = squares[name] / factors.square()

        factors = _factors(squares["qkv"][0])
        layer["attention_norm"].div_(factors)
        rescale("qkv", factors)

        if shape.network == "decoder":  # whose values have no norm that would undo their factors
            # The heads that share values must share their factors.
            by_head = squares["out"].view(shape.kv_heads, -1, shape.head_size)
            factors = _factors(by_head.mean(1).flatten())
            layer["qkv"][-len(factors) :].div_(factors[:, None])
            if "qkv_bias" in layer:
                layer["qkv_bias"][-len(factors) :].div_(factors)
            rescale("out", factors.view(shape.kv_heads, 1, -1).expand_as(by_head).flatten())

        mlps = [prefix for prefix in ("", "experts.") if f"{prefix}gate_up" in layer]
        readers = {"mlp_norm": [n for n in ("gate_up", "experts.gate_up", "router") if n in layer]}
        if "experts_norm" in layer:
            readers = {"mlp_norm": ["gate_up"], "experts_norm": ["experts.gate_up"]}
        for norm, names in readers.items():
            factors = _factors(squares[names[0]].mean(0))
            layer[norm].div_(factors)
            for name in names:
                rescale(name, factors)
        for prefix in mlps:
            factors = _factors(squares[f"{prefix}down"])
            ups = layer[f"{prefix}gate_up"].view(len(factors), 2, -1, shape.width)[:, 1]
            ups.div_(factors[..., None])
            rescale(f"{prefix}down", factors)
        return {name: _relative(each).mean(0) for name, each in squares.items()}

    def _observe(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the layer, and give the mean squares of each matrix's inputs as [experts, inputs]."""
        weights: dict[str, Any] = dict(layer)
        stacks, experts = {}, self._shape.experts
        for name in (n for n, weight in layer.items() if weight.ndim == 2 and n != "router"):
            count = experts.count if experts and name.startswith("experts.") else 0
            stacks[name] = [_Observed(self._backend, w) for w in layer[name].chunk(count or 1)]
            weights[name] = stacks[name] if count else stacks[name][0]
        kv_heads, size, *_ = self._shape.heads_of(self._number)
        cache = self._x.new_zeros(2 * kv_heads, FIRST_PAGE, size)
        self._x = self._make_layer(self._number, weights)(self._x, self._batch, cache, False)
        self._number += 1
        return {name: _mean_squares(stack) for name, stack in stacks.items()}


def _mean_squares(stack: Sequence[_Observed]) -> Tensor:
    mean = torch.stack([each.squares for each in stack]).sum() / sum(each.rows for each in stack)
    prior = _PRIOR_ROWS * mean / len(stack[0].squares)
    weight = float(len(stack) > 1)
    squares = [(e.squares + weight * prior) / (e.rows + weight * _PRIOR_ROWS) for e in stack]
    return torch.stack(squares).nan_to_num_(1.0, 1.0).clamp_(min=1e-20)


def _relative(squares: Tensor) -> Tensor:
    """Divide by the geometric mean, which a few huge channels do not move."""
    return squares / squares.log().mean(-1, keepdim=True).exp()


def _factors(squares: Tensor) -> Tensor:
    return _relative(squares).pow_(_POWER).clamp_(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
