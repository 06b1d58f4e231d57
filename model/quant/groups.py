"""Grouped formats, which hold other programs' quantized weights without requantizing them.

A group is 32 inputs, and has a pair of float16s. A stretch (ggml's super-block) is 256 inputs, and
has a pair of float32 factors that multiply the pairs of its groups. The two products are:

    q4, q5, q8   a scale and an offset. A weight is code * scale + offset.
    q6           a scale for each half of the group. A weight is (code - 32) * scale.
    fp4          a scale for each half. A weight is the code, read as e2m1, times the scale.

q8's codes are bytes. In the others a group begins with 16 bytes, of which byte j holds the low four
bits of inputs j and j + 16. In q5 and q6 the high bits follow, in one or two words of four bytes:
input 4k + b is in byte b, and the values of k fill the words from their low bits up.

Those five are the base formats. A file's scales are often more restricted than its base format
allows, and a variant such as q4_0 or q4_k names the restriction. A variant has the same data as
its base format, but a GPU can pack it into fewer bytes.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 32
SUPER_BLOCK = 256
HALF_GROUP_FORMATS = ("q6", "fp4")  # these have a scale for each half of a group


class Grouped(NamedTuple):
    """The bit width of a grouped format, and the restrictions on its scales.

    affine:    any scale and any offset.
    symmetric: the offset makes the middle code zero.
    two-level: both values of a pair fit in a byte (e4m3 in fp4), as in ggml's K-quants.
    """

    base: str
    bits: int
    scaling: Literal["affine", "symmetric", "two-level"]
    span: int = GROUP_SIZE  # how many inputs share a scale


GROUPED = {
    **{f"q{bits}": Grouped(f"q{bits}", bits, "affine") for bits in (4, 5, 8)},
    **{f"q{bits}_0": Grouped(f"q{bits}", bits, "symmetric") for bits in (4, 5, 8)},
    **{f"q{bits}_k": Grouped(f"q{bits}", bits, "two-level") for bits in (4, 5)},
    **{
        f"q{bits}_g{span}": Grouped(f"q{bits}", bits, "affine", span)
        for bits in (4, 8)
        for span in (64, 128, 256)
    },
    "q6": Grouped("q6", 6, "two-level", span=16),
    "fp4": Grouped("fp4", 4, "two-level", span=16),
}


def base_format(format_: str) -> str:
    """Return the base of a variant, such as q4 for q4_k. Any other format is its own base."""
    return GROUPED[format_].base if format_ in GROUPED else format_


def super_blocks(inputs: int) -> int:
    return -(-inputs // SUPER_BLOCK)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Turn uint8 [outputs, inputs] into [outputs, inputs * bits / 8]."""
    if bits == 8:
        return codes
    words = codes.contiguous().view(torch.int32).view(len(codes), -1, GROUP_SIZE // 4)
    low = words & 0x0F0F0F0F
    packed = low[..., :4] | low[..., 4:] << 4
    if extra := bits - 4:
        places = (words >> 4 & 0x03030303).unflatten(2, (extra, -1))
        high = (places << _shifts(extra, places)).sum(3, dtype=torch.int32)
        packed = torch.cat([packed, high], 2)
    return packed.view(torch.uint8).flatten(1)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    groups = packed.unflatten(1, (-1, 4 * bits))
    codes = torch.cat([groups[..., :16] & 15, groups[..., :16] >> 4], 2)
    if extra := bits - 4:
        high = groups[..., 16:].unflatten(2, (extra, 1, 4)) >> _shifts(extra, packed)[:, None]
        codes |= (high & 2**extra - 1).flatten(2) << 4
    return codes.flatten(1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=like.dtype, device=like.device)


def dequantize_groups(format_: str, packed: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Dequantize to float32 [outputs, inputs]."""
    codes = unpack_codes(packed, GROUPED[format_].bits).unflatten(1, (-1, 2, GROUP_SIZE // 2))
    pairs = scaled_pairs(pairs, factors)[..., None]
    if format_ not in HALF_GROUP_FORMATS:
        return torch.addcmul(pairs[:, :, 1:], codes.float(), pairs[:, :, :1]).flatten(1)
    if format_ == "q6":
        return codes.float().sub_(32).mul_(pairs).flatten(1)
    # Shifting e2m1's bits into a float16 gives the value times 2 ** -14.
    wide = codes.short()
    levels = ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2**14)
    return levels.mul_(pairs).flatten(1)


def split_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Split float32 [outputs, groups, 2] into pairs and factors, with 11 bits of precision."""
    largest = pairs.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    factors = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 2**14  # powers of two
    return (pairs / factors).half(), factors.repeat(1, super_blocks(GROUP_SIZE * pairs.shape[1]), 1)


def round_to_groups(rows: Tensor, format_: str) -> tuple[Tensor, ...]:
    """Quantize float32 [outputs, inputs], and return its codes, pairs and factors."""
    _, bits, scaling, span = GROUPED[format_]
    spans = rows.unflatten(1, (-1, span))
    middle = 2 ** (bits - 1)
    if format_ in HALF_GROUP_FORMATS:
        largest_level = 31 if format_ == "q6" else 6
        scales = spans.abs().amax(2) / largest_level
        small, factors = _two_level_scales(scales.unflatten(1, (-1, 2)), format_)
        levels = spans / scaled_pairs(small, factors).flatten(1)[..., None]
        codes = levels.round_().add_(middle) if format_ == "q6" else _nearest_e2m1(levels)
        return _packed(codes, bits), small.half(), factors

    low = spans.amin(2)
    high = spans.amax(2)
    if scaling == "symmetric":
        step = torch.maximum(-low, high).clamp_(min=1e-30) / (middle - 1)
        low = -middle * step
    else:
        step = (high - low).clamp_(min=1e-30) / (2**bits - 1)
    if scaling == "two-level":  # two-level offsets are never positive
        small, factors = _two_level_scales(torch.stack([step, -low.clamp_(max=0)], 2), format_)
        factors[..., 1] *= -1
        step, low = scaled_pairs(small, factors).unbind(2)
        fields = small.half(), factors
    else:
        fields = split_pairs(torch.stack([step, low], 2).repeat_interleave(span // GROUP_SIZE, 1))
    codes = (spans - low[..., None]).div_(step[..., None]).round_().clamp_(0, 2**bits - 1)
    return _packed(codes, bits), *fields


def _packed(codes: Tensor, bits: int) -> Tensor:
    return pack_codes(codes.to(torch.uint8).flatten(1), bits)


def _two_level_scales(pairs: Tensor, format_: str) -> tuple[Tensor, Tensor]:
    """Split positive pairs [outputs, groups, 2] into values that fit a byte, and their factors."""
    groups = pairs.shape[1]
    groups_per_stretch = SUPER_BLOCK // GROUP_SIZE
    largest = (
        F.pad(pairs, (0, 0, 0, -groups % groups_per_stretch))
        .unflatten(1, (-1, groups_per_stretch))
        .amax(2)
    )
    if format_ in HALF_GROUP_FORMATS:  # both halves share one factor
        largest = largest.amax(2, keepdim=True).repeat(1, 1, 2)
    max_value = {"q6": 127, "fp4": 448}.get(format_, 63)
    factors = (largest / max_value).half().float().clamp_(min=2**-24)
    small = (pairs / _by_group(factors, groups)).clamp_(max=max_value)
    if format_ == "fp4":
        return small.clamp_(min=2**-6).to(torch.float8_e4m3fn).float(), factors
    return small.ceil_().clamp_(min=1), factors


def _by_group(factors: Tensor, groups: int) -> Tensor:
    return (
        factors[:, :, None].expand(-1, -1, SUPER_BLOCK // GROUP_SIZE, -1).flatten(1, 2)[:, :groups]
    )


def scaled_pairs(pairs: Tensor, factors: Tensor) -> Tensor:
    """Return each group's pair times its factors, as float32 [outputs, groups, 2]."""
    return pairs * _by_group(factors, pairs.shape[1])


def _nearest_e2m1(levels: Tensor) -> Tensor:
    size = levels.abs().clamp_(max=6)
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round_()
    return torch.where(levels < 0, codes + 8, codes)
