"""How a GPU holds each format, and in how many bytes. `triton/packing.py` does the packing.

This is apart from the Triton back end so that memory can be planned without importing Triton.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from model.quant.groups import GROUP_SIZE, GROUPED, stretches

BLOCK_OUTPUTS = 64


@dataclass(frozen=True)
class Layout:
    """Kernels are compiled for a layout, so formats that are held alike share them."""

    bits: int  # of a code, or 0 for unquantized weights
    scaling: Literal["none", "row", "affine", "symmetric", "two-level"]
    span: int = GROUP_SIZE  # the inputs that share a scale, unless a whole row does
    is_float: bool = False  # the codes are e4m3 or e2m1, and not integers

    @property
    def is_packed(self) -> bool:
        """Tensor cores read unquantized and int8 weights as they are."""
        return self.is_float or self.has_groups

    @property
    def has_groups(self) -> bool:
        return self.scaling not in ("none", "row")

    @property
    def counts_from_zero(self) -> bool:
        """A scale multiplies the code in Q4_K and Q5_K, and elsewhere the code less `middle`."""
        return self.scaling == "two-level" and self.span == GROUP_SIZE

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)


def layout_of(format_: str) -> Layout:
    if grouped := GROUPED.get(format_):
        return Layout(grouped.bits, grouped.scaling, grouped.span, is_float=format_ == "fp4")
    return {
        "none": Layout(0, "none"),
        "int8": Layout(8, "row"),
        "fp8": Layout(8, "row", is_float=True),
        "int4": Layout(4, "affine"),
    }[format_]


def packed_row_bytes(format_: str, inputs: int, itemsize: int) -> int:
    """Count the bytes of one output of a quantized matrix. `itemsize` is the activations'."""
    layout = layout_of(format_)
    codes = inputs * layout.bits // 8
    if layout.scaling == "row":
        return codes + 4
    if layout.scaling == "two-level":
        factors = 2 if format_ == "q6" else 4
        return codes + 4 * -(-inputs // 64) + factors * stretches(inputs)
    values = 2 if layout.scaling == "affine" else 1
    return codes + values * itemsize * (inputs // layout.span)
