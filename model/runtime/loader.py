"""The loader streams a checkpoint to a back end, one parameter at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from model.backends.base import Backend
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.families.architecture import Kind
from model.layers.embedding import Embedding
from model.networks.decoder import Weights
from model.quant.quantizer import quantize
from model.runtime import hardware
from model.runtime.plan import Plan

_WORTH_REPORTING = 10**8  # weights


def load_weights(
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    report: Callable[[str], None] = lambda _: None,
) -> Weights:
    files, weights = checkpoint.verify(), dict[str, Any]()
    # The largest come first, so that their temporary copies never add to a full model.
    parameters = sorted(plan.architecture.parameters().items(), key=lambda item: -item[1].size)
    total, loaded, tenths = plan.architecture.sizes.total(), 0, -1
    for name, parameter in parameters:
        if total > _WORTH_REPORTING and 10 * loaded // total > tenths:
            tenths = 10 * loaded // total
            report(f"loading weights: {10 * tenths}%")
        try:
            # One copy, which also lets go of the mapped files.
            stored = torch.cat([_read(files[tensor], tensor) for tensor in parameter.tensors])
            if parameter.kind == "embedding":
                weights |= _embedding_and_tied_head(stored, plan, backend)
            else:
                weights[name] = _prepare(stored, parameter.kind, plan, backend)
        except (MemoryError, RuntimeError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise LoadError(
                f"{plan.device} ran out of memory {loaded / total:.0%} of the way through "
                "the weights. Close other programs that use it, or try --quantize int4"
            ) from error
        loaded += parameter.size
        del stored
        hardware.return_freed_memory()
    return weights


def _prepare(stored: Tensor, kind: Kind, plan: Plan, backend: Backend) -> Any:
    if kind in ("vector", "router"):
        return stored.to(plan.device, torch.float32 if kind == "router" else plan.dtype)
    format_ = plan.head_format if kind == "head" else plan.quantize
    weight = quantize(stored, format_, plan.device, backend.quantize_rows)
    if kind == "experts" and plan.architecture.experts:
        return backend.stack(weight, plan.architecture.experts.count)
    return backend.linear(weight)


def _embedding_and_tied_head(stored: Tensor, plan: Plan, backend: Backend) -> dict[str, Any]:
    if plan.shares_embedding:
        table = backend.table(stored.to(plan.device))
        return {"embedding": Embedding(table.rows, plan.dtype), "head": table}
    # A quantized head is a copy: the embedding keeps its precision.
    head = {"head": _prepare(stored, "head", plan, backend)} if plan.architecture.tied else {}
    narrowest = min(stored.dtype, plan.dtype, key=lambda dtype: dtype.itemsize)
    rows = stored.to("cpu" if plan.lean else plan.device, narrowest)
    return {"embedding": Embedding(partial(rows.index_select, 0), plan.dtype, plan.lean), **head}


def _read(file: Path, name: str) -> Tensor:
    # A file is opened for each tensor, because pages that stay mapped count as our memory.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)
