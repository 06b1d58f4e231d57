"""The loader streams a checkpoint to a back end, one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.torch.backend import TorchBackend
from model.checkpoint.files import Checkpoint
from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.families.architecture import Kind, Parameter
from model.layers.embedding import Embedding
from model.layers.joined import JoinedLinear
from model.networks.decoder import Weights
from model.quant.weights import Weight, join_rows, widen
from model.runtime import hardware
from model.runtime.calibration import Calibration
from model.runtime.plan import Plan
from model.spans import Span

_WORTH_REPORTING = 10**8  # weights


def load_weights(
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    report: Callable[[str], None] = lambda _: None,
    calibration_spans: Sequence[Span] = (),
) -> Weights:
    """With `calibration_spans`, each layer is balanced for their activations."""
    weights, total, tenths = dict[str, Any](), plan.architecture.sizes.total(), -1
    reader = Reader(checkpoint, plan, backend, calibration_spans)
    for name, parameter, parts in reader.read(plan.parameters):
        if total > _WORTH_REPORTING and min(9, int(10 * reader.done)) > tenths:
            tenths = min(9, int(10 * reader.done))
            report(f"loading weights: {10 * tenths}%")
        weights[name] = _packed(parts, parameter.kind, plan, backend)
        parts.clear()  # or they would be held while the next ones are read
    if plan.shares_embedding:
        weights["embedding"] = Embedding(weights["head"].rows, plan.activation_dtype)
    return weights


def _packed(parts: list[Weight], kind: Kind, plan: Plan, backend: Backend) -> Any:
    if kind in ("vector", "router"):
        return parts[0]
    if kind == "embedding":
        table = parts[0]  # for a few rows, indexing a tensor takes far longer than index_select
        rows = partial(table.index_select, 0) if isinstance(table, Tensor) else table.__getitem__
        return Embedding(rows, plan.activation_dtype, plan.lean)
    if kind == "head" and plan.shares_embedding:
        return backend.table(parts[0])
    if kind == "experts" and plan.architecture.experts:
        return backend.stack(parts[0], plan.architecture.experts.count)
    linears = [backend.linear(part) for part in parts]
    if len(linears) == 1:
        return linears[0]
    return JoinedLinear(backend, linears, [len(part) for part in parts])


class Reader:
    """A reader gives parameters in the plan's formats, on its device, for any back end to pack."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, backend: Backend, spans: Sequence[Span]
    ) -> None:
        self.checkpoint, self.plan, self.backend, self.spans = checkpoint, plan, backend, spans
        self.done = 0.0  # the share of the weights

    def read(
        self, parameters: Mapping[str, Parameter]
    ) -> Iterator[tuple[str, Parameter, list[Weight]]]:
        """A parameter has several parts if the checkpoint holds its rows in several formats."""

        def prefix_of(name: str) -> str:
            return f"layers.{name.split('.')[1]}." if name.startswith("layers.") else ""

        total, calibration = sum(each.size for each in parameters.values()), self._calibration()
        for prefix, names in groupby(parameters, prefix_of):
            stage = {name.removeprefix(prefix): parameters[name] for name in names}
            balanced, importance = {}, {}
            if calibration and prefix:
                balanced = {n: self._floats(each).to(self.plan.device) for n, each in stage.items()}
                importance = calibration.balance(balanced)
            for name, each in stage.items():
                parts = [balanced.pop(name)] if balanced else self._parts(each)
                parts = [self._quantized(part, each, importance.get(name)) for part in parts]
                yield prefix + name, each, parts
                self.done += each.size / total
            hardware.return_freed_memory()
        self.checkpoint.files.close()

    def _calibration(self) -> Calibration | None:
        if not self.spans:
            return None
        plan = self.plan
        (table,) = self._stored(plan.architecture.parameters()["embedding"])
        tokens = [token for span in self.spans for token in span.tokens]
        rows = {token: table.floats(token, token + 1) for token in set(tokens)}
        embedded = torch.cat([rows[token] for token in tokens])
        embedded = embedded.to(plan.device, plan.activation_dtype)
        # The native kernels give the same bits on any number of cores, and so the same weights.
        backend = self.backend if plan.is_native else TorchBackend(plan.device, plan.dtype)
        return Calibration(plan.architecture, backend, self.spans, embedded)

    def _stored(self, parameter: Parameter) -> list[Stored]:
        return [self.checkpoint.tensors[name] for name in parameter.tensors]

    def _parts(self, parameter: Parameter) -> list[Weight]:
        stored = self._stored(parameter)
        if parameter.kind in ("vector", "router", "transposed_embedding") or not any(
            e.is_quantized for e in stored
        ):
            return [self._floats(parameter)]
        return [_joined(list(run)) for _, run in groupby(stored, lambda each: each.format)]

    def _floats(self, parameter: Parameter) -> Tensor:
        """Stack its tensors by rows, in their own type if they have one."""
        stored, plan = self._stored(parameter), self.plan
        dtypes = {FLOAT_TYPES.get(each.format, torch.bfloat16) for each in stored}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if parameter.kind == "embedding":
            dtype = min(dtype, plan.dtype, key=lambda each: each.itemsize)
        dtype = {"vector": plan.activation_dtype, "router": torch.float32}.get(
            parameter.kind, dtype
        )
        pieces = (widen(piece, dtype) for each in stored for piece in each.pieces())
        floats = join_rows(pieces, sum(each.rows for each in stored))
        assert isinstance(floats, Tensor)
        return floats.T.contiguous() if parameter.kind == "transposed_embedding" else floats

    def _quantized(self, weight: Weight, parameter: Parameter, importance: Tensor | None) -> Weight:
        plan, kind = self.plan, parameter.kind
        if kind == "embedding" or not isinstance(weight, Tensor):
            return weight.to("cpu" if kind == "embedding" and plan.lean else plan.device)
        # A matrix that is quantized only in part has floats that stay so.
        format_ = plan.format_of(
            kind, next(iter(parameter.tensors)) * (kind == "transposed_embedding")
        )
        return self.backend.quantize(weight, format_, importance)


def _joined(stored: list[Stored]) -> Weight:
    pieces = (piece for each in stored for piece in each.pieces())
    return join_rows(pieces, sum(each.rows for each in stored))
