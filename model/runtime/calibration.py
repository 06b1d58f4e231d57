"""Calibration runs some text through each layer as it loads, and balances the layer for int4.

A weight's rounding error costs in proportion to the activation that it meets. So each input
channel of a matrix is multiplied by a factor that grows with its activations, which gives it more
of its group's 16 levels. Whatever makes that channel is divided by the same factor. The layer
computes what it did before, and no kernel needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from model.backends.base import Backend
from model.batch import Description
from model.families.architecture import Architecture
from model.layers.rope import cos_sin_table
from model.networks.decoder import DecoderLayer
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
        self._shape, self._backend, self._x = shape, backend, embedded
        self._batch = Description(spans, 0).on(embedded.device)
        longest = max(span.stop for span in spans)
        self._cos_sin = cos_sin_table(shape.rope, longest).to(embedded.device)
        self._cache = embedded.new_zeros(2 * shape.kv_heads, FIRST_PAGE, shape.head_size)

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

        # The heads that share values must share their factors.
        by_head = squares["out"].view(shape.kv_heads, -1, shape.head_size)
        factors = _factors(by_head.mean(1).flatten())
        layer["qkv"][-len(factors) :].div_(factors[:, None])
        if "qkv_bias" in layer:
            layer["qkv_bias"][-len(factors) :].div_(factors)
        rescale("out", factors.view(shape.kv_heads, 1, -1).expand_as(by_head).flatten())

        mlps = [prefix for prefix in ("", "experts.") if f"{prefix}gate_up" in layer]
        factors = _factors(squares[f"{mlps[0]}gate_up"].mean(0))
        layer["mlp_norm"].div_(factors)
        for name in {"gate_up", "experts.gate_up", "router"} & layer.keys():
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
        run = DecoderLayer(self._shape, weights, self._backend, self._cos_sin)
        self._x = run(self._x, self._batch, self._cache, only_wanted=False)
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
