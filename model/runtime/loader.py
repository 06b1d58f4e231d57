"""Stream a checkpoint's weights to a back end, one layer at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
from model.quant.weights import Weight, dequantize, join_rows
from model.runtime import hardware
from model.runtime.calibration import Calibration
from model.runtime.plan import Plan
from model.spans import Span

_MIN_WEIGHTS_FOR_PROGRESS = 10**8  # smaller models load without progress reports
_READERS = 2
# Freed memory goes back to the system only this often, since touching it again is slow.
_WEIGHTS_PER_RETURN = 4 * 10**8


def load_weights(
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    report: Callable[[str], None] = lambda _: None,
    calibration_spans: Sequence[Span] = (),
) -> Weights:
    """Load, quantize and pack all weights. `calibration_spans` turns on int4 calibration."""
    weights = dict[str, Any]()
    total = plan.architecture.sizes.total()
    reported_tenths = -1
    reader = WeightReader(checkpoint, plan, backend, calibration_spans)
    for name, parameter, parts in reader.read(plan.parameters):
        tenths = min(9, int(10 * reader.done))
        if total > _MIN_WEIGHTS_FOR_PROGRESS and tenths > reported_tenths:
            reported_tenths = tenths
            report(f"loading weights: {10 * tenths}%")
        weights[name] = _packed(parts, parameter.kind, plan, backend)
        parts.clear()  # free the unpacked weights before reading the next ones
    if plan.shares_embedding:
        weights["embedding"] = Embedding(weights["head"].rows, plan.activation_dtype)
    if plan.transposes_head:
        weights["transposed_embedding"] = weights["head"].transposed
    return weights


def _packed(parts: list[Weight], kind: Kind, plan: Plan, backend: Backend) -> Any:
    if kind in ("vector", "router"):
        return parts[0]
    if kind == "embedding":
        table = parts[0]
        # For a few rows, index_select is far faster than indexing.
        rows = partial(table.index_select, 0) if isinstance(table, Tensor) else table.__getitem__
        return Embedding(rows, plan.activation_dtype, is_on_host=plan.lean)
    if kind == "head" and plan.shares_embedding:
        return backend.table(parts[0])
    if kind == "experts" and plan.architecture.experts:
        return backend.stack(parts[0], plan.architecture.experts.count, plan.offloaded_experts)
    linears = [backend.linear(part) for part in parts]
    if len(linears) == 1:
        return linears[0]
    return JoinedLinear(backend, linears, [len(part) for part in parts])


class WeightReader:
    """Reads parameters in the plan's formats onto its device, ready for a back end to pack."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, backend: Backend, spans: Sequence[Span]
    ) -> None:
        self.checkpoint = checkpoint
        self.plan = plan
        self.backend = backend
        self.spans = spans
        self.done = 0.0  # the fraction of the weights read so far

    def read(
        self, parameters: Mapping[str, Parameter]
    ) -> Iterator[tuple[str, Parameter, list[Weight]]]:
        """Yield the name, description and weights of each parameter.

        The weights come in several parts if the checkpoint stores their rows in several formats.
        """

        def prefix_of(name: str) -> str:
            return f"layers.{name.split('.')[1]}." if name.startswith("layers.") else ""

        total = sum(parameter.size for parameter in parameters.values())
        unreturned = 0
        calibration = self._calibration()
        # Calibration reads a whole layer at once, as floats.
        plain = [p for name, p in parameters.items() if not (calibration and prefix_of(name))]
        upcoming = read_ahead(self._parts, plain)
        for prefix, names in groupby(parameters, prefix_of):
            stage = {name.removeprefix(prefix): parameters[name] for name in names}
            balanced = {}
            importance = {}
            if calibration and prefix:
                balanced = {
                    n: self._floats(parameter).to(self.plan.device)
                    for n, parameter in stage.items()
                }
                importance = calibration.balance(balanced)
            for name, parameter in stage.items():
                parts = [balanced.pop(name)] if balanced else next(upcoming)
                parts = [self._quantized(part, parameter, importance.get(name)) for part in parts]
                yield prefix + name, parameter, parts
                self.done += parameter.size / total
                unreturned += parameter.size
            if unreturned > _WEIGHTS_PER_RETURN:
                hardware.return_freed_memory()
                unreturned = 0
        upcoming.close()
        hardware.return_freed_memory()
        torch.set_num_threads(torch.get_num_threads())  # or new threads would get a reader's share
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
        # The native kernels are bitwise identical for any core count, so the weights are too.
        backend = self.backend if plan.is_native else TorchBackend(plan.device, plan.dtype)
        return Calibration(plan.architecture, backend, self.spans, embedded)

    def _stored(self, parameter: Parameter) -> list[Stored]:
        return [self.checkpoint.tensors[name] for name in parameter.tensors]

    def _parts(self, parameter: Parameter) -> list[Weight]:
        stored = self._stored(parameter)
        needs_floats = parameter.kind in ("vector", "router", "transposed_embedding")
        if needs_floats or not any(tensor.is_quantized for tensor in stored):
            return [self._floats(parameter)]
        return [_joined(list(run)) for _, run in groupby(stored, lambda tensor: tensor.format)]

    def _floats(self, parameter: Parameter) -> Tensor:
        """Concatenate a parameter's tensors by rows, in their stored dtype if they share one."""
        stored = self._stored(parameter)
        plan = self.plan
        dtypes = {FLOAT_TYPES.get(tensor.format, torch.bfloat16) for tensor in stored}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if parameter.kind == "embedding":
            dtype = min(dtype, plan.dtype, key=lambda option: option.itemsize)
        elif parameter.kind == "vector":
            dtype = plan.activation_dtype
        elif parameter.kind == "router":
            dtype = torch.float32
        pieces = (dequantize(piece, dtype) for tensor in stored for piece in tensor.pieces())
        floats = join_rows(pieces, sum(tensor.rows for tensor in stored))
        assert isinstance(floats, Tensor)
        return floats.T.contiguous() if parameter.kind == "transposed_embedding" else floats

    def _quantized(self, weight: Weight, parameter: Parameter, importance: Tensor | None) -> Weight:
        plan = self.plan
        kind = parameter.kind
        if kind == "embedding" or not isinstance(weight, Tensor):
            return weight.to("cpu" if kind == "embedding" and plan.lean else plan.device)
        if kind == "transposed_embedding":
            format_ = plan.format_of(kind, next(iter(parameter.tensors)))
        else:
            # No tensor name is passed, so the float parts of a partly quantized matrix stay floats.
            format_ = plan.format_of(kind)
        return self.backend.quantize(weight, format_, importance)


def read_ahead(
    read: Callable[[Parameter], list[Weight]], parameters: Iterable[Parameter]
) -> Generator[list[Weight], None, None]:
    """Yield each parameter's weights. Threads read the next ones while the caller packs."""
    # torch's setting is per thread. The readers share the cores, and do not each take them all.
    share = max(1, torch.get_num_threads() // _READERS)
    with ThreadPoolExecutor(_READERS, initializer=_use_threads, initargs=(share,)) as pool:
        reading: deque[Future[list[Weight]]] = deque()
        for parameter in parameters:
            reading.append(pool.submit(read, parameter))
            if len(reading) > _READERS:
                yield reading.popleft().result()
        while reading:
            yield reading.popleft().result()


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # torch's first use in a thread would overwrite the setting
    torch.set_num_threads(count)


def _joined(stored: list[Stored]) -> Weight:
    pieces = (piece for tensor in stored for piece in tensor.pieces())
    return join_rows(pieces, sum(tensor.rows for tensor in stored))
