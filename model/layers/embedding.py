"""The embedding turns a batch's tokens into the first hidden states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from model.batch import Batch


@dataclass(frozen=True)
class Embedding:
    rows: Callable[[Tensor], Tensor]  # of a table of its own, or of a tied head's
    dtype: torch.dtype
    is_on_host: bool = False  # where a GPU has no room for it

    def look_up_on_host(self, tokens: Tensor) -> Tensor | None:
        """Give the rows [tokens, width] that a batch must bring to the device, if it must."""
        return self.rows(tokens).to(self.dtype) if self.is_on_host else None

    def __call__(self, batch: Batch) -> Tensor:
        """Give [rows, width], which the layers then add to in place."""
        if batch.embedded is not None:
            return batch.embedded.clone()
        return self.rows(batch.tokens).to(self.dtype)
