"""This module chooses a plan's back end, and the kernel for each of its operations."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from model.backends.base import Backend
from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.backends.torch.backend import TorchBackend
from model.backends.tuning import fastest
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.plan import Plan
from model.runtime.trials import Operation, Trials

log = logging.getLogger("unmask.notices")

EVERY_KERNEL = "triton"  # is suspected once they all run together
_LEAST_SPEED = 0.95  # over torch's, below which a kernel has lost by more than noise


class Guard(NamedTuple):
    """A kernel can take its process down, so the parent is told which ones are running."""

    suspect: Callable[[str], None] = lambda _: None
    excluded: frozenset[str] = frozenset()  # the suspects when earlier workers died


class Choice(NamedTuple):
    operation: str
    kernel: str
    reason: str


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


def choose_kernels(plan: Plan, guard: Guard) -> Kernels:
    """A back end that the user has named is used for all that it has, or refused."""
    kernels = Kernels(torch_or_native(plan), plan)
    if plan.is_triton:
        _try_triton(kernels, guard)
    for format_ in sorted(set(plan.formats()) - {"none"}):
        if (name := kernels.backend.matmuls[format_].name).startswith("torch"):
            reason = "no faster kernel runs here, so steps are several times slower"
            kernels.choices.append(Choice(f"{format_} matmuls", f"plain {name}", reason))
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


def _try_triton(kernels: Kernels, guard: Guard) -> None:
    """Put Triton in the place of the reference, in each operation that passes its trial."""
    plan, reference = kernels.plan, kernels.backend

    def pass_over(operation: str, reason: str, level: int = logging.WARNING) -> None:
        kernels.choices.append(Choice(operation, "torch", f"Triton's kernel {reason}"))
        log.log(level, "torch is used for %s, because Triton's kernel %s", operation, reason)

    if EVERY_KERNEL in guard.excluded:
        return pass_over("every operation", "may have taken the last worker down")
    guard.suspect(EVERY_KERNEL)
    try:
        from model.backends.triton.backend import TritonBackend
    except ImportError as error:
        if plan.kernels == "triton":
            raise LoadError(f"--kernels triton needs Triton ({error}). Leave it out") from error
        guard.suspect("")
        return pass_over("every operation", f"cannot be imported ({error})")

    ours = TritonBackend(plan.device, plan.dtype, plan.quantize)
    trials = Trials(plan)
    for name, operation in trials.operations():
        label = {"none": "unquantized"}.get(name, name) + " matmuls" * (name in ours.matmuls)
        if name in guard.excluded:
            passed, reason = False, "took an earlier worker down"
        else:
            guard.suspect(name)
            passed, reason = _judge(trials, name, operation, ours, reference)
            if not passed and plan.kernels == "triton":
                raise LoadError(f"--kernels triton cannot run {label}: it {reason}. Leave it out")
        if passed:
            kernels.choices.append(
                Choice(label, "cuBLAS" if name == "none" else "triton", f"it {reason}")
            )
        else:
            ours.hand_back(name, reference)
            pass_over(
                label, reason, logging.INFO if reason.startswith("agrees") else logging.WARNING
            )
    guard.suspect("")
    hardware.return_freed_memory()
    kernels.backend = ours


def _judge(
    trials: Trials, name: str, operation: Operation, ours: Backend, reference: Backend
) -> tuple[bool, str]:
    plan = trials.plan
    # In int8 the norm also rounds for the matmuls, and has been timed with them.
    is_timed = plan.kernels == "auto" and (name, plan.quantize) != ("norm", "int8")
    try:
        error, speed = trials.compare(name, operation, ours, reference, is_timed)
    except Exception as failure:  # a compiler can raise anything
        hardware.check_device(plan.device)  # if it is lost, this process must be replaced
        cause = str(failure.__cause__ or failure).strip().rpartition("\n")[2][:200]
        return False, f"fails ({type(failure).__name__}: {cause})"
    # A near tie can round another way in int8, or send a row to another expert.
    is_exact = plan.dtype == torch.float32 and name not in ("int8", "experts")
    if not error < (1e-3 if is_exact else 0.03):
        return False, f"differs from torch by {error:.1%}"
    if speed is None:
        return True, "agrees with torch"
    return speed >= _LEAST_SPEED, f"agrees with torch, at {speed:.2f} times its speed"
