"""Activation-aware weight scaling for int4, calibrated on sample text as each layer loads.

The cost of a weight's rounding error is proportional to the activation that it multiplies. So each
input channel of a matrix is scaled by a factor that grows with its activations, which gives the
channel more of its group's 16 levels. The norm or matrix that produces the channel is divided by
the same factor. The layer computes the same function, so the kernels need no changes.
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

# A channel's factor is its mean square to this power. Values from 0.12 to 0.2 work equally well.
_FACTOR_EXPONENT = 0.15
_MAX_FACTOR = 16  # factors are clamped to [1/16, 16], so that no channel vanishes or overflows
_PRIOR_ROWS = 16  # smoothing: each expert gets this many extra rows at the mean over all experts


class _ObservedLinear:
    """A linear layer that accumulates the sum of squares of each input channel."""

    def __init__(self, backend: Backend, weight: Tensor) -> None:
        self.backend = backend
        self.weight = weight
        self.rows = 0
        self.squares = torch.zeros(weight.shape[1], device=weight.device)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.squares += x.float().square().sum(0)
        self.rows += len(x)
        return self.backend.linear(self.weight)(x, residual)


class Calibration:
    def __init__(
        self, arch: Architecture, backend: Backend, spans: Sequence[Span], embedded: Tensor
    ) -> None:
        """`embedded` is the spans' token embeddings [rows, width], in the back end's dtype.

        It must be on the back end's device.
        """
        network = NETWORKS[arch.network]
        device = embedded.device
        self._arch = arch
        self._backend = backend
        self._x = network.scale(embedded)
        self._batch = Description(spans, cache_shape(arch, 0)).on(device)
        longest = max(span.stop for span in spans)
        self._make_layer = network.layer_maker(replace(arch, context=longest), backend, device)
        self._layer_index = 0  # of the next layer to run

    def balance(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rescale the next layer in place. Return each matrix's mean squared inputs afterwards."""
        squares = self._observe(layer)
        arch = self._arch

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

        if not arch.has_sandwich_norms:  # those models normalize V, which would undo the scaling
            # Query heads that share a KV head must share their factors.
            by_head = squares["out"].view(arch.kv_heads, -1, arch.head_size)
            factors = _factors(by_head.mean(1).flatten())
            layer["qkv"][-len(factors) :].div_(factors[:, None])
            if "qkv_bias" in layer:
                layer["qkv_bias"][-len(factors) :].div_(factors)
            rescale("out", factors.view(arch.kv_heads, 1, -1).expand_as(by_head).flatten())

        mlps = [prefix for prefix in ("", "experts.") if f"{prefix}gate_up" in layer]
        consumers = {
            "mlp_norm": [n for n in ("gate_up", "experts.gate_up", "router") if n in layer]
        }
        if "experts_norm" in layer:
            consumers = {"mlp_norm": ["gate_up"], "experts_norm": ["experts.gate_up"]}
        for norm, names in consumers.items():
            factors = _factors(squares[names[0]].mean(0))
            layer[norm].div_(factors)
            for name in names:
                rescale(name, factors)
        for prefix in mlps:
            factors = _factors(squares[f"{prefix}down"])
            ups = layer[f"{prefix}gate_up"].view(len(factors), 2, -1, arch.width)[:, 1]
            ups.div_(factors[..., None])
            rescale(f"{prefix}down", factors)
        return {name: _relative(values).mean(0) for name, values in squares.items()}

    def _observe(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the layer, and return each matrix's mean squared inputs as [experts, inputs]."""
        weights: dict[str, Any] = dict(layer)
        stacks = {}
        experts = self._arch.experts
        for name in (n for n, weight in layer.items() if weight.ndim == 2 and n != "router"):
            count = experts.count if experts and name.startswith("experts.") else 0
            stacks[name] = [
                _ObservedLinear(self._backend, w) for w in layer[name].chunk(count or 1)
            ]
            weights[name] = stacks[name] if count else stacks[name][0]
        kv_heads, size, *_ = self._arch.heads_of(self._layer_index)
        cache = self._x.new_zeros(2 * kv_heads, FIRST_PAGE, size)
        self._x = self._make_layer(self._layer_index, weights)(self._x, self._batch, cache, False)
        self._layer_index += 1
        return {name: _mean_squares(stack) for name, stack in stacks.items()}


def _mean_squares(stack: Sequence[_ObservedLinear]) -> Tensor:
    total_rows = sum(linear.rows for linear in stack)
    mean = torch.stack([linear.squares for linear in stack]).sum() / total_rows
    prior = _PRIOR_ROWS * mean / len(stack[0].squares)
    prior_weight = 1.0 if len(stack) > 1 else 0.0  # only experts are smoothed
    squares = [
        (linear.squares + prior_weight * prior) / (linear.rows + prior_weight * _PRIOR_ROWS)
        for linear in stack
    ]
    return torch.stack(squares).nan_to_num_(1.0, 1.0).clamp_(min=1e-20)


def _relative(squares: Tensor) -> Tensor:
    """Divide by the geometric mean, which is robust to a few outlier channels."""
    return squares / squares.log().mean(-1, keepdim=True).exp()


def _factors(squares: Tensor) -> Tensor:
    return _relative(squares).pow_(_FACTOR_EXPONENT).clamp_(1 / _MAX_FACTOR, _MAX_FACTOR)
