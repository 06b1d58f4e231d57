"""Choose the fastest plan that fits in the free memory."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import torch

from model.errors import LoadError
from model.quant.groups import GROUP_SIZE
from model.runtime import hardware
from model.runtime.footprint import Footprint
from model.runtime.plan import Plan
from model.runtime.quotas import pinnable_bytes

SMALL_MODEL = 20_000_000  # below this many parameters, 16-bit dtypes gain nothing
_GRAPH_ROWS = (1024, 512, 256)  # the choices for the largest graph. A canvas needs 256


def best_fit(wanted: Plan, dtype: str, free: float) -> Plan | None:
    """Return the fastest variant of `wanted` that fits in `free` bytes of its device, if any."""
    plan = next((plan for plan in _variants(wanted, dtype, free) if _fits(plan, free)), None)
    if wanted.tower and wanted.images == "auto" and (not plan or _is_tight(plan, free)):
        return best_fit(replace(wanted, tower=None), dtype, free)
    return plan


def _is_tight(plan: Plan, free: float) -> bool:
    """Say whether the plan has had to offload experts, or to shrink the cache too far."""
    if plan.device.type != "cuda":
        return False
    is_offloading = plan.offloaded_experts > 0 and plan.offload == "auto"
    useful_tokens = min(Footprint(plan).useful_tokens, plan.architecture.context)
    return is_offloading or not _fits(plan, free, useful_tokens)


def smallest_plan(wanted: Plan, dtype: str) -> Plan:
    """Return the variant that needs the least device memory, given the host's free memory."""
    plan = _with_dtypes(wanted, dtype)[-1]
    if plan.images == "auto":
        plan = replace(plan, tower=None)
    if plan.device.type != "cuda":
        return plan
    plan = replace(plan, lean=True, graph_rows=_GRAPH_ROWS[-1])
    return replace(plan, offloaded_experts=_max_offloaded(plan))


def check_options(source: str, plan: Plan) -> None:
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


def _fits(plan: Plan, free: float, cache_tokens: int | None = None) -> bool:
    """Say whether the plan fits with a cache of that size, unless the user has chosen one."""
    sized = replace(plan, cache_tokens=plan.cache_tokens or cache_tokens)
    return Footprint(sized).needed_bytes <= free


def _variants(wanted: Plan, dtype: str, free: float) -> Iterator[Plan]:
    """Yield the plans that these options allow, the best first."""
    if wanted.device.type != "cuda":
        yield from _with_dtypes(wanted, dtype)
        return
    (plan,) = _with_dtypes(wanted, dtype)
    smallest = smallest_plan(wanted, dtype)
    if plan.offload == "experts" and (experts := plan.architecture.experts):
        if smallest.offloaded_experts < experts.count:
            return
        plan = replace(plan, offloaded_experts=experts.count)
    footprint = Footprint(plan)
    context = plan.architecture.context
    if _fits(plan, free, min(footprint.long_request_tokens, context)):
        yield plan

    # Memory is short, so trade speed for a cache of a useful size, in the order of least loss.
    useful_tokens = min(footprint.useful_tokens, context)
    for rows in _GRAPH_ROWS:
        plan = replace(plan, lean=True, graph_rows=rows)
        if _fits(plan, free, useful_tokens):
            yield plan
    counts = range(plan.offloaded_experts, smallest.offloaded_experts + 1)
    # Offloading slows a pass far more than launching it from the host does, so graphs stay small.
    options = [replace(plan, offloaded_experts=count) for count in counts]
    fewest = bisect_left(options, True, key=lambda option: _fits(option, free, useful_tokens))
    yield options[min(fewest, len(options) - 1)]


def _max_offloaded(plan: Plan) -> int:
    """Return how many of each layer's experts --offload and the host's memory allow there."""
    experts = plan.architecture.experts
    if not experts or plan.offload == "none":
        return 0
    one_expert = Footprint(replace(plan, offloaded_experts=1)).offloaded_bytes
    room = pinnable_bytes() - Footprint(replace(plan, offloaded_experts=0)).host_bytes
    return min(experts.count, max(0, room // max(one_expert, 1)))


def _with_dtypes(plan: Plan, dtype: str) -> list[Plan]:
    dtypes = _dtypes(plan) if dtype == "auto" else [getattr(torch, dtype)]
    return [replace(plan, dtype=option) for option in dtypes]


def _dtypes(plan: Plan) -> list[torch.dtype]:
    is_small = plan.architecture.sizes.total() < SMALL_MODEL
    fast_bfloat16 = hardware.has_fast_bfloat16(plan.device)
    if plan.device.type != "cpu" and not is_small:
        return [torch.bfloat16 if fast_bfloat16 else torch.float16]
    if is_small or plan.quantize != "none" or plan.stored or plan.kernels == "triton":
        return [torch.float32]
    return [torch.bfloat16] if fast_bfloat16 else [torch.float32, torch.bfloat16]
