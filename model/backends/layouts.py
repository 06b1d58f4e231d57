"""The memory layout and size of each weight format, as the CPU's and the GPU's kernels hold it.

This is separate from the back ends so that memory can be planned without importing Triton.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from model.quant.groups import GROUP_SIZE, GROUPED, SUPER_BLOCK, low_bits, super_blocks

BLOCK_OUTPUTS = 64
_STAGING_BYTES = 2**27  # 5 ms of a PCIe 4 bus, beside which a launch costs nothing


@dataclass(frozen=True)
class WeightLayout:
    """How a format is stored. Kernels are compiled per layout, so formats can share them."""

    bits: int  # of a code, or 0 for unquantized weights
    scaling: Literal["none", "row", "affine", "symmetric", "two-level"]
    span: int = GROUP_SIZE  # inputs per scale, unless scaling is per row
    is_float: bool = False  # the codes are e4m3 or e2m1, and not integers
    table: int = 0  # if codes index a table, its signed bytes, with that of code 0 lowest

    @property
    def is_packed(self) -> bool:
        """Whether weights need repacking. Tensor cores read unquantized and int8 ones directly."""
        return self.is_float or self.has_groups

    @property
    def has_groups(self) -> bool:
        return self.scaling not in ("none", "row")

    @property
    def counts_from_zero(self) -> bool:
        """Whether the scale multiplies the raw code, and a minimum follows, as in Q4_K."""
        is_integer = not self.table and not self.is_float
        return self.scaling == "two-level" and is_integer and self.bits in (2, 4, 5)

    @property
    def has_offsets(self) -> bool:
        return self.scaling == "affine" or self.counts_from_zero

    @property
    def has_small_table(self) -> bool:
        """Whether every level of a table fits in 7 bits."""
        return self.table > 0 and all(
            byte < 64 or byte >= 192 for byte in self.table.to_bytes(16, "little")
        )

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def low_bits(self) -> int:
        return low_bits(self.bits)

    @property
    def scale_bytes(self) -> int:
        """The bytes of two-level scales for 64 inputs."""
        return 4 if self.span < GROUP_SIZE or self.has_offsets else 2


def layout_of(format_: str) -> WeightLayout:
    if format_ == "fp4":  # whose codes are converted as floats
        return WeightLayout(4, "two-level", span=16, is_float=True)
    if grouped := GROUPED.get(format_):
        table = int.from_bytes([int(level) & 255 for level in grouped.table], "little")
        return WeightLayout(grouped.bits, grouped.scaling, grouped.span, table=table)
    return {
        "none": WeightLayout(0, "none"),
        "int8": WeightLayout(8, "row"),
        "fp8": WeightLayout(8, "row", is_float=True),
        "int4": WeightLayout(4, "affine"),
    }[format_]


def packed_row_bytes(format_: str, inputs: int, itemsize: int) -> int:
    """Return the bytes in one quantized row on a GPU. `itemsize` is the activation dtype's."""
    layout = layout_of(format_)
    code_bytes = inputs * layout.bits // 8
    if layout.scaling == "row":
        return code_bytes + 4
    if layout.scaling == "two-level":
        factor_bytes = 2 if format_ in ("q3", "q6") else 4
        scale_bytes = layout.scale_bytes * -(-inputs // 64)
        return code_bytes + scale_bytes + factor_bytes * super_blocks(inputs)
    values_per_group = 2 if layout.scaling == "affine" else 1
    return code_bytes + values_per_group * itemsize * (inputs // layout.span)


def staged_experts(expert_bytes: int, offloaded: int) -> int:
    """Return how many offloaded experts a GPU copies in at a time."""
    return min(offloaded, max(1, _STAGING_BYTES // expert_bytes))


def native_scale_words(format_: str) -> int:
    """Return how many words hold a super-block's scales on a CPU. `native/c/groups.c` has them."""
    layout = layout_of(format_)
    spans = SUPER_BLOCK // layout.span
    if format_ == "int4":
        return spans
    if layout.scaling == "affine":
        return 2 + spans
    if layout.scaling == "symmetric":
        return 1 + spans // 2
    return 1 + layout.scale_bytes


def native_row_bytes(format_: str, inputs: int) -> int:
    layout = layout_of(format_)
    code_bytes = inputs * layout.bits // 8
    if layout.has_groups:
        return code_bytes + 4 * native_scale_words(format_) * super_blocks(inputs)
    return code_bytes + (8 if format_ == "int8" else 4)
