"""Repack ggml's common quantized block types into our grouped formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError
from model.families.architecture import Shape
from model.quant.groups import pack_codes, super_blocks
from model.quant.weights import QuantizedWeight, Weight

# Each converter takes uint8 [outputs, blocks, bytes], and returns codes, pairs and factors.
Fields = tuple[Tensor, Tensor, Tensor]


def _as_float16(two_bytes: Tensor) -> Tensor:
    return two_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _bits(packed: Tensor, width: int) -> Tensor:
    """Unpack [..., bytes] into `width`-bit fields as [..., field, bytes], low bits first."""
    words = packed.clone(memory_format=torch.contiguous_format).view(torch.int32)  # four at a time
    fields = words[..., None, :] >> torch.arange(0, 8, width).int()[:, None]
    return fields.bitwise_and_((2**width - 1) * 0x01010101).view(torch.uint8)


def _legacy(blocks: Tensor, bits: int, has_offset: bool) -> Fields:
    """Convert Q4_0, Q4_1, Q5_0, Q5_1 or Q8_0 blocks.

    A block is one group: a scale, an optional offset, 32 optional fifth bits, and the codes.
    """
    header_bytes = 4 if has_offset else 2
    pairs = _as_float16(blocks[..., :header_bytes]).expand(-1, -1, 2)
    codes = blocks[..., -32:] ^ 128 if bits == 8 else blocks[..., -16:]
    if bits == 5:
        fifth = _bits(blocks[..., -20:-16], 1).transpose(2, 3)
        codes = pack_codes(_bits(codes, 4).flatten(1).add_(fifth.flatten(1), alpha=16), 5)
    factors = torch.tensor([1.0, 1.0 if has_offset else -(2 ** (bits - 1))])
    return codes, pairs, factors.expand(len(blocks), super_blocks(32 * blocks.shape[1]), 2)


def _k_with_minimums(blocks: Tensor, bits: int) -> Fields:
    """Convert Q4_K or Q5_K blocks.

    A block is 256 inputs: two factors, 6-bit scales and minimums, optional fifth bits, and codes.
    """
    first = blocks[..., 4:12].unflatten(2, (2, 4))
    rest = blocks[..., 12:16]
    pairs = torch.cat([first & 63, _bits(rest, 4) | first >> 6 << 4], 3).transpose(2, 3)
    codes = _bits(blocks[..., -128:].unflatten(2, (4, 32)), 4).flatten(1)
    if bits == 5:
        codes.add_(_bits(blocks[..., 16:48], 1).flatten(1), alpha=16)
    factors = _as_float16(blocks[..., :4]) * torch.tensor([1.0, -1.0])
    return pack_codes(codes, bits), pairs.half(), factors


def _q6_k(blocks: Tensor) -> Fields:
    """Convert Q6_K blocks.

    A block is 256 inputs: low bits, high bits, an int8 scale per 16 inputs, and a factor.
    """
    low = _bits(blocks[..., :128].unflatten(2, (2, 64)), 4).flatten(1)
    high = _bits(blocks[..., 128:192].unflatten(2, (2, 32)), 2).flatten(1)
    pairs = blocks[..., 192:208].view(torch.int8).half()
    factors = _as_float16(blocks[..., 208:])
    return pack_codes(low.add_(high, alpha=16), 6), pairs, factors.float().expand(-1, -1, 2)


_TYPES: dict[str, tuple[str, Callable[[Tensor], Fields]]] = {
    "Q4_0": ("q4_0", partial(_legacy, bits=4, has_offset=False)),
    "Q4_1": ("q4", partial(_legacy, bits=4, has_offset=True)),
    "Q5_0": ("q5_0", partial(_legacy, bits=5, has_offset=False)),
    "Q5_1": ("q5", partial(_legacy, bits=5, has_offset=True)),
    "Q8_0": ("q8_0", partial(_legacy, bits=8, has_offset=False)),
    "Q4_K": ("q4_k", partial(_k_with_minimums, bits=4)),
    "Q5_K": ("q5_k", partial(_k_with_minimums, bits=5)),
    "Q6_K": ("q6", _q6_k),
}


@dataclass(frozen=True)
class GgufTensor:
    """One tensor in a GGUF file. `shape` is in torch's order, outermost dimension first."""

    file: Path
    shape: Shape
    kind: gguf.GGMLQuantizationType
    offset: int

    def stored(self, order: Tensor | None = None) -> Stored:
        """Return the tensor as a `Stored`. With `order`, its row i is the file's row `order[i]`."""
        name = self.kind.name
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        if name in FLOAT_TYPES:
            return Stored(self.file, self.shape, name, partial(self._floats, order))
        if name in _TYPES and len(self.shape) > 1:
            return Stored(self.file, self.shape, _TYPES[name][0], partial(self._groups, order))
        # Requantize any other type with at least one more bit than its codes have, to lose little.
        bits = 8 * block_bytes / block_size
        dequantized = Stored(self.file, self.shape, "F32", partial(self._decoded, order))
        if bits < 4:
            return dequantized.converted("q4", name)
        if bits < 5:
            return dequantized.converted("q5", name)
        return dequantized.converted("q8", name)

    def _bytes(self, order: Tensor | None, first: int, stop: int) -> Tensor:
        """Return a copy of these rows. The file is unmapped afterwards, so it holds no memory."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.kind)
        rows = math.prod(self.shape[:-1] or self.shape)
        mapped = np.memmap(self.file, np.uint8, "r", self.offset, (math.prod(shape),))
        chosen = torch.arange(first, stop) if order is None else order[first:stop]
        return torch.from_numpy(np.asarray(mapped).reshape(rows, -1)[chosen.numpy()])

    def _floats(self, order: Tensor | None, first: int, stop: int) -> Tensor:
        rows = self._bytes(order, first, stop).view(FLOAT_TYPES[self.kind.name])
        return rows if len(self.shape) > 1 else rows[:, 0]

    def _groups(self, order: Tensor | None, first: int, stop: int) -> Weight:
        format_, split = _TYPES[self.kind.name]
        rows = stop - first
        block_bytes = gguf.GGML_QUANT_SIZES[self.kind][1]
        codes, pairs, factors = split(self._bytes(order, first, stop).view(rows, -1, block_bytes))
        return QuantizedWeight.of(format_, (codes.flatten(1), pairs.reshape(rows, -1, 2), factors))

    def _decoded(self, order: Tensor | None, first: int, stop: int) -> Tensor:
        try:
            rows = gguf.dequantize(self._bytes(order, first, stop).numpy(), self.kind)
        except (NotImplementedError, ValueError) as error:
            raise LoadError(
                f"{self.file} has a {self.kind.name} tensor that cannot be read. Choose a file "
                "of another type, such as Q4_K_M"
            ) from error
        return torch.from_numpy(rows)
