"""Grouped formats, which hold other programs' quantized weights without requantizing them.

A group is 32 inputs, and has a pair of float16s. A super-block is 256 inputs, and has a pair of
float32 factors that multiply the pairs of its groups. What a pair means depends on the format:

    q4, q5, q8   a scale and an offset. A weight is code * scale + offset.
    q3, q6       a scale for each half of the group. A weight is (code - middle) * scale.
    iq*, fp4     a scale for each half. A weight is table[code] * scale.
    q2           a byte for each half. Its low nibble times the first factor is the scale, and its
                 high nibble times the second factor is the offset.

q8's codes are bytes. Other codes are split into a plane of 4 or 2 low bits, and a plane of any
remaining bits. A group has its planes one after the other, as 32-bit words, with input 4k + b in
byte b. In a 4-bit plane, k is in word k % 4. In the others, k fills the words from the low bits up.

A file's scales are often more restricted than its base format allows, and a variant such as q4_0
or q4_k names the restriction. A variant has the same data as its base format, but a back end can
pack it into fewer bytes.
"""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 32
SUPER_BLOCK = 256
_EVERY_BYTE = 0x01010101


class Grouped(NamedTuple):
    """The bit width of a grouped format, and the restrictions on its scales.

    affine:    any scale and any offset.
    symmetric: any scale, and no offset of its own.
    two-level: both values of a pair fit in a byte (e4m3 in fp4), as in ggml's K-quants.
    """

    base: str
    bits: int
    scaling: Literal["affine", "symmetric", "two-level"]
    span: int = GROUP_SIZE  # how many inputs share a scale
    table: tuple[float, ...] = ()  # the level of each code, if the levels are not evenly spaced

    @property
    def pairs_are_scales(self) -> bool:
        """Whether a pair is the scales of a group's two halves."""
        return bool(self.table) or self.bits in (3, 6)

    @property
    def levels(self) -> tuple[float, ...]:
        """What each code's scale multiplies, in a format whose pairs are scales."""
        middle = 2 ** (self.bits - 1)
        return self.table or tuple(range(-middle, middle))


def _with_signs(*sizes: float) -> tuple[float, ...]:
    return (*sizes, *(-size for size in sizes))


# The levels of ggml's IQ4 types.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GROUPED = {
    **{f"q{bits}": Grouped(f"q{bits}", bits, "affine") for bits in (4, 5, 8)},
    **{f"q{bits}_0": Grouped(f"q{bits}", bits, "symmetric") for bits in (4, 5, 8)},
    **{f"q{bits}_k": Grouped(f"q{bits}", bits, "two-level") for bits in (4, 5)},
    **{
        f"q{bits}_g{span}": Grouped(f"q{bits}", bits, "affine", span)
        for bits in (4, 8)
        for span in (64, 128, 256)
    },
    **{f"q{bits}": Grouped(f"q{bits}", bits, "two-level", span=16) for bits in (2, 3, 6)},
    "fp4": Grouped("fp4", 4, "two-level", 16, _with_signs(0, 0.5, 1, 1.5, 2, 3, 4, 6)),
    "iq4": Grouped("iq4", 4, "symmetric", table=_IQ4),
    "iq4_xs": Grouped("iq4", 4, "two-level", table=_IQ4),
    # ggml codes these types by lattices of several weights. Each weight has one of these levels.
    "iq3_s": Grouped("iq3_s", 4, "two-level", table=_with_signs(1, 3, 5, 7, 9, 11, 13, 15)),
    "iq3_xxs": Grouped("iq3_xxs", 4, "two-level", table=_with_signs(4, 12, 20, 28, 36, 44, 52, 62)),
    "iq2": Grouped("iq2", 3, "two-level", 16, _with_signs(0, 8, 25, 43)),
    "iq1": Grouped("iq1", 3, "two-level", 16, _with_signs(0, 1, 7, 9)),
}


def base_format(format_: str) -> str:
    """Return the base of a variant, such as q4 for q4_k. Any other format is its own base."""
    return GROUPED[format_].base if format_ in GROUPED else format_


def super_blocks(inputs: int) -> int:
    return -(-inputs // SUPER_BLOCK)


def low_bits(bits: int) -> int:
    """Return how many of a code's bits are in its first plane."""
    return 1 << bits.bit_length() - 1


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Turn uint8 [outputs, inputs] into [outputs, inputs * bits / 8]."""
    if bits == 8:
        return codes
    words = codes.contiguous().view(torch.int32).view(len(codes), -1, GROUP_SIZE // 4)
    low = low_bits(bits)
    packed = _pack_plane(words, low)
    if bits > low:
        packed = torch.cat([packed, _pack_plane(words >> low, bits - low)], 2)
    return packed.view(torch.uint8).flatten(1)


def _pack_plane(words: Tensor, bits: int) -> Tensor:
    fields = words & (2**bits - 1) * _EVERY_BYTE
    if bits == 4:
        return fields[..., :4] | fields[..., 4:] << 4
    return (fields.unflatten(2, (bits, -1)) << _shifts(bits, words)).sum(3, dtype=torch.int32)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    groups = packed.unflatten(1, (-1, 4 * bits))
    low = low_bits(bits)
    codes = _unpack_plane(groups[..., : 4 * low], low)
    if bits > low:
        codes |= _unpack_plane(groups[..., 4 * low :], bits - low) << low
    return codes.flatten(1)


def _unpack_plane(plane: Tensor, bits: int) -> Tensor:
    if bits == 4:
        return torch.cat([plane & 15, plane >> 4], 2)
    fields = plane.unflatten(2, (bits, 1, 4)) >> _shifts(bits, plane)[:, None]
    return (fields & 2**bits - 1).flatten(2)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=like.dtype, device=like.device)


def dequantize_groups(format_: str, packed: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Return float32 [outputs, inputs]."""
    grouped = GROUPED[format_]
    codes = unpack_codes(packed, grouped.bits).unflatten(1, (-1, 2, GROUP_SIZE // 2))
    if grouped.pairs_are_scales:
        return _levels_of(codes, grouped).mul_(scaled_pairs(pairs, factors)[..., None]).flatten(1)
    if format_ == "q2":
        by_group = _by_group(factors, pairs.shape[1])
        scales = pairs % 16 * by_group[..., :1]
        offsets = pairs // 16 * by_group[..., 1:]
    else:
        scales, offsets = scaled_pairs(pairs, factors).split(1, 2)
    return torch.addcmul(offsets[..., None], codes.float(), scales[..., None]).flatten(1)


def _levels_of(codes: Tensor, grouped: Grouped) -> Tensor:
    if not grouped.table:
        return codes.float().add_(grouped.levels[0])
    table = level_tensor(grouped.table, codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def level_tensor(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """This is cached because a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(levels, dtype=torch.float32).to(device)


def nearest_codes(levels: Tensor, grouped: Grouped) -> Tensor:
    """Return the code of the nearest level, as uint8, in a format whose pairs are scales."""
    ordered, codes = level_tensor(grouped.levels, levels.device).sort(stable=True)
    places = torch.bucketize(levels, (ordered[:-1] + ordered[1:]) / 2, out_int32=True)
    return codes.to(torch.uint8).index_select(0, places.flatten()).view(levels.shape)


def scaled_pairs(pairs: Tensor, factors: Tensor) -> Tensor:
    """Return each group's pair times its factors, as float32 [outputs, groups, 2]."""
    return pairs * _by_group(factors, pairs.shape[1])


def _by_group(factors: Tensor, groups: int) -> Tensor:
    repeated = factors[:, :, None].expand(-1, -1, SUPER_BLOCK // GROUP_SIZE, -1)
    return repeated.flatten(1, 2)[:, :groups]


def split_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Turn float32 [outputs, groups, 2] into pairs and factors. That keeps 11 bits of each."""
    largest = pairs.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    factors = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 2**14  # powers of two
    return (pairs / factors).half(), factors.repeat(1, super_blocks(GROUP_SIZE * pairs.shape[1]), 1)


def round_to_groups(rows: Tensor, format_: str) -> tuple[Tensor, ...]:
    """Quantize float32 [outputs, inputs], and return its codes, pairs and factors."""
    grouped = GROUPED[format_]
    round_ = _round_to_levels if grouped.pairs_are_scales else _round_with_offsets
    codes, pairs, factors = round_(rows.unflatten(1, (-1, grouped.span)), grouped)
    return pack_codes(codes.flatten(1), grouped.bits), pairs.half(), factors


def _round_to_levels(spans: Tensor, grouped: Grouped) -> tuple[Tensor, Tensor, Tensor]:
    scales = spans.abs().amax(2, keepdim=True).clamp_(min=1e-30) / max(grouped.levels)
    by_half = scales.expand(-1, -1, grouped.span // 16).flatten(1)
    if grouped.scaling == "symmetric":
        pairs, factors = split_pairs(by_half.unflatten(1, (-1, 2)))
    else:
        is_fp4 = grouped.base == "fp4"
        small, factor = _two_levels(by_half, span=16, largest=448 if is_fp4 else 127)
        if is_fp4:
            small = small.clamp_(min=2**-6).to(torch.float8_e4m3fn).float()
        else:
            small = small.ceil_().clamp_(min=1)
        pairs = small.unflatten(1, (-1, 2))
        factors = torch.stack([factor, factor], 2)
    levels = spans.reshape(len(spans), -1, 2, 16) / scaled_pairs(pairs, factors)[..., None]
    return nearest_codes(levels, grouped), pairs, factors


def _round_with_offsets(spans: Tensor, grouped: Grouped) -> tuple[Tensor, Tensor, Tensor]:
    middle = 2 ** (grouped.bits - 1)
    top = 2**grouped.bits - 1
    low = spans.amin(2)
    high = spans.amax(2)
    if grouped.scaling == "symmetric":
        step = torch.maximum(-low, high).clamp_(min=1e-30) / (middle - 1)
        low = -middle * step
    else:
        step = (high - low).clamp_(min=1e-30) / top

    if grouped.scaling == "two-level":  # whose offsets are never positive
        largest = 15 if grouped.bits == 2 else 63
        steps, step_factor = _two_levels(step, grouped.span, largest)
        lows, low_factor = _two_levels(-low.clamp_(max=0), grouped.span, largest)
        small = torch.stack([steps, lows], 2).ceil_().clamp_(min=1)
        factors = torch.stack([step_factor, -low_factor], 2)
        by_span = factors.repeat_interleave(SUPER_BLOCK // grouped.span, 1)[:, : small.shape[1]]
        step, low = (small * by_span).unbind(2)
        pairs = small
        if grouped.bits == 2:
            pairs = (small[..., 0] + 16 * small[..., 1]).unflatten(1, (-1, 2))
    else:
        by_span = torch.stack([step, low], 2)
        pairs, factors = split_pairs(by_span.repeat_interleave(grouped.span // GROUP_SIZE, 1))
    codes = (spans - low[..., None]).div_(step[..., None]).round_().clamp_(0, top)
    return codes.to(torch.uint8), pairs, factors


def _two_levels(scales: Tensor, span: int, largest: int) -> tuple[Tensor, Tensor]:
    """Split positive [outputs, spans] into values up to `largest`, and a factor per super-block."""
    count = scales.shape[1]
    per_block = SUPER_BLOCK // span
    blocks = F.pad(scales, (0, -count % per_block)).unflatten(1, (-1, per_block))
    factors = (blocks.amax(2) / largest).half().float().clamp_(min=2**-24)
    return (blocks / factors[..., None]).flatten(1)[:, :count].clamp(max=largest), factors
