"""Importing this lets Triton's kernels run on a CPU, where there is no GPU for them.

The interpreter keeps bfloat16 as uint16, computes with those bits as integers, and truncates
where a GPU rounds. This mends its dot, its binary operations and its casts.
"""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_INTERPRETED = find_spec("triton") and os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(
    not (IS_INTERPRETED or (find_spec("triton") and DEVICE == "cuda")), reason="needs Triton"
)
KERNELS = ["torch", "native", pytest.param("triton", marks=needs_triton)]


def with_kernels(cases, on_triton, exhaustive=()):
    """Pair each case with each back end. The interpreter is slow, so it gets only some."""
    triton = [pytest.param(case, "triton", marks=needs_triton) for case in on_triton]
    slow = [needs_triton, pytest.mark.exhaustive]
    triton += [pytest.param(case, "triton", marks=slow) for case in exhaustive]
    return [*((case, kernels) for case in cases for kernels in ("torch", "native")), *triton]


def triton_backend(dtype, quantize="none", rounds=False, allows_ptx=True):
    from model.backends.triton.backend import TritonBackend
    from model.backends.triton.card import Card

    card = Card(torch.device(DEVICE), dtype)
    card.processors = 12  # so that small shapes are split too
    card.rounds_activations = rounds
    return TritonBackend(card, quantize, allows_ptx)


def _mend_bfloat16():
    import model.backends.triton  # noqa: F401 (it sets Triton's variables)

    # isort: split
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, binary, cast = (
        getattr(InterpreterBuilder, n) for n in ("create_dot", "binary_op", "cast_impl")
    )

    def wide(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(data):
        bits = np.array(data, np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return TensorHandle(
            np.where(np.isnan(data), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16
        )

    def binary_op(self, lhs, rhs, op):
        if lhs.dtype.scalar != tl.bfloat16:
            return binary(self, lhs, rhs, op)
        data = op(wide(lhs).data, wide(rhs).data)
        return TensorHandle(data, tl.int1) if data.dtype == np.bool_ else narrow(data)

    def cast_impl(self, x, to):
        return narrow(wide(x).data) if to.scalar == tl.bfloat16 else cast(self, wide(x), to)

    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.cast_impl = cast_impl


def _guard_every_buffer():
    """A kernel gets copies of its tensors with guards around them, which read as NaN or -1."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__
    margin = 2**14

    def guarded(self, *arguments, **options):
        copies = {}

        def guard(value):
            if isinstance(value, tuple):
                return type(value)(*map(guard, value))
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in copies:
                reach = sum(
                    (n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True)
                )
                size = (reach + 1) * value.itemsize if value.numel() else 0
                buffer = torch.full([size + 2 * margin], 255, dtype=torch.uint8)
                inside = buffer[margin:-margin].view(value.dtype)
                copy = inside.as_strided(value.shape, value.stride()).copy_(value)
                copies[id(value)] = value, copy, buffer
            return copies[id(value)][1]

        with np.errstate(all="ignore"):  # a GPU does not warn either
            launch(self, *map(guard, arguments), **options)
        for tensor, copy, buffer in copies.values():
            tensor.copy_(copy)
            copy.view(
                torch.int8 if copy.itemsize == 1 else getattr(torch, f"int{8 * copy.itemsize}")
            ).fill_(-1)
            assert (buffer == 255).all()  # between the rows of a strided tensor too

    GridExecutor.__call__ = guarded


if IS_INTERPRETED:
    _mend_bfloat16()
    _guard_every_buffer()
