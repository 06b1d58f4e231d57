"""This module chooses a plan's back end, and the matrix kernel for each of its formats."""

from __future__ import annotations

from dataclasses import replace

import torch

from model.backends.base import Backend
from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.backends.torch.backend import TorchBackend
from model.backends.tuning import fastest
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.plan import Plan


def choose_backend(plan: Plan) -> Backend:
    """A back end that the user has named is used for all that it has, or refused."""
    backend = source = TorchBackend(plan.device, plan.dtype)
    problem: str | None = "its C code did not compile"
    if plan.is_native and (library := native_library()):
        source = NativeBackend(library)
        if not (problem := source.misfit(plan.architecture)):
            backend = source
    if plan.kernels == "native" and problem:
        raise LoadError(f"--kernels native cannot run this model: {problem}. Leave it out")

    stored = torch.bfloat16 if plan.stored_as_bfloat16 else plan.dtype
    for format_ in {plan.quantize, plan.head_format}:
        candidates = source.candidates(format_)
        if candidates[0].name.startswith("native") and _must_be_native(plan):
            del candidates[1:]
        backend.products[format_] = fastest(
            candidates, plan.architecture, format_, stored, plan.dtype, plan.device
        )
    return backend


def _must_be_native(plan: Plan) -> bool:
    """The other kernels keep bfloat16 weights at twice the size, for which there may be no room."""
    widened = replace(plan, kernels="torch").needed_bytes
    is_short = plan.quantize == "none" and 2 * widened > hardware.free_bytes(plan.device)
    return plan.kernels == "native" or is_short


def describe(backend: Backend, plan: Plan) -> str:
    """Name what runs, such as "native int8" or "torch with oneDNN"."""
    product = backend.products[plan.quantize].name
    return product if product.startswith(backend.name) else f"{backend.name} with {product}"


def weight_bytes(backend: Backend, plan: Plan) -> int:
    is_native = backend.products[plan.quantize].name.startswith("native")
    return (plan if is_native else replace(plan, kernels="torch")).weight_bytes
