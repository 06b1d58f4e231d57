"""Choose the fastest plan that fits in the free memory, or say what would fit."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from model.errors import LoadError
from model.quant.groups import GROUP_SIZE
from model.runtime import hardware
from model.runtime.footprint import Footprint
from model.runtime.plan import Plan
from model.sizes import as_size

SMALL_MODEL = 20_000_000  # below this many parameters, 16-bit dtypes gain nothing
_CPU = torch.device("cpu")


def make_plan(source: str, wanted: Plan, dtype: str = "auto", taken: float = 0) -> Plan:
    """Return the fastest variant of `wanted` that fits, with `taken` bytes used by another model.

    If none fits, raise a LoadError that suggests a command that would.
    """
    _check_options(source, wanted)

    def fitting(plan: Plan, dtype: str) -> Plan | None:
        free = hardware.free_bytes(plan.device) - taken
        for variant in _variants(plan, dtype, free):
            if Footprint(variant).needed_bytes <= free:
                return variant
        return None

    if plan := fitting(wanted, dtype):
        return plan
    with_defaults = replace(wanted, cache_tokens=None, kernels="auto")
    formats = [wanted.quantize] if wanted.stored else [wanted.quantize, "none", "int8", "int4"]
    suggestions = (
        f"--model {source} --device {device}"
        + ("" if format_ == "none" else f" --quantize {format_}")
        for device in (wanted.device, _CPU)
        for format_ in dict.fromkeys(formats)
        if fitting(replace(with_defaults, device=device, quantize=format_), "auto")
    )
    smallest = _variants(wanted, dtype, free=0)[-1]
    description = smallest.formats("matrix", "experts")[0].replace("none", smallest.dtype_name)
    if smallest.cache_tokens:
        description += f" with --cache-tokens {smallest.cache_tokens}"
    needed = Footprint(smallest).needed_bytes + taken
    raise LoadError(
        f"not enough memory: {source} needs {as_size(needed)} in {description}, "
        f"but {smallest.device} has {as_size(hardware.free_bytes(smallest.device))} free. "
        f"Free some, or run: unmask serve {next(suggestions, '--model demo')}"
    )


def _check_options(source: str, plan: Plan) -> None:
    arch = plan.architecture
    widths = [arch.width, arch.heads * arch.head_size, *arch.mlp_widths]
    if arch.is_self_conditioning:  # self-conditioning feeds the probabilities into a matmul
        widths.append(arch.vocab_size)
    if plan.quantize != "none" and any(width % GROUP_SIZE for width in widths):
        raise LoadError(
            f"--quantize needs layers whose widths divide by {GROUP_SIZE}, and {source} has "
            f"{widths}. Leave it out"
        )
    if plan.kernels == "native" and plan.device.type != "cpu":
        raise LoadError("--kernels native runs on the CPU. Add --device cpu, or leave it out")
    is_interpreted = plan.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if plan.kernels == "triton" and plan.device.type != "cuda" and not is_interpreted:
        raise LoadError(
            "--kernels triton needs a CUDA GPU, or TRITON_INTERPRET=1 on the CPU. Leave it out"
        )


def _variants(plan: Plan, dtype: str, free: float) -> list[Plan]:
    """Return the plans that these options allow, the fastest first."""
    dtypes = _dtypes(plan) if dtype == "auto" else [getattr(torch, dtype)]
    variants = [replace(plan, dtype=option) for option in dtypes]
    if plan.device.type != "cuda":
        return variants
    # If the GPU cannot cache one long request, memory matters more than speed, so use a lean plan.
    with_a_long_cache = replace(
        variants[0], cache_tokens=plan.cache_tokens or Footprint(variants[0]).long_request_tokens
    )
    if Footprint(with_a_long_cache).needed_bytes <= free:
        return variants
    return [replace(variants[0], lean=True)]


def _dtypes(plan: Plan) -> list[torch.dtype]:
    is_small = plan.architecture.sizes.total() < SMALL_MODEL
    fast_bfloat16 = hardware.has_fast_bfloat16(plan.device)
    if plan.device.type != "cpu" and not is_small:
        return [torch.bfloat16 if fast_bfloat16 else torch.float16]
    if is_small or plan.quantize != "none" or plan.stored or plan.kernels == "triton":
        return [torch.float32]
    return [torch.bfloat16] if fast_bfloat16 else [torch.float32, torch.bfloat16]
