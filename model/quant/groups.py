"""The grouped formats hold other programs' quantized weights with no second rounding.

A group is 32 inputs, and has a pair of float16s. Each 256 inputs also have a pair of float32
factors, which multiply the pairs of their groups. The two matmuls are:

    q4, q5, q8   a scale and an offset. A weight is code * scale + offset.
    q6           a scale for each half of the group. A weight is (code - 32) * scale.
    fp4          a scale for each half. A weight is the code, read as e2m1, times the scale.

q8's codes are bytes. In the others a group begins with 16 bytes, of which byte j holds the low four
bits of inputs j and j + 16. In q5 and q6 the high bits follow, in one or two words of four bytes:
input 4k + b is in byte b, and the values of k fill the words from their low bits up.
"""

from __future__ import annotations

import torch
from torch import Tensor

GROUP_SIZE, STRETCH = 32, 256
BITS = {"q4": 4, "q5": 5, "q6": 6, "q8": 8, "fp4": 4}
BY_HALVES = ("q6", "fp4")


def stretches(inputs: int) -> int:
    return -(-inputs // STRETCH)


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


def widen_groups(format_: str, packed: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Give float32 [outputs, inputs]."""
    codes = unpack_codes(packed, BITS[format_]).unflatten(1, (-1, 2, GROUP_SIZE // 2))
    each_group = factors[:, :, None].expand(-1, -1, STRETCH // GROUP_SIZE, -1).flatten(1, 2)
    pairs = (pairs * each_group[:, : pairs.shape[1]])[..., None]
    if format_ not in BY_HALVES:
        return torch.addcmul(pairs[:, :, 1:], codes.float(), pairs[:, :, :1]).flatten(1)
    if format_ == "q6":
        return codes.float().sub_(32).mul_(pairs).flatten(1)
    wide = codes.short()  # e2m1's bits, moved to their places in a float16, make 2 ** -14 of it
    levels = ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2**14)
    return levels.mul_(pairs).flatten(1)


def split_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Turn float32 [outputs, groups, 2] into pairs and factors. That keeps 11 bits of each."""
    largest = pairs.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    factors = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 2**14  # powers of two
    return (pairs / factors).half(), factors.repeat(1, stretches(GROUP_SIZE * pairs.shape[1]), 1)


def round_to_groups(rows: Tensor, format_: str) -> tuple[Tensor, ...]:
    """Give the codes, pairs and factors that are nearest to float32 [outputs, inputs]."""
    halves, bits = rows.unflatten(1, (-1, 2, GROUP_SIZE // 2)), BITS[format_]
    if format_ in BY_HALVES:
        pairs = halves.abs().amax(3).clamp_(min=1e-30) / (31 if format_ == "q6" else 6)
        levels = halves / pairs[..., None]
        codes = levels.round_().add_(32) if format_ == "q6" else _nearest_e2m1(levels)
    else:
        low, high = halves.amin((2, 3), keepdim=True), halves.amax((2, 3), keepdim=True)
        step = (high - low).clamp_(min=1e-30) / (2**bits - 1)
        codes, pairs = (halves - low).div_(step).round_(), torch.cat([step, low], 2)[..., 0]
    return pack_codes(codes.to(torch.uint8).flatten(1), bits), *split_pairs(pairs)


def _nearest_e2m1(levels: Tensor) -> Tensor:
    size = levels.abs()
    return torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round_() + 8 * (
        levels < 0
    )
