"""Streams a checkpoint into the transformer, one matrix at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from model import hardware
from model.architecture import Tensors
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.mlp import Weight
from model.plan import Plan
from model.transformer import Transformer

_WORTH_REPORTING = 10**8  # weights


def load_transformer(
    checkpoint: Checkpoint, plan: Plan, report: Callable[[str], None] = lambda _: None
) -> Transformer:
    checkpoint.download(report)
    files = checkpoint.verify()
    with init_empty_weights():
        model = Transformer(plan.architecture, plan.kernels(), plan.device)
    make_linear = plan.choose_linear(plan.quantize)
    make_head = make_linear if plan.quantize != "int4" else plan.choose_linear("int8")

    # The largest come first, so that their temporary copies never add to a full model.
    modules = sorted(plan.architecture.modules().items(), key=lambda item: -_size(item[1]))
    total, loaded, tenths = sum(_size(parts) for _, parts in modules), 0, -1
    plain = {name: module for name, module in model.named_modules() if isinstance(module, Weight)}
    for name, parts in modules:
        if total > _WORTH_REPORTING and 10 * loaded // total > tenths:
            tenths = 10 * loaded // total
            report(f"loading weights: {10 * tenths}%")
        try:
            # One copy, which also lets go of the mapped files.
            weight = torch.cat([_read(files[part], part) for part in parts]).to(plan.device)
            if holder := plain.get(name):
                if name != "embedding":  # whose rows are converted as they are looked up
                    weight = weight.to(torch.float32 if holder.wide else plan.dtype)
                holder.weight = nn.Parameter(weight, requires_grad=False)
            else:
                owner, _, attribute = name.rpartition(".")
                make = make_head if name == "head" else make_linear
                setattr(model.get_submodule(owner), attribute, make(weight))
        except (MemoryError, RuntimeError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise LoadError(
                f"{plan.device} ran out of memory {loaded / total:.0%} of the way through "
                "the weights. Close other programs that use it, or try --quantize int4"
            ) from error
        loaded += _size(parts)
        hardware.return_freed_memory()
    return model


def _size(parts: Tensors) -> int:
    return sum(map(math.prod, parts.values()))


def _read(file: Path, name: str) -> Tensor:
    # A file is opened for each tensor, because pages that stay mapped count as our memory.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)
