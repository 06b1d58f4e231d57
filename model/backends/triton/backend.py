"""The Triton back end overrides every operation, and can hand any one of them back to torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.backends.base import Backend, BatchSampler, Linear, Matmul, Routing
from model.backends.torch.backend import TorchBackend
from model.backends.triton import matmuls, rows
from model.backends.triton.attention import attention
from model.backends.triton.card import Card
from model.backends.triton.experts import experts
from model.backends.triton.sampler import TritonSampler
from model.batch import Batch
from model.quant.weights import Weight

# The methods that make each operation, besides the matmuls.
_METHODS = {"experts": ("stack", "experts"), "sampler": ("batch_sampler",)}


class TritonBackend(TorchBackend):
    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str = "none", processors: int = 1
    ) -> None:
        """`quantize` is the layers' format, and `processors` is as for `Card`."""
        super().__init__(device, dtype)
        self.card, self.norm_rounds = Card(device, processors), quantize == "int8"
        self.can_capture_experts = self.reads_pages_in_place = True
        self.matmuls = {format_: self.candidates(format_)[0] for format_ in self.matmuls}

    def candidates(self, format_: str) -> list[Matmul]:
        if format_ == "none":
            return [Matmul("cuBLAS", partial(matmuls.CublasLinear, dtype=self.dtype))]
        pack = partial(matmuls.TritonLinear, dtype=self.dtype, card=self.card)
        return [Matmul(f"triton {format_}", pack)]

    def hand_back(self, operation: str, reference: Backend) -> None:
        """From now on, `reference` does that operation, or the matmuls of that format."""
        if operation in self.matmuls:
            self.matmuls[operation] = reference.matmuls[operation]
            self.norm_rounds &= operation != "int8"
            return
        for method in _METHODS.get(operation, (operation,)):
            setattr(self, method, getattr(reference, method))
        self.can_capture_experts &= operation != "experts"
        self.reads_pages_in_place &= operation != "attention"

    def stack(self, weight: Weight, count: int) -> matmuls.Packed:
        return matmuls.pack(weight, self.dtype, self.card)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (rows.norm_and_round if self.norm_rounds else rows.norm)(x, weight, eps)

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        if isinstance(gate_up, matmuls.TritonLinear):
            return gate_up.swiglu(x, gelu)
        return rows.swiglu(gate_up(x), gelu)

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        rows.rope(qkv, cos_sin, norms, eps, batch, cache)

    def attention(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: Tensor,
        window: int = 0,
        only_wanted: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        return attention(qkv, batch, cache, window, only_wanted, scale, self.card)

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        residual: Tensor,
        routed: Tensor | None = None,
    ) -> Tensor:
        return experts(x, routing, gate_up, down, residual, x if routed is None else routed)

    def batch_sampler(
        self, banned: Sequence[int], vocab_size: int, softcap: float = 0.0
    ) -> BatchSampler | None:
        return TritonSampler(banned, vocab_size, self.device, softcap)
