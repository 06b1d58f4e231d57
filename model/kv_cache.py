"""The KV cache tensors. The engine's page manager allocates the pages within them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from model.batch import CacheShape
from model.families.architecture import Architecture
from model.spans import BLANK_PAGE, FIRST_PAGE, window_capacity


def cache_shape(architecture: Architecture, capacity: int) -> CacheShape:
    windows = window_capacity(capacity, architecture.window) if architecture.window else None
    return CacheShape(capacity, windows, architecture.step_state_width > 0, architecture.window)


class KVCache:
    """The paged KV cache. On a CPU, a page takes physical memory only once it is written."""

    def __init__(
        self,
        architecture: Architecture,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        taps: Sequence[int] = (),
    ) -> None:
        """`taps` lists the layers whose outputs are also cached per page, for a drafter to read."""
        self.capacity = capacity
        self.taps = taps
        self.shape = cache_shape(architecture, capacity)
        pages = FIRST_PAGE + capacity
        window_pages = FIRST_PAGE + (self.shape.window_capacity or 0)
        # Each is [2 * kv_heads, pages, head_size], with the keys' heads first.
        self.layers = [
            torch.empty(
                2 * kv_heads,
                window_pages if window else pages,
                head_size,
                dtype=dtype,
                device=device,
            )
            for kv_heads, head_size, _, window in architecture.layer_heads
        ]
        # Per-position state that is carried between denoising steps. Each page has two rows, which
        # steps use alternately.
        width = architecture.step_state_width
        self.step_state = torch.empty(2 * pages if width else 0, width, dtype=dtype, device=device)
        self.step_state[2 * BLANK_PAGE : 2 * BLANK_PAGE + 2].zero_()
        for layer in self.layers:
            layer[:, BLANK_PAGE].zero_()
        self.outputs = {
            layer: torch.empty(pages, architecture.width, dtype=dtype, device=device)
            for layer in taps
        }

    @property
    def nbytes(self) -> int:
        return sum(
            tensor.nbytes for tensor in (*self.layers, self.step_state, *self.outputs.values())
        )

    def read_outputs(self, pages: Tensor) -> Tensor:
        """Return the `taps` layers' cached outputs for `pages`, as [pages, taps * width]."""
        return torch.cat([self.outputs[layer].index_select(0, pages) for layer in self.taps], 1)
