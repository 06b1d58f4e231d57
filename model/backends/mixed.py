"""A back end that delegates each operation to whichever back end was selected for it."""

from __future__ import annotations

import torch

from model.backends.base import Backend, EmbeddingTable
from model.backends.torch.backend import TorchBackend
from model.quant.groups import base_format
from model.quant.weights import Weight, format_of

# The methods that implement each operation. Each base format's matmul is an operation too.
METHODS = {
    "swiglu": ["swiglu"],
    "rope": ["rope"],
    "attention": ["attention"],
    "norm": ["norm", "add_and_norm", "merge_branches"],
    "experts": ["stack", "experts", "expert_outputs"],
    "sampler": ["sampler"],
}
# These depend on the host, and so prevent CUDA graph capture, unless their back end is capturable.
_HOST_DEPENDENT = ("attention", "experts", "sampler")


class MixedBackend(TorchBackend):
    def __init__(self, default: TorchBackend, device: torch.device) -> None:
        """Start with every operation of `default`, and take its name."""
        super().__init__(device, default.dtype)
        self.name = default.name
        self.is_capturable = default.is_capturable
        self.matmul_into = default.matmul_into  # type: ignore[method-assign]
        self._by_format: dict[str, Backend] = {}
        for operation in (*METHODS, *default.matmuls):
            self.use(operation, default)

    def use(self, operation: str, backend: Backend) -> None:
        if operation in METHODS:
            for method in METHODS[operation]:
                setattr(self, method, getattr(backend, method))
        else:
            self.matmuls[operation] = backend.matmuls[operation]
            self._by_format[operation] = backend
        if operation in _HOST_DEPENDENT and not backend.is_capturable:
            self.is_capturable = False

    def table(self, weight: Weight) -> EmbeddingTable:
        return self._by_format[base_format(format_of(weight))].table(weight)
