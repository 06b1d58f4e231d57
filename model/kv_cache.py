"""The K/V cache owns the tensors behind the pages. The page manager hands the pages out."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from model.batch import CacheShape
from model.families.architecture import Architecture
from model.spans import BLANK_PAGE, FIRST_PAGE, window_capacity


def cache_shape(architecture: Architecture, capacity: int) -> CacheShape:
    windows = window_capacity(capacity, architecture.window) if architecture.window else None
    return CacheShape(capacity, windows, architecture.conditions_itself)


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
        self.capacity, self.taps, self.shape = capacity, taps, cache_shape(architecture, capacity)
        pages, window_pages = FIRST_PAGE + capacity, FIRST_PAGE + (self.shape.window_capacity or 0)
        # Each is [2 * kv_heads, pages, head_size], with the keys' heads first.
        self.layers = [
            torch.empty(
                2 * kv_heads, window_pages if window else pages, size, dtype=dtype, device=device
            )
            for kv_heads, size, _, window in architecture.layer_heads
        ]
        # A model that conditions itself has two rows for each page, for a step's mean embedding.
        soft_rows = 2 * pages * architecture.conditions_itself
        self.soft = torch.empty(soft_rows, architecture.width, dtype=dtype, device=device)
        self.soft[2 * BLANK_PAGE : 2 * BLANK_PAGE + 2].zero_()
        for layer in self.layers:
            layer[:, BLANK_PAGE].zero_()
        self.outputs = {
            layer: torch.empty(pages, architecture.width, dtype=dtype, device=device)
            for layer in taps
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.layers, self.soft, *self.outputs.values()))

    def read_outputs(self, pages: Tensor) -> Tensor:
        """Give the tapped layers' outputs in those pages, as [pages, taps * width]."""
        return torch.cat([self.outputs[layer].index_select(0, pages) for layer in self.taps], 1)
