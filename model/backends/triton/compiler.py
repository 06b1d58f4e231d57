"""Compile many kernels in parallel, in subprocesses, into Triton's on-disk cache.

A later launch then only has to load its kernel. The compiler holds the GIL for much of its time, so
threads would gain little. Compiling needs no GPU.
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
    """The properties of a tensor argument that the compiler specializes on."""

    dtype: torch.dtype
    is_aligned: bool


class Launch(NamedTuple):
    """The parts of a kernel launch that determine its compiled code. Equal ones share a kernel."""

    module: str
    name: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Launch:
        pairs = zip(kernel.params, arguments, strict=True)
        placeholders = tuple(_to_placeholder(parameter, value) for parameter, value in pairs)
        return cls(kernel.fn.__module__, kernel.fn.__name__, placeholders, tuple(options.items()))

    def compile(self) -> Any:
        kernel = getattr(importlib.import_module(self.module), self.name)
        return kernel.warmup(
            *map(_from_placeholder, self.arguments), grid=(1,), **dict(self.options)
        )


def _to_placeholder(parameter: Any, value: Any) -> Any:
    """Replace an argument with a placeholder that Triton specializes in the same way."""
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, tuple):
        return type(value)(*(_to_placeholder(parameter, item) for item in value))
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.element_size() % 16 == 0
        return Pointer(value.dtype, is_aligned or parameter.do_not_specialize_on_alignment)
    if isinstance(value, float):
        return 0.5
    # Triton specializes integers into three classes: 1, multiples of 16, and the rest.
    if parameter.do_not_specialize or (value != 1 and value % 16):
        return 2
    return 1 if value == 1 else 16


def _from_placeholder(value: Any) -> Any:
    """Turn a placeholder into an argument that `warmup` accepts."""
    if isinstance(value, Pointer):
        offset = 0 if value.is_aligned else 1
        return torch.empty(64, dtype=value.dtype)[offset:]
    if isinstance(value, tuple):
        return type(value)(*map(_from_placeholder, value))
    return value


class StubDriver:
    """A stub for Triton's driver, to compile for a compute capability without a GPU."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton caches compiled kernels per device

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_all(
    launches: Iterable[Launch],
    capability: tuple[int, int],
    processes: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Compile the distinct launches. A kernel that fails is skipped, and raises when launched."""
    distinct = list(dict.fromkeys(launches))
    major, minor = capability
    task = distinct, 10 * major + minor, processes
    path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as compiler; compiler.main()"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as child:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError), child.stdin:
            pickle.dump(task, child.stdin)
        for done, _ in enumerate(child.stdout, 1):
            on_progress(min(done, len(distinct)), len(distinct))


def _compile_quietly(launch: Launch) -> None:
    with suppress(Exception):  # a compiler can raise anything
        launch.compile()


def main() -> None:
    """Compile the launches from stdin, and print a line as each finishes.

    If the parent has gone, the broken pipe ends this process.
    """
    launches, capability, processes = pickle.load(sys.stdin.buffer)
    triton.runtime.driver.set_active(StubDriver(capability))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        futures = [pool.submit(_compile_quietly, launch) for launch in launches]
        for _ in as_completed(futures):
            print(flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
