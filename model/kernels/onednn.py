"""Products on weights prepacked for oneDNN. Its ops are private to torch, and may be absent."""

from __future__ import annotations

import torch
from torch import Tensor

from model.kernels.plain import Linear

STEP_ROWS = 32  # the usual block length, which the packing is tuned for


class OneDnnLinear(Linear):
    name = "oneDNN"

    def __init__(self, weight: Tensor) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, STEP_ROWS))

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, None, "none", [], "")
