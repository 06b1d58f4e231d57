"""Fit a model into the free memory, or refuse it with a command that would fit."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from model.errors import LoadError, NotEnoughMemory
from model.runtime import hardware, quotas
from model.runtime.footprint import Footprint
from model.runtime.plan import Plan
from model.runtime.planner import best_fit, check_options, smallest_plan
from model.sizes import as_size

_CPU = torch.device("cpu")
_FORMATS = ("none", "int8", "int4")  # from the most exact to the smallest
_NEVER_FREE = 10**9  # about what CUDA's context and a desktop take of a card

# Smaller files of the same model, from the smallest up, by their value for --model. Each function
# returns the plan that is wanted for its file, and may have to fetch a header to do so.
OtherFiles = Mapping[str, Callable[[], Plan]]


def make_plan(
    source: str,
    wanted: Plan,
    dtype: str = "auto",
    taken: float = 0,
    other_files: Callable[[], OtherFiles] = dict,
) -> Plan:
    """Return the fastest variant of `wanted` that fits, with `taken` bytes used by its target.

    If none fits, raise an error that suggests a command that would.
    """
    check_options(source, wanted)
    if plan := best_fit(wanted, dtype, hardware.free_bytes(wanted.device) - taken):
        return plan
    smallest = smallest_plan(wanted, dtype)
    description = smallest.formats("matrix", "experts")[0].replace("none", smallest.dtype_name)
    if smallest.cache_tokens:
        description += f" with --cache-tokens {smallest.cache_tokens}"
    if taken:
        description += " together with the model that it drafts for"
        way_out = "use --draft ngram, which takes none"
    else:
        flags = next(_flags_that_fit(source, wanted, other_files()), "--model demo")
        way_out = f"run: unmask serve {flags}"
    needed = Footprint(smallest).needed_bytes + taken
    raise NotEnoughMemory(
        f"not enough memory: {source} needs {as_size(needed)} in {description}, "
        f"but {smallest.device} has {as_size(hardware.free_bytes(smallest.device))} free. "
        f"{_host_limit(smallest)}Free some, or {way_out}",
        needed,
    )


def _host_limit(smallest: Plan) -> str:
    """Return a sentence if the host's memory is what keeps more experts from being offloaded."""
    experts = smallest.architecture.experts
    may_offload = smallest.device.type == "cuda" and smallest.offload != "none"
    if not experts or not may_offload or smallest.offloaded_experts == experts.count:
        return ""
    all_experts = Footprint(replace(smallest, offloaded_experts=experts.count)).offloaded_bytes
    cause = ", since WSL2 pins at most half of its memory" if quotas.is_wsl() else ""
    return (
        f"Its experts take {as_size(all_experts)}, and the host has room for only "
        f"{as_size(Footprint(smallest).offloaded_bytes)} of them{cause}. "
    )


def format_for_card(wanted: Plan, dtype: str) -> str:
    """Return the most exact --quantize that suits the card, or else the smallest.

    This goes by the card's total memory, so that every start makes the same choice.
    """
    room = hardware.total_bytes(wanted.device) - _NEVER_FREE
    wanted = replace(wanted, cache_tokens=wanted.cache_tokens or Footprint(wanted).useful_tokens)
    fitting = (each for each in _FORMATS if best_fit(replace(wanted, quantize=each), dtype, room))
    return next(fitting, _FORMATS[-1])


def _flags_that_fit(source: str, wanted: Plan, other_files: OtherFiles) -> Iterator[str]:
    """Yield ways to serve the model, first those on the device that was asked for."""
    formats = [wanted.quantize] if wanted.stored else [wanted.quantize, *_FORMATS]
    for device in dict.fromkeys((wanted.device, _CPU)):
        for format_ in dict.fromkeys(formats):
            if _fits_with_defaults(replace(wanted, quantize=format_), device):
                quantize = "" if format_ == "none" else f" --quantize {format_}"
                yield f"--model {shlex.quote(source)} --device {device}{quantize}"
        if file := _largest_file(other_files, wanted, device):
            yield f"--model {shlex.quote(file)} --device {device}"


def _largest_file(files: OtherFiles, wanted: Plan, device: torch.device) -> str | None:
    """Return the largest file that fits. Bisect, since each look may have to fetch a header."""
    names = list(files)
    largest = None
    while names:
        middle = len(names) // 2
        plan = None
        with suppress(LoadError):
            plan = files[names[middle]]()
        if not plan or plan.architecture.sizes != wanted.architecture.sizes:
            del names[middle]  # it is unreadable, or another model
        elif _fits_with_defaults(plan, device):
            largest = names[middle]
            names = names[middle + 1 :]
        else:
            names = names[:middle]
    return largest


def _fits_with_defaults(wanted: Plan, device: torch.device) -> bool:
    plan = replace(
        wanted, device=device, cache_tokens=None, kernels="auto", offload="auto", images="auto"
    )
    try:
        check_options("", plan)
    except LoadError:
        return False
    return best_fit(plan, "auto", hardware.free_bytes(device)) is not None
