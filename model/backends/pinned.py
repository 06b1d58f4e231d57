"""Pinned (page-locked) host memory, which a GPU kernel can read over the bus."""

from __future__ import annotations

import mmap
import weakref

import torch
from torch import Tensor

from model.errors import LoadError

_PORTABLE_AND_MAPPED = 3  # the flags of cudaHostRegister


def copy_of(tensor: Tensor) -> Tensor:
    """Return a pinned copy. `pin_memory` would round its size up to a power of two."""
    if not tensor.is_cuda:  # Triton's interpreter
        return tensor.clone()
    return _allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _allocate(size: int) -> Tensor:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # whole pages, which no other tensor shares
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), size, _PORTABLE_AND_MAPPED)):
        raise LoadError(
            "the driver cannot pin enough memory for the offloaded experts. Under WSL2, raise "
            "`memory` in .wslconfig. Otherwise choose a smaller file, or use --device cpu"
        )

    def unpin(address: int, _pages_stay_mapped_until_now: mmap.mmap) -> None:
        runtime.cudaHostUnregister(address)

    weakref.finalize(memory.untyped_storage(), unpin, memory.data_ptr(), pages).atexit = False
    return memory
