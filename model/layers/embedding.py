"""The token embedding layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from model.batch import Batch
from model.quant.weights import Weight, dequantize


@dataclass(frozen=True)
class Embedding:
    rows: Callable[[Tensor], Weight]  # gathers rows from the embedding table, or from a tied head
    dtype: torch.dtype
    # Offloaded to save GPU memory; the batch then carries the embedded rows.
    is_on_host: bool = False

    def look_up(self, tokens: Tensor) -> Tensor:
        return dequantize(self.rows(tokens), self.dtype)

    def __call__(self, batch: Batch) -> Tensor:
        """Return a new [rows, width] tensor, which the layers may modify in place."""
        return self.look_up(batch.tokens) if batch.embedded is None else batch.embedded.clone()
