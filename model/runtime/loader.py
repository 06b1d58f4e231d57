"""The loader streams a checkpoint to a back end, one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from model.backends.base import Backend
from model.backends.torch.backend import TorchBackend
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.families.architecture import Kind, Parameter
from model.layers.embedding import Embedding
from model.networks.decoder import Weights
from model.runtime import hardware
from model.runtime.calibration import Calibration
from model.runtime.plan import Plan
from model.spans import Span

_WORTH_REPORTING = 10**8  # weights
_COPIED_AT_ONCE = 2**25  # weights


def load_weights(
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    report: Callable[[str], None] = lambda _: None,
    calibration_spans: Sequence[Span] = (),
) -> Weights:
    """With `calibration_spans`, each layer is balanced for their activations."""
    loader, weights = _Loader(checkpoint.verify(), plan, backend), dict[str, Any]()
    total, loaded, tenths = plan.architecture.sizes.total(), 0, -1
    try:
        calibration = loader.calibration(calibration_spans) if calibration_spans else None
        for prefix, parameters in _stages(plan):
            if total > _WORTH_REPORTING and 10 * loaded // total > tenths:
                tenths = min(9, 10 * loaded // total)
                report(f"loading weights: {10 * tenths}%")
            stage = loader.load(parameters, calibration if prefix else None)
            weights |= {prefix + name: each for name, each in stage}
            loaded += sum(each.size for each in parameters.values())
            hardware.return_freed_memory()
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise LoadError(
            f"{plan.device} ran out of memory {loaded / total:.0%} of the way through "
            "the weights. Close other programs that use it, or try --quantize int4"
        ) from error
    if plan.shares_embedding:
        weights["embedding"] = Embedding(weights["head"].rows, plan.activation_dtype)
    return weights


def _stages(plan: Plan) -> Iterator[tuple[str, dict[str, Parameter]]]:
    """Give the parameters by layer, with the prefix of their names.

    The head needs the largest temporary copies, so it comes while memory is empty. The embedding
    needs none, so it comes last.
    """
    parameters = plan.architecture.parameters()
    embedding = parameters.pop("embedding", None)
    if embedding and plan.architecture.tied:  # if it is quantized, the embedding is a second copy
        parameters = {"head": embedding._replace(kind="head"), **parameters}
    if embedding and plan.architecture.conditions_itself:
        parameters = {"mean_embedding": embedding._replace(kind="columns"), **parameters}

    def prefix_of(name: str) -> str:
        return f"layers.{name.split('.')[1]}." if name.startswith("layers.") else ""

    for prefix, names in groupby(parameters, prefix_of):
        yield prefix, {name.removeprefix(prefix): parameters[name] for name in names}
    if embedding and not plan.shares_embedding:
        yield "", {"embedding": embedding}


class _Loader:
    def __init__(self, files: Mapping[str, Path], plan: Plan, backend: Backend) -> None:
        self.files, self.plan, self.backend = files, plan, backend

    def calibration(self, spans: Sequence[Span]) -> Calibration:
        plan = self.plan
        (name,) = plan.architecture.parameters()["embedding"].tensors
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        embedded = _read(self.files[name], name)[tokens].to(plan.device, plan.activation_dtype)
        # The native kernels give the same bits on any number of cores, and so the same weights.
        backend = self.backend if plan.is_native else TorchBackend(plan.device, plan.dtype)
        return Calibration(plan.architecture, backend, spans, embedded)

    def load(
        self, parameters: Mapping[str, Parameter], calibration: Calibration | None
    ) -> Iterator[tuple[str, Any]]:
        stored, importance = {}, {}
        if calibration:
            stored = {n: self._stacked(each).to(self.plan.device) for n, each in parameters.items()}
            importance = calibration.balance(stored)
        for name, each in parameters.items():
            weight = stored.pop(name) if calibration else self._stacked(each)
            yield name, self._prepare(weight, each.kind, importance.get(name))

    def _stacked(self, parameter: Parameter) -> Tensor:
        """Copy its tensors into one. Mapped pages count as our memory, so go in pieces."""
        # Experts that come as one tensor are stacked by rows too.
        shapes = {
            n: (s[0] * s[1], s[2]) if len(s) == 3 else s for n, s in parameter.tensors.items()
        }
        (_, *row), first = next(iter(shapes.values())), 0
        dtypes = {_read(self.files[name], name).dtype for name in parameter.tensors}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if parameter.kind == "embedding":
            dtype = min(dtype, self.plan.dtype, key=lambda each: each.itemsize)
        stacked = torch.empty(sum(shape[0] for shape in shapes.values()), *row, dtype=dtype)
        count = max(1, _COPIED_AT_ONCE // stacked[0].numel())
        for name, (rows, *_) in shapes.items():
            for start in range(0, rows, count):
                piece = _read(self.files[name], name).view(rows, *row)[start : start + count]
                stacked[first : first + len(piece)] = piece
                first += len(piece)
        if parameter.kind in ("vector", "router"):
            return stacked.to(
                self.plan.activation_dtype if parameter.kind == "vector" else torch.float32
            )
        return stacked

    def _prepare(self, stored: Tensor, kind: Kind, importance: Tensor | None) -> Any:
        plan, backend = self.plan, self.backend
        if kind in ("vector", "router"):
            return stored.to(plan.device)
        if kind == "embedding":
            rows = stored.to("cpu" if plan.lean else plan.device)
            return Embedding(partial(rows.index_select, 0), plan.activation_dtype, plan.lean)
        if kind == "head" and plan.shares_embedding:
            return backend.table(stored.to(plan.device))
        if kind == "columns":
            stored = stored.T.contiguous()
        format_ = plan.head_format if kind in ("head", "columns") else plan.quantize
        weight = backend.quantize(stored, format_, importance)
        if kind == "experts" and plan.architecture.experts:
            return backend.stack(weight, plan.architecture.experts.count)
        return backend.linear(weight)


def _read(file: Path, name: str) -> Tensor:
    """Give a view of the mapped file, which is unmapped when the view is dropped."""
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)
