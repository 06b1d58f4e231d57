"""Pack quantized weights in the order that the tensor cores read them.

Every tensor (plane) of a packed matrix is [blocks, ranges of inputs, 64 outputs, values], so a
program reads it sequentially. The outputs of a block alternate, eight at a time, between the two
halves of the matrix. That puts matching gate and up outputs in the registers of one thread.

The codes of a group of 32 inputs are stored in 32-bit words. Write an input's index in its group as

    16 * half + 8 * octet + 2 * thread + odd

In a tensor core's 16-bit operand, each of four threads holds the inputs with its `thread` index, in
pairs that differ in `odd`. So an input goes into byte `2 * odd + half` of a word, where one shift
and one mask extract a pair. `octet` and `thread` choose the word, and the field within that byte:

    bits    word                    field
    8       4 * octet + thread
    4       thread                  octet
    2       octet                   thread
    1                               4 * octet + thread

Codes of 3, 5 and 6 bits have a plane of 2 or 4 bits, and a plane of 1 or 2. No input is padded.

Codes that index a table become selectors of a byte permutation, which reads four nibbles. So there
a word's nibble `2 * odd + half` of each 16 bits takes the place of its byte:

    bits    word        16 bits         field within the nibble
    4       thread      octet
    2       octet       thread // 2     thread % 2
    1                   octet           thread
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.layouts import BLOCK_OUTPUTS, WeightLayout, layout_of
from model.quant.groups import GROUP_SIZE, scaled_pairs, unpack_codes
from model.quant.quantizer import rows_per_chunk
from model.quant.weights import QuantizedWeight, Weight, format_of, unpack_int4


class Planes(NamedTuple):
    """The tensors of a packed matrix. A layout leaves out those that it does not need."""

    codes: Tensor
    high_bits: Tensor | None = None
    scales: Tensor | None = None  # per group, or float32 per output
    factors: Tensor | None = None  # the second level of two-level scales, per 256 inputs


class Packed(NamedTuple):
    format: str
    layout: WeightLayout
    outputs: int  # of each matrix, in a stack of experts
    inputs: int
    planes: Planes


def pack(weight: Weight, dtype: torch.dtype, count: int = 1) -> Packed:
    """Pack a matrix, or a stack of `count`. Unquantized and int8 weights stay row-major."""
    format_ = format_of(weight)
    layout = layout_of(format_)
    outputs = weight.shape[0] // count
    if isinstance(weight, Tensor):
        planes = Planes(weight.to(dtype))
    elif not layout.is_packed:
        planes = Planes(weight.codes, scales=weight.scales)
    else:
        planes = _pack_blocks(weight, layout, dtype, count)
    return Packed(format_, layout, outputs, weight.shape[1], planes)


def _pack_blocks(
    weight: QuantizedWeight, layout: WeightLayout, dtype: torch.dtype, count: int
) -> Planes:
    """Pack a few blocks at a time, so that the unpacked codes take little memory."""
    device = weight.codes.device
    blocks = _block_rows(len(weight) // count, count, device)
    blocks_at_once = max(1, rows_per_chunk(weight.shape[1], device) // BLOCK_OUTPUTS)
    planes: dict[str, Tensor] = {}
    for first in range(0, len(blocks), blocks_at_once):
        rows = weight[blocks[first : first + blocks_at_once].flatten()]
        by_row = _code_planes(rows, layout) | _scale_planes(rows, layout, dtype)
        for name, values in by_row.items():
            by_block = values.unflatten(0, (-1, BLOCK_OUTPUTS)).transpose(1, 2)
            if name not in planes:
                planes[name] = by_block.new_empty(len(blocks), *by_block.shape[1:])
            planes[name][first : first + blocks_at_once] = by_block
    return Planes(**planes)


def _block_rows(outputs: int, count: int, device: torch.device) -> Tensor:
    """Return the source row for each slot of each block. Padding slots repeat the last row."""
    half = -(-outputs // 2)
    blocks = -(-outputs // BLOCK_OUTPUTS)
    slot = torch.arange(blocks * BLOCK_OUTPUTS, device=device)
    rows = slot // 16 * 8 + slot % 8 + slot // 8 % 2 * half
    first_rows = torch.arange(count, device=device)[:, None] * outputs
    return (first_rows + rows.clamp_(max=outputs - 1)).view(-1, BLOCK_OUTPUTS)


def _code_planes(rows: QuantizedWeight, layout: WeightLayout) -> dict[str, Tensor]:
    if rows.format == "int4":
        codes = unpack_int4(rows.codes)
    else:
        codes = unpack_codes(rows.codes, layout.bits)
    to_words = _selector_words if layout.table else _words
    low = layout.low_bits
    if layout.bits == low:
        return {"codes": to_words(codes, low)}
    return {
        "codes": to_words(codes & 2**low - 1, low),
        "high_bits": to_words(codes >> low, layout.bits - low),
    }


def _selector_words(codes: Tensor, bits: int) -> Tensor:
    """Like `_words`, for codes that index a table."""
    by_index = codes.reshape(len(codes), -1, 2, 2, 4, 2).int()  # half, octet, thread, odd
    selectors = by_index[..., 0] | by_index[..., 1] << 8
    selectors = selectors[:, :, 0] | selectors[:, :, 1] << 4  # [outputs, groups, octet, thread]
    thread = torch.arange(4, dtype=torch.int32, device=codes.device)
    if bits == 2:
        return (selectors << 16 * (thread // 2) + 2 * (thread % 2)).sum(3, dtype=torch.int32)
    by_thread = selectors[:, :, 0] | selectors[:, :, 1] << 16
    if bits == 1:
        return (by_thread << thread).sum(2, keepdim=True, dtype=torch.int32)
    return by_thread


def _words(codes: Tensor, bits: int) -> Tensor:
    """Turn uint8 [outputs, inputs] into int32 [outputs, groups, words], as in the table above."""
    by_index = codes.reshape(len(codes), -1, 2, 2, 4, 2)  # half, octet, thread, odd
    by_byte = by_index.permute(0, 1, 3, 4, 5, 2).contiguous().flatten(4)
    fields = by_byte.view(torch.int32)[..., 0]  # [outputs, groups, octet, thread]
    if bits == 4:
        fields = fields.transpose(2, 3)
    fields = fields.reshape(len(codes), -1, bits, 8 // bits)
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=codes.device)
    return (fields << shifts).sum(3, dtype=torch.int32)


def _scale_planes(
    rows: QuantizedWeight, layout: WeightLayout, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the planes of scales and factors, each [outputs, ranges of inputs, values]."""
    if layout.scaling == "row":
        return {"scales": rows.scales[:, None, None]}
    if rows.offsets is not None:
        return {"scales": torch.stack([rows.scales, rows.offsets], 2).to(dtype)}
    assert rows.factors is not None
    if layout.scaling == "two-level":
        return _two_level_planes(rows.scales, rows.factors, layout)
    pairs = scaled_pairs(rows.scales, rows.factors)[:, :: layout.span // GROUP_SIZE]
    scales, offsets = pairs.unbind(2)
    if layout.scaling == "symmetric":
        return {"scales": scales[..., None].to(dtype)}
    # Store the offset relative to the middle code, where it is smallest and rounds best.
    return {"scales": torch.stack([scales, offsets + layout.middle * scales], 2).to(dtype)}


def _two_level_planes(pairs: Tensor, factors: Tensor, layout: WeightLayout) -> dict[str, Tensor]:
    """One value of the plane of scales holds the bytes for 64 inputs."""
    if layout.is_float:
        small = pairs.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        small = pairs.to(torch.int16).to(torch.uint8)  # signed or not, these are its bits
    if not layout.has_offsets:  # both halves of a group have the same factor
        factors = factors[..., :1]
    if not layout.is_float and not layout.table:  # a K-quant's factors fit in float16
        factors = factors.half()
    bytes_ = small[..., : layout.scale_bytes // 2].flatten(1)
    padded = F.pad(bytes_, (0, -bytes_.shape[1] % layout.scale_bytes)).contiguous()
    values = padded.view(torch.int32 if layout.scale_bytes == 4 else torch.int16)
    return {"scales": values[..., None], "factors": factors}
