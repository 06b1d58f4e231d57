"""The native back end's matmul kernels."""

from __future__ import annotations

import mmap
from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.torch.matmuls import OneDnnLinear
from model.batch import STEP_ROWS
from model.quant.groups import base_format
from model.quant.weights import QuantizedWeight, Weight

# These must match the enums in formats.c and linear.c.
FLOAT_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_BFLOAT16_DOT = 4
_QUANTIZED_FORMATS = {
    "fp8": 3,
    "int8": 5,
    "int4": 6,
    "q4": 7,
    "q5": 8,
    "q6": 9,
    "q8": 10,
    "fp4": 11,
}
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
        if isinstance(weight, QuantizedWeight):
            self.format = _QUANTIZED_FORMATS[base_format(weight.format)]
            fields = [*weight.fields, None][:3]  # codes, scales, and any offsets or factors
        else:
            weight = (weight if dtype == torch.float32 else weight.to(dtype)).contiguous()
            has_dot = dtype == torch.bfloat16 and library.has_bfloat16_dot()
            self.format = _BFLOAT16_DOT if has_dot else FLOAT_FORMATS[weight.dtype]
            fields = [weight, None, None]
        self.library = library
        self.outputs = weight.shape[0] // count
        self.inputs = weight.shape[1]
        self.packed = _allocate_weights(
            count * library.packed_words(self.format, self.inputs, self.outputs)
        )
        codes, scales, third = map(address, fields)
        library.pack(
            codes, scales, third, self.packed.data_ptr(), self.format, count, self.inputs,
            self.outputs,
        )  # fmt: skip

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._multiply(x, empty(x.shape[0], self.outputs), _STORE)
        return self._multiply(x, residual, _ADD)

    def swiglu(self, x: Tensor, gelu: bool) -> Tensor:
        return self._multiply(x, empty(x.shape[0], self.outputs // 2), _GEGLU if gelu else _SWIGLU)

    def _multiply(self, x: Tensor, y: Tensor, epilogue: int) -> Tensor:
        status = self.library.linear(
            x.data_ptr(), self.packed.data_ptr(), y.data_ptr(), self.format, epilogue,
            x.shape[0], self.inputs, self.outputs,
        )  # fmt: skip
        check_memory(status)
        return y

    def rows(self, ids: Tensor) -> Tensor:
        rows = empty(len(ids), self.inputs)
        pointers = map(address, (self.packed, ids, rows))
        if not self.library.read_rows(*pointers, self.format, len(ids), self.inputs, self.outputs):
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
