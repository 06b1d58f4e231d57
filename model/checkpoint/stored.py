"""Every format is read through one interface: a tensor in a file, which gives a range of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from model.families.architecture import Shape
from model.quant.groups import GROUP_SIZE, base_format, round_to_groups
from model.quant.weights import FORMATS, QuantizedWeight, Weight, join_rows, widen

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_READ_AT_ONCE = 2**21  # weights


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: Shape
    format: str  # one of ours if it is quantized, or else safetensors' name for its type
    read: Callable[[int, int], Weight]  # from one row up to another, of all matrices in a stack
    converted_from: str = ""  # what the file holds, if reading has to round it again

    @property
    def is_quantized(self) -> bool:
        return self.format in FORMATS

    @property
    def rows(self) -> int:
        """A vector has one value in each."""
        return math.prod(self.shape[:-1] or self.shape)

    def pieces(self) -> Iterator[Weight]:
        """Go through its rows, so few at a time that the copies on the way take no memory."""
        count = max(1, _READ_AT_ONCE * self.rows // max(1, math.prod(self.shape)))
        return (self.read(n, min(n + count, self.rows)) for n in range(0, self.rows, count))

    def whole(self) -> Weight:
        return join_rows(self.pieces(), self.rows)

    def floats(self, first: int = 0, stop: int | None = None) -> Tensor:
        return widen(self.read(first, self.rows if stop is None else stop), torch.float32)

    def part(self, first: int, shape: Shape) -> Stored:
        """Give the matrix that begins at that row."""
        return replace(self, shape=shape, read=lambda a, b: self.read(first + a, first + b))

    def widened(self, format_: str = "F32") -> Stored:
        dtype = FLOAT_TYPES[format_]
        return replace(self, format=format_, read=lambda a, b: widen(self.read(a, b), dtype))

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
        """Round it to a grouped format, if its rows can be cut into groups."""
        if len(self.shape) < 2 or self.shape[-1] % GROUP_SIZE:
            return self.widened()

        def read(first: int, stop: int) -> Weight:
            return QuantizedWeight.of(format_, round_to_groups(self.floats(first, stop), format_))

        return Stored(self.file, self.shape, format_, read, source)

    def equals(self, other: Stored) -> bool:
        if self is other or (self.shape, self.format) != (other.shape, other.format):
            return self is other
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return all(torch.equal(*(widen(each, torch.float32) for each in pair)) for pair in pairs)


def in_one_format(parts: Sequence[Stored]) -> Sequence[Stored]:
    """One kernel reads all the experts of a layer, so they cannot differ in format."""
    if len({each.format for each in parts}) == 1:
        return parts
    if not any(each.is_quantized for each in parts):
        return [each.widened() for each in parts]
    bases = [each.as_base() for each in parts]
    if len({each.format for each in bases}) == 1:
        return bases
    return [e if e.format == "q8" else e.converted("q8", "mixed experts") for e in bases]


def stacked(parts: Sequence[Stored], shape: Shape) -> Stored:
    """Join matrices of one shape by their rows."""
    parts, height = in_one_format(parts), parts[0].rows

    def read(first: int, stop: int) -> Weight:
        pieces = (
            parts[n].read(max(0, first - n * height), min(height, stop - n * height))
            for n in range(first // height, -(-stop // height))
        )
        return join_rows(pieces, stop - first)

    return replace(max(parts, key=lambda each: each.converted_from), shape=shape, read=read)
