"""Compile many kernels at once, in other processes, into Triton's cache on disk.

A launch that finds its kernel there only loads it. The compiler holds Python's lock for much of
its time, so threads would gain little. Compiling needs no GPU.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget


class Pointer(NamedTuple):
    """All that the compiler needs to know of a tensor."""

    dtype: torch.dtype
    is_aligned: bool


class Launch(NamedTuple):
    """A launch, reduced to what decides its compiled code. Equal ones share a kernel."""

    module: str
    name: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Launch:
        pairs = zip(kernel.params, arguments, strict=True)
        reduced = tuple(_reduced(parameter, value) for parameter, value in pairs)
        return cls(kernel.fn.__module__, kernel.fn.__name__, reduced, tuple(options.items()))

    def compile(self) -> Any:
        kernel = getattr(importlib.import_module(self.module), self.name)
        return kernel.warmup(*map(_restored, self.arguments), grid=(1,), **dict(self.options))


def _reduced(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, tuple):
        return type(value)(*(_reduced(parameter, each) for each in value))
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.element_size() % 16 == 0
        return Pointer(value.dtype, is_aligned or parameter.do_not_specialize_on_alignment)
    if isinstance(value, float):
        return 0.5
    # Triton tells 1 and the multiples of 16 from other integers.
    if parameter.do_not_specialize or (value != 1 and value % 16):
        return 2
    return 1 if value == 1 else 16


def _restored(value: Any) -> Any:
    if isinstance(value, Pointer):
        return torch.empty(64, dtype=value.dtype)[0 if value.is_aligned else 1 :]
    if isinstance(value, tuple):
        return type(value)(*map(_restored, value))
    return value


class AbsentCard:
    """This stands in for Triton's driver, where there is only a compute capability."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_all(
    launches: Iterable[Launch],
    capability: tuple[int, int],
    processes: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """A kernel that does not compile is passed over here, and raises when it is launched."""
    distinct = list(dict.fromkeys(launches))
    task = distinct, 10 * capability[0] + capability[1], processes
    path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as compiler; compiler.main()"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as helper:
        assert helper.stdin and helper.stdout
        with suppress(BrokenPipeError), helper.stdin:
            pickle.dump(task, helper.stdin)
        for done, _ in enumerate(helper.stdout, 1):
            on_progress(min(done, len(distinct)), len(distinct))


def _compile_quietly(launch: Launch) -> None:
    with suppress(Exception):  # a compiler can raise anything
        launch.compile()


def main() -> None:
    """Print a line for each kernel that is done. With no reader left, that ends this process."""
    launches, capability, processes = pickle.load(sys.stdin.buffer)
    triton.runtime.driver.set_active(AbsentCard(capability))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        for _ in as_completed([pool.submit(_compile_quietly, each) for each in launches]):
            print(flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
