"""A back end that takes each operation from whichever candidate has won it."""

from __future__ import annotations

import torch

from model.backends.base import Backend
from model.backends.torch.backend import TorchBackend

# The methods that make each operation. The matmuls of each base format are an operation too.
METHODS = {
    "swiglu": ["swiglu"],
    "rope": ["rope"],
    "attention": ["attention"],
    "norm": ["norm", "add_and_norm", "merge_branches"],
    "experts": ["stack", "experts", "expert_outputs"],
    "sampler": ["sampler"],
}
_NEED_THE_HOST = ("attention", "experts", "sampler")  # unless their back end is capturable


class MixedBackend(TorchBackend):
    def __init__(self, usual: TorchBackend, device: torch.device) -> None:
        """It begins as `usual`, whose name it keeps."""
        super().__init__(device, usual.dtype)
        self.name = usual.name
        self.is_capturable = usual.is_capturable
        self.matmul_into = usual.matmul_into  # type: ignore[method-assign]
        for operation in (*METHODS, *usual.matmuls):
            self.use(operation, usual)

    def use(self, operation: str, backend: Backend) -> None:
        if operation in METHODS:
            for method in METHODS[operation]:
                setattr(self, method, getattr(backend, method))
        else:
            self.matmuls[operation] = backend.matmuls[operation]
        if operation == "none":
            self.table = backend.table  # type: ignore[method-assign]
        if operation in _NEED_THE_HOST and not backend.is_capturable:
            self.is_capturable = False
