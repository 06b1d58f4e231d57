"""Convert ggml's quantized blocks to our grouped formats, keeping every weight's value.

Each converter takes uint8 [outputs, blocks, bytes], and returns codes, pairs and factors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from model.quant.groups import GROUPED, nearest_codes, pack_codes, super_blocks

Fields = tuple[Tensor, Tensor, Tensor]


def _read_as(dtype: torch.dtype, bytes_: Tensor) -> Tensor:
    return bytes_.clone(memory_format=torch.contiguous_format).view(dtype)


def _bits(packed: Tensor, width: int) -> Tensor:
    """Unpack [..., bytes] into `width`-bit fields as [..., field, bytes], low bits first."""
    words = _read_as(torch.int32, packed)  # four at a time
    fields = words[..., None, :] >> torch.arange(0, 8, width).int()[:, None]
    return fields.bitwise_and_((2**width - 1) * 0x01010101).view(torch.uint8)


def _low_planes(packed: Tensor) -> Tensor:
    """Turn [..., 32 bytes], with one group in each nibble, into our [..., 2 groups, 4 words]."""
    words = _read_as(torch.int32, packed)
    # In each eight words, the high nibbles of the first four swap with the low ones of the rest.
    # These views are flat, since torch is several times slower over a short last dimension.
    first = words.view(-1)[:-4]
    second = words.view(-1)[4:]
    swapped = (first >> 4).bitwise_xor_(second).bitwise_and_(_first_halves(words.numel())[:-4])
    second ^= swapped
    first ^= swapped.bitwise_left_shift_(4)
    return words.unflatten(-1, (2, 4))


@lru_cache(maxsize=4)
def _first_halves(words: int) -> Tensor:
    """Return a mask of the low nibbles of the first four words in each eight."""
    return torch.tensor([0x0F0F0F0F] * 4 + [0] * 4, dtype=torch.int32).repeat(words // 8)


def _high_planes(packed: Tensor, width: int) -> Tensor:
    """Turn [..., 32 bytes], with one group in each field, into our [..., groups, `width` words]."""
    fields = _bits(packed, width).view(torch.int32).unflatten(-1, (width, -1))
    return (fields << torch.arange(0, 8, width).int()).sum(-1, dtype=torch.int32)


def _nibbles(packed: Tensor) -> Tensor:
    """Unpack [..., bytes] into [..., 2 * bytes], with each byte's low nibble first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _one_factor(two_bytes: Tensor) -> Tensor:
    """Return a super-block's float16 as the factor of both halves of its groups."""
    return _read_as(torch.float16, two_bytes).float().expand(-1, -1, 2)


def _scale_and_minimum_factors(four_bytes: Tensor) -> Tensor:
    return _read_as(torch.float16, four_bytes) * torch.tensor([1.0, -1.0])


def _legacy(blocks: Tensor, bits: int, second_factor: float, has_offset: bool = False) -> Fields:
    """A block is one group: a scale, an optional offset, 32 optional fifth bits, and the codes."""
    header_bytes = 4 if has_offset else 2
    pairs = _read_as(torch.float16, blocks[..., :header_bytes]).expand(-1, -1, 2)
    codes = blocks[..., -32:] ^ 128 if bits == 8 else blocks[..., -16:]
    if bits == 5:
        fifth = _bits(blocks[..., -20:-16], 1).transpose(2, 3)
        codes = pack_codes(_bits(codes, 4).flatten(1).add_(fifth.flatten(1), alpha=16), 5)
    factors = torch.tensor([1.0, second_factor])
    return codes, pairs, factors.expand(len(blocks), super_blocks(32 * blocks.shape[1]), 2)


def _q2_k(blocks: Tensor) -> Fields:
    """A block has a byte of scale and minimum for each 16 inputs, the codes, and two factors."""
    codes = _bits(blocks[..., 16:80].unflatten(2, (2, 32)), 2).flatten(1)
    factors = _scale_and_minimum_factors(blocks[..., 80:])
    return pack_codes(codes, 2), blocks[..., :16].half(), factors


def _q3_k(blocks: Tensor) -> Fields:
    """A block has high bits, low bits, a 6-bit scale for each 16 inputs, and a factor."""
    codes = _bits(blocks[..., 32:96].unflatten(2, (2, 32)), 2).flatten(1)
    codes.add_(_bits(blocks[..., :32], 1).flatten(1), alpha=4)
    scales = _bits(blocks[..., 96:104], 4).flatten(2)
    scales |= _bits(blocks[..., 104:108], 2).flatten(2) << 4
    return pack_codes(codes, 3), scales.half() - 32, _one_factor(blocks[..., 108:])


def _k_with_minimums(blocks: Tensor, bits: int) -> Fields:
    """A Q4_K or Q5_K block has two factors, 6-bit scales and minimums, any fifth bits, codes."""
    first = blocks[..., 4:12].unflatten(2, (2, 4))
    rest = blocks[..., 12:16]
    pairs = torch.cat([first & 63, _bits(rest, 4) | first >> 6 << 4], 3).transpose(2, 3)
    codes = _low_planes(blocks[..., -128:].unflatten(2, (4, 32))).flatten(2, 3)
    if bits == 5:
        codes = torch.cat([codes, _high_planes(blocks[..., 16:48], 1)], 3)
    return codes.view(torch.uint8), pairs.half(), _scale_and_minimum_factors(blocks[..., :4])


def _q6_k(blocks: Tensor) -> Fields:
    """A block has low bits, high bits, an int8 scale for each 16 inputs, and a factor."""
    low = _low_planes(blocks[..., :128].unflatten(2, (2, 2, 32))).transpose(3, 4).flatten(3, 4)
    high = _high_planes(blocks[..., 128:192].unflatten(2, (2, 32)), 2)
    pairs = blocks[..., 192:208].view(torch.int8).half()
    return torch.cat([low, high], 4).view(torch.uint8), pairs, _one_factor(blocks[..., 208:])


def _iq4_xs(blocks: Tensor) -> Fields:
    """A block has a factor, the high and the low bits of a 6-bit scale per group, and the codes."""
    high = blocks[..., 2:4, None] >> torch.arange(0, 8, 2, dtype=torch.uint8) & 3
    scales = (_nibbles(blocks[..., 4:8]) | high.flatten(2) << 4).half() - 32
    return blocks[..., 8:], scales.repeat_interleave(2, 2), _one_factor(blocks[..., :2])


def _iq1_m_factor(blocks: Tensor) -> Tensor:
    """Its float16 is spread over the top nibbles of the four 16-bit words of scales."""
    nibbles = blocks[..., 49::2] >> 4
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _iq1_m_steps(blocks: Tensor) -> Tensor:
    words = _read_as(torch.int16, blocks[..., 48:])
    return (words[..., None] >> torch.arange(0, 12, 3) & 7).flatten(2)


class Lattice(NamedTuple):
    """An IQ type that codes several weights at once. A scale is factor * unit * (2 * step + 1)."""

    format: str
    unit: float
    steps: Callable[[Tensor], Tensor]  # [outputs, blocks, 8 or 16]
    factor: Callable[[Tensor], Tensor] = lambda blocks: blocks[..., :2]


LATTICES = {
    "IQ1_S": Lattice("iq1", 1 / 8, lambda blocks: blocks[..., 35::2] >> 4 & 7),
    "IQ1_M": Lattice("iq1", 1 / 8, _iq1_m_steps, _iq1_m_factor),
    "IQ2_XXS": Lattice("iq2", 1 / 8, lambda blocks: blocks[..., 9::8] >> 4),
    "IQ2_XS": Lattice("iq2", 1 / 8, lambda blocks: _nibbles(blocks[..., -8:])),
    "IQ2_S": Lattice("iq2", 1 / 8, lambda blocks: _nibbles(blocks[..., -8:])),
    "IQ3_XXS": Lattice("iq3_xxs", 1 / 4, lambda blocks: blocks[..., 69::4] >> 4),
    "IQ3_S": Lattice("iq3_s", 1, lambda blocks: _nibbles(blocks[..., -4:])),
}


def _lattice(blocks: Tensor, name: str) -> Fields:
    """Let the gguf package decode the lattice, and then find each weight's level again."""
    lattice = LATTICES[name]
    grouped = GROUPED[lattice.format]
    steps = lattice.steps(blocks)
    pairs = (2 * steps + 1).half().repeat_interleave(16 // steps.shape[2], 2)
    factors = _one_factor(lattice.factor(blocks)) * lattice.unit
    values = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))
    scales = pairs * factors[..., :1]
    levels = (values.unflatten(2, (16, 16)) / scales[..., None]).nan_to_num_()  # a scale may be 0
    return pack_codes(nearest_codes(levels, grouped).flatten(1), grouped.bits), pairs, factors


# For each of ggml's types, our format and the converter.
TYPES: dict[str, tuple[str, Callable[[Tensor], Fields]]] = {
    "Q4_0": ("q4_0", partial(_legacy, bits=4, second_factor=-8)),
    "Q4_1": ("q4", partial(_legacy, bits=4, second_factor=1, has_offset=True)),
    "Q5_0": ("q5_0", partial(_legacy, bits=5, second_factor=-16)),
    "Q5_1": ("q5", partial(_legacy, bits=5, second_factor=1, has_offset=True)),
    "Q8_0": ("q8_0", partial(_legacy, bits=8, second_factor=-128)),
    "Q2_K": ("q2", _q2_k),
    "Q3_K": ("q3", _q3_k),
    "Q4_K": ("q4_k", partial(_k_with_minimums, bits=4)),
    "Q5_K": ("q5_k", partial(_k_with_minimums, bits=5)),
    "Q6_K": ("q6", _q6_k),
    "IQ4_NL": ("iq4", partial(_legacy, bits=4, second_factor=1)),
    "IQ4_XS": ("iq4_xs", _iq4_xs),
    **{name: (each.format, partial(_lattice, name=name)) for name, each in LATTICES.items()},
}
