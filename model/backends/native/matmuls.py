"""The native back end's matmul kernels."""

from __future__ import annotations

import mmap
from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.native.formats import BFLOAT16_DOT, FLOAT_FORMATS, describe, scale_words
from model.backends.torch.matmuls import OneDnnLinear
from model.batch import STEP_ROWS
from model.quant.weights import QuantizedWeight, Weight

# These must match the enum in linear.c.
_STORE, _ADD, _SWIGLU, _GEGLU = range(4)


def empty(*shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32)


def _allocate_weights(words: int) -> Tensor:
    """Allocate a weight buffer. Large ones use mmap, as reused heap memory gets no huge pages."""
    if words < 2**20:
        return empty(words)
    pages = mmap.mmap(-1, 4 * words, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.float32)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def check_memory(status: int) -> None:
    if not status:
        raise MemoryError("a CPU kernel could not allocate memory")


class NativeLinear:
    """One packed matrix, or a stack of `count`. Its activations are always float32."""

    def __init__(self, library: CDLL, weight: Weight, dtype: torch.dtype, count: int = 1) -> None:
        """With `dtype` float32, 16-bit weights stay in 16 bits, since that is lossless."""
        format_: str | int
        if isinstance(weight, QuantizedWeight):
            format_ = weight.format
            codes = weight.codes
            scales = scale_words(weight)
        else:
            codes = (weight if dtype == torch.float32 else weight.to(dtype)).contiguous()
            has_dot = dtype == torch.bfloat16 and library.has_bfloat16_dot()
            format_ = BFLOAT16_DOT if has_dot else FLOAT_FORMATS[codes.dtype]
            scales = None
        self.library = library
        self.outputs = weight.shape[0] // count
        self.inputs = weight.shape[1]
        self.matrix = describe(format_, self.inputs, self.outputs)
        self.packed = _allocate_weights(count * library.packed_words(self.matrix.data_ptr()))
        library.pack(*map(address, (self.matrix, codes, scales, self.packed)), count)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._multiply(x, empty(x.shape[0], self.outputs), _STORE)
        return self._multiply(x, residual, _ADD)

    def swiglu(self, x: Tensor, gelu: bool) -> Tensor:
        return self._multiply(x, empty(x.shape[0], self.outputs // 2), _GEGLU if gelu else _SWIGLU)

    def _multiply(self, x: Tensor, y: Tensor, epilogue: int) -> Tensor:
        status = self.library.linear(
            self.matrix.data_ptr(), self.packed.data_ptr(), x.data_ptr(), y.data_ptr(), epilogue,
            x.shape[0],
        )  # fmt: skip
        check_memory(status)
        return y

    def rows(self, ids: Tensor) -> Tensor:
        rows = empty(len(ids), self.inputs)
        pointers = map(address, (self.matrix, self.packed, ids, rows))
        if not self.library.read_rows(*pointers, len(ids)):
            raise IndexError("a token id is outside the embedding")
        return rows


class BatchInvariantOneDnnLinear(OneDnnLinear):
    """Run oneDNN on a fixed number of rows at a time, as its summation order depends on that."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight, torch.bfloat16)

    def multiply(self, x: Tensor) -> Tensor:
        padded = F.pad(x.bfloat16(), (0, 0, 0, -len(x) % STEP_ROWS))
        outputs = list(map(super().multiply, padded.split(STEP_ROWS)))
        return torch.cat(outputs)[: len(x)].float()
