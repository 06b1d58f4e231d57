"""`Stored` is the interface to all checkpoint formats: a tensor on disk, read by row range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from model.families.architecture import Shape
from model.quant.groups import GROUP_SIZE, base_format, round_to_groups
from model.quant.weights import FORMATS, QuantizedWeight, Weight, dequantize, join_rows

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_WEIGHTS_PER_READ = 2**21


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: Shape
    format: str  # our format name if it is quantized, or else the safetensors dtype name
    # Reads rows [first, stop), counted across all matrices of a stack.
    read: Callable[[int, int], Weight]
    converted_from: str = ""  # the file's own format, if reading has to requantize

    @property
    def is_quantized(self) -> bool:
        return self.format in FORMATS

    @property
    def rows(self) -> int:
        """The number of rows. Each element of a vector counts as a row."""
        return math.prod(self.shape[:-1] or self.shape)

    def pieces(self) -> Iterator[Weight]:
        """Yield the rows in small pieces, so that temporary copies take little memory."""
        count = max(1, _WEIGHTS_PER_READ * self.rows // max(1, math.prod(self.shape)))
        return (self.read(n, min(n + count, self.rows)) for n in range(0, self.rows, count))

    def whole(self) -> Weight:
        return join_rows(self.pieces(), self.rows)

    def copied(self) -> Tensor:
        """Return an unquantized tensor in its shape. It is a copy, so that the file may change."""
        rows = self.read(0, self.rows)
        assert isinstance(rows, Tensor)
        return rows.reshape(self.shape).clone()

    def floats(self, first: int = 0, stop: int | None = None) -> Tensor:
        return dequantize(self.read(first, self.rows if stop is None else stop), torch.float32)

    def part(self, first: int, shape: Shape) -> Stored:
        """Return the sub-matrix of this shape that starts at row `first`."""
        return replace(self, shape=shape, read=lambda a, b: self.read(first + a, first + b))

    def as_float32(self) -> Stored:
        return replace(self, format="F32", read=self.floats)

    def as_base(self) -> Stored:
        """Return the same values, named by their base format."""
        if (base := base_format(self.format)) == self.format:
            return self

        def read(first: int, stop: int) -> Weight:
            weight = self.read(first, stop)
            assert isinstance(weight, QuantizedWeight)
            return replace(weight, format=base)

        return replace(self, format=base, read=read)

    def converted(self, format_: str, source: str) -> Stored:
        """Requantize to a grouped format, or to float32 if the rows do not split into groups."""
        if len(self.shape) < 2 or self.shape[-1] % GROUP_SIZE:
            return self.as_float32()

        def read(first: int, stop: int) -> Weight:
            return QuantizedWeight.of(format_, round_to_groups(self.floats(first, stop), format_))

        return Stored(self.file, self.shape, format_, read, source)

    def equals(self, other: Stored) -> bool:
        if self is other:
            return True
        if (self.shape, self.format) != (other.shape, other.format):
            return False
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return all(
            torch.equal(dequantize(a, torch.float32), dequantize(b, torch.float32))
            for a, b in pairs
        )


def in_one_format(parts: Sequence[Stored]) -> Sequence[Stored]:
    """Convert the parts to a common format, since one kernel reads all of a layer's experts."""
    if len({part.format for part in parts}) == 1:
        return parts
    if not any(part.is_quantized for part in parts):
        return [part.as_float32() for part in parts]
    bases = [part.as_base() for part in parts]
    if len({part.format for part in bases}) == 1:
        return bases
    return [
        part if part.format == "q8" else part.converted("q8", "mixed experts") for part in bases
    ]


def stacked(parts: Sequence[Stored], shape: Shape) -> Stored:
    """Concatenate matrices of the same shape by rows."""
    height = parts[0].rows
    parts = in_one_format(parts)

    def read(first: int, stop: int) -> Weight:
        pieces = (
            parts[n].read(max(0, first - n * height), min(height, stop - n * height))
            for n in range(first // height, -(-stop // height))
        )
        return join_rows(pieces, stop - first)

    return replace(max(parts, key=lambda part: part.converted_from), shape=shape, read=read)
