"""Streams a checkpoint into the transformer, one matrix at a time."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from model import hardware
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.mlp import Weight
from model.plan import Plan
from model.transformer import Transformer


def load_transformer(
    checkpoint: Checkpoint, plan: Plan, report: Callable[[str], None] = lambda _: None
) -> Transformer:
    checkpoint.download(report)
    files = checkpoint.verify()
    with init_empty_weights():
        model = Transformer(plan.architecture, plan.kernels(), plan.device)
    make_linear = plan.choose_linear(plan.quantize)
    make_head = make_linear if plan.quantize != "int4" else plan.choose_linear("int8")

    modules = plan.architecture.modules()
    plain = {name: module for name, module in model.named_modules() if isinstance(module, Weight)}
    for done, (name, parts) in enumerate(modules.items()):
        if len(modules) > 50 and done % (len(modules) // 10 + 1) == 0:
            report(f"loading weights: {done / len(modules):.0%}")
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
                f"{plan.device} ran out of memory {done / len(modules):.0%} of the way through "
                "the weights. Close other programs that use it, or try --quantize int4"
            ) from error
    return model


def _read(file: Path, name: str) -> Tensor:
    # A file is opened for each tensor, because pages that stay mapped count as our memory.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)
