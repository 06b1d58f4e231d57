"""The outputs of some of a model's layers, kept beside its K/V for a drafter to read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor


class Features:
    def __init__(self, taps: Sequence[int], pool: Tensor, width: int) -> None:
        self.taps = taps
        self.values = pool.new_empty(len(taps), pool.shape[2], width)  # by tap, then by slot

    def writer(self, stores: Tensor, rows: Tensor | None = None) -> Callable[[int, Tensor], None]:
        """A batch's `tap`, which keeps those of its `rows` in the slots `stores`."""

        def tap(layer: int, x: Tensor) -> None:
            for index in (index for index, tapped in enumerate(self.taps) if tapped == layer):
                self.values[index].index_copy_(0, stores, x if rows is None else x[rows])

        return tap

    def read(self, slots: Tensor) -> Tensor:
        """[slots, taps * width]"""
        return (
            self.values.index_select(1, slots).transpose(0, 1).reshape(len(slots), -1).contiguous()
        )
