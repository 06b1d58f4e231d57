"""This module chooses a plan's back end, and the kernel for each of its operations."""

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
        """This names what runs, such as "native int8" or "triton int4, but torch for rope"."""
        first, *rest = self.plan.formats("matrix", "experts")
        rest = [format_ for format_ in rest if format_ != "none"]
        own, matmul = self.backend.name, self.backend.matmuls[first].name
        name = " and ".join([matmul if matmul.startswith(own) else f"{own} with {matmul}", *rest])
        others = [choice.operation for choice in self.choices if choice.kernel == "torch" != own]
        return f"{name}, but torch for {', '.join(others)}" if others else name


def choose_kernels(
    plan: Plan, guard: Guard, report: Callable[[str], None] = lambda _: None
) -> Kernels:
    """A back end that the user has named is used for all that it has, or refused."""
    kernels = (
        _triton(plan, guard, report) if plan.is_triton else Kernels(torch_or_native(plan), plan)
    )
    for format_ in plan.formats():
        if format_ != "none" and (matmul := kernels.backend.matmuls[format_]).is_plain:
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

    stored = torch.bfloat16 if plan.is_stored_in_16_bits else plan.dtype
    for format_ in plan.formats():
        candidates = backend.candidates(format_)[: 1 if plan.kernels == "native" else None]
        backend.matmuls[format_] = fastest(
            candidates, backend, plan.architecture, format_, stored, plan.dtype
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
