"""The GPU memory layout and size of each weight format. `triton/packing.py` does the packing.

This is separate from the Triton back end so that memory can be planned without importing Triton.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from model.quant.groups import GROUP_SIZE, GROUPED, super_blocks

BLOCK_OUTPUTS = 64


@dataclass(frozen=True)
class WeightLayout:
    """How a format is stored. Kernels are compiled per layout, so formats can share them."""

    bits: int  # of a code, or 0 for unquantized weights
    scaling: Literal["none", "row", "affine", "symmetric", "two-level"]
    span: int = GROUP_SIZE  # inputs per scale, unless scaling is per row
    is_float: bool = False  # the codes are e4m3 or e2m1, and not integers

    @property
    def is_packed(self) -> bool:
        """Whether weights need repacking. Tensor cores read unquantized and int8 ones directly."""
        return self.is_float or self.has_groups

    @property
    def has_groups(self) -> bool:
        return self.scaling not in ("none", "row")

    @property
    def counts_from_zero(self) -> bool:
        """Whether the scale multiplies the raw code (Q4_K, Q5_K) instead of `code - middle`."""
        return self.scaling == "two-level" and self.span == GROUP_SIZE

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)


def layout_of(format_: str) -> WeightLayout:
    if grouped := GROUPED.get(format_):
        return WeightLayout(grouped.bits, grouped.scaling, grouped.span, is_float=format_ == "fp4")
    return {
        "none": WeightLayout(0, "none"),
        "int8": WeightLayout(8, "row"),
        "fp8": WeightLayout(8, "row", is_float=True),
        "int4": WeightLayout(4, "affine"),
    }[format_]


def packed_row_bytes(format_: str, inputs: int, itemsize: int) -> int:
    """Return the bytes in one row of a quantized matrix. `itemsize` is the activation dtype's."""
    layout = layout_of(format_)
    code_bytes = inputs * layout.bits // 8
    if layout.scaling == "row":
        return code_bytes + 4
    if layout.scaling == "two-level":
        factor_bytes = 2 if format_ == "q6" else 4
        return code_bytes + 4 * -(-inputs // 64) + factor_bytes * super_blocks(inputs)
    values_per_group = 2 if layout.scaling == "affine" else 1
    return code_bytes + values_per_group * itemsize * (inputs // layout.span)
