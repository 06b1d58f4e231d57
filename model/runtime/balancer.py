"""Keep the most used experts on the GPU, when some of them must be offloaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

_PASSES = 64  # between rebalances, each of which waits for the GPU once more
# A swap moves two experts over the bus, and the next passes may choose other experts. So it must
# have been worth this many fetches.
_MARGIN = _PASSES // 4


class Balanced(Protocol):
    uses: Tensor  # int32 [experts]: how many recent passes have used each expert

    def rebalance(self, uses: list[int], margin: int) -> None: ...


class ExpertBalancer:
    """Where an expert lies changes the speed of a pass, and never its result."""

    def __init__(self, stacks: Sequence[Balanced]) -> None:
        self._stacks = stacks
        self._passes = 0

    def after_pass(self) -> None:
        self._passes += 1
        if not self._stacks or self._passes % _PASSES:
            return
        all_uses = torch.stack([stack.uses for stack in self._stacks]).tolist()
        for stack, uses in zip(self._stacks, all_uses, strict=True):
            stack.rebalance(uses, _MARGIN)
            stack.uses //= 2  # so that older passes count for less
