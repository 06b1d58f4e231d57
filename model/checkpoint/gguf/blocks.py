"""Read the rows of a GGUF file's tensor, as floats or in one of our grouped formats."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from model.checkpoint.gguf.quant_types import LATTICES, TYPES
from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError
from model.families.architecture import Shape
from model.quant.weights import QuantizedWeight, Weight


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
        if name in TYPES and len(self.shape) > 1:
            read = partial(self._groups, order)
            converted_from = name if name in LATTICES else ""
            return Stored(self.file, self.shape, TYPES[name][0], read, converted_from)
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
        format_, split = TYPES[self.kind.name]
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
