"""The K/V cache owns the tensors behind the pages. The page manager hands the pages out."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from model.families.architecture import Architecture
from model.spans import BLANK_PAGE, FIRST_PAGE


class KVCache:
    """On a CPU, a page takes memory only once it has been written."""

    def __init__(
        self,
        architecture: Architecture,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        taps: Sequence[int] = (),
    ) -> None:
        """The pages also keep the outputs of the layers in `taps`, for a drafter to read."""
        self.capacity, self.taps = capacity, taps
        pages = FIRST_PAGE + capacity
        # Each is [2 * kv_heads, pages, head_size], with the keys' heads first.
        self.layers = [
            torch.empty(2 * kv_heads, pages, head_size, dtype=dtype, device=device)
            for kv_heads, head_size in architecture.cache_shapes
        ]
        for layer in self.layers:
            layer[:, BLANK_PAGE].zero_()
        self.outputs = {
            layer: torch.empty(pages, architecture.width, dtype=dtype, device=device)
            for layer in taps
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.layers, *self.outputs.values()))

    def read_outputs(self, pages: Tensor) -> Tensor:
        """Give the tapped layers' outputs in those pages, as [pages, taps * width]."""
        return torch.cat([self.outputs[layer].index_select(0, pages) for layer in self.taps], 1)
