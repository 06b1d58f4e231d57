"""Choose the back end for a plan, and the kernel for each operation."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from model.backends.base import Backend
from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.backends.torch.backend import TorchBackend
from model.backends.tuning import fastest
from model.errors import LoadError
from model.runtime.choices import EVERY_KERNEL, Choice, Guard
from model.runtime.plan import Plan

log = logging.getLogger("unmask.notices")


@dataclass
class Kernels:
    backend: Backend
    plan: Plan
    choices: list[Choice] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Describe the kernels in use, e.g. "native int8" or "triton int4, but torch for rope"."""
        first, *rest = self.plan.formats("matrix", "experts")
        rest = [format_ for format_ in rest if format_ != "none"]
        backend_name = self.backend.name
        matmul = self.backend.matmuls[first].name
        if not matmul.startswith(backend_name):
            matmul = f"{backend_name} with {matmul}"
        name = " and ".join([matmul, *rest])
        fallbacks = [choice.operation for choice in self.choices if choice.kernel == "torch"]
        if fallbacks and backend_name != "torch":
            return f"{name}, but torch for {', '.join(fallbacks)}"
        return name


def choose_kernels(
    plan: Plan, guard: Guard, report: Callable[[str], None] = lambda _: None
) -> Kernels:
    """Choose the kernels for `plan`.

    A back end named with --kernels is used for every operation that it implements. If it cannot
    run, this raises LoadError.
    """
    if plan.is_triton:
        kernels = _triton(plan, guard, report)
    else:
        kernels = Kernels(torch_or_native(plan), plan)
    for format_ in plan.formats():
        if format_ != "none" and (matmul := kernels.backend.matmuls[format_]).is_reference:
            reason = "no faster kernel runs here, so steps are several times slower"
            kernels.choices.append(Choice(f"{format_} matmuls", f"plain {matmul.name}", reason))
            log.warning("%s matmuls: %s", format_, reason)
    return kernels


def torch_or_native(plan: Plan) -> TorchBackend:
    backend = TorchBackend(plan.device, plan.dtype)
    if plan.is_native and (library := native_library()):
        backend = NativeBackend(library, plan.dtype)
    elif plan.kernels == "native":
        raise LoadError("--kernels native cannot run: its C code did not compile. Leave it out")

    stored_dtype = torch.bfloat16 if plan.is_stored_in_16_bits else plan.dtype
    for format_ in plan.formats():
        candidates = backend.candidates(format_)
        if plan.kernels == "native":
            candidates = candidates[:1]
        backend.matmuls[format_] = fastest(
            candidates, backend, plan.architecture, format_, stored_dtype, plan.dtype
        )
    return backend


def _triton(plan: Plan, guard: Guard, report: Callable[[str], None]) -> Kernels:
    def without_triton(reason: str) -> Kernels:
        log.warning("torch is used for every operation, because %s", reason)
        return Kernels(torch_or_native(plan), plan, [Choice("every operation", "torch", reason)])

    if EVERY_KERNEL in guard.excluded:
        return without_triton("Triton's kernels may have taken the last worker down")
    guard.suspect(EVERY_KERNEL)
    try:
        from model.runtime.candidates import Chooser
    except ImportError as error:
        if plan.kernels == "triton":
            raise LoadError(f"--kernels triton needs Triton ({error}). Leave it out") from error
        guard.suspect("")
        return without_triton(f"Triton cannot be imported ({error})")
    chooser = Chooser(plan, guard, functools.cache(lambda: torch_or_native(plan)), report)
    return Kernels(chooser.choose(), plan, chooser.choices)
