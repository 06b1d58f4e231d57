"""One forward call over a list of spans: run, reduce, and copy to the host once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice, zip_longest

import numpy as np
import torch
from torch import Tensor

from model import graphs, hardware
from model.features import Features
from model.reducer import Reducer, Row
from model.spans import Guide, Prediction, Span
from model.transformer import Batch, Transformer

_LOGITS_AT_ONCE = 2**23  # bounds the memory of the head's output, whatever the batch


class Runner:
    """From spans to predictions. A subclass gives the model."""

    def __init__(
        self,
        device: torch.device,
        vocab_size: int,
        banned: Sequence[int],
        heartbeat: Callable[[], None],
    ) -> None:
        self.device, self._heartbeat = device, heartbeat
        self._rows_at_once = max(1, _LOGITS_AT_ONCE // vocab_size)
        self._reduce = Reducer(banned, device)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """For each span, a prediction for each wanted row. A failed call can be repeated."""
        try:
            reduced = self._predict(spans).tolist()
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        predictions = (Prediction(int(token), *measures) for token, *measures in reduced)
        return [list(islice(predictions, len(span.wanted))) for span in spans]

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """[wanted rows, vocabulary], for checks and measurements."""
        return self._head(self._hidden(spans))

    def check_device(self) -> None:
        """Raises if an earlier error has left the device unusable."""
        torch.ones(1, device=self.device).sum().item()

    def _predict(self, spans: Sequence[Span]) -> Tensor:
        hidden, reduced = self._hidden(spans), []
        rows = [
            Row(span.sampling, at, span.step, target)
            for span in spans
            for at, target in zip_longest(span.wanted, span.targets)
        ]
        for part, guide in self._parts(spans):
            reduced.append(self._reduce(self._head(hidden[part]), rows[part], guide))
            self._heartbeat()
        return torch.cat(reduced)

    def _parts(self, spans: Sequence[Span]) -> Iterator[tuple[slice, Guide | None]]:
        """The wanted rows in runs. A guided span is one by itself."""
        start = 0
        for is_guided, group in groupby(spans, lambda span: span.guide is not None):
            for members in ([span] for span in group) if is_guided else [list(group)]:
                stop = start + sum(len(span.wanted) for span in members)
                size = stop - start if is_guided else self._rows_at_once
                for first in range(start, stop, size):
                    yield slice(first, min(stop, first + size)), members[0].guide
                start = stop

    def _hidden(self, spans: Sequence[Span]) -> Tensor:
        raise NotImplementedError

    def _head(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class DecoderRunner(Runner):
    """Our transformer, with its K/V pool."""

    def __init__(
        self,
        model: Transformer,
        cache_tokens: int,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
        capture: graphs.Capture | None = None,
        step_shapes: Mapping[int, int] | None = None,
        taps: Sequence[int] = (),
    ) -> None:
        """`step_shapes` has the most spans for each number of rows that a usual step can have."""
        shape, weight = model.architecture, model.norm.weight
        super().__init__(weight.device, shape.vocab_size, banned, heartbeat)
        self.model = model
        slots = cache_tokens + (graphs.SCRATCH_SLOTS if capture else 0)
        self.pool = weight.new_empty(shape.layers, 2 * shape.kv_heads, slots, shape.head_size)
        self.features = Features(taps, self.pool, shape.width)
        # A whole set of buffers and graphs for each draft length, so a change builds nothing.
        self.states: list[graphs.StepGraphs] = []
        for rows, spans in sorted((step_shapes or {graphs.MOST_ROWS: graphs.MOST_SPANS}).items()):
            if capture and rows <= graphs.MOST_ROWS:
                self.states.append(graphs.StepGraphs(rows, spans))
                with torch.inference_mode():
                    self.states[-1].build(model, self.pool, self.features, capture, self._eager)

    @torch.inference_mode()
    def copy_slots(self, source: range, target: range) -> None:
        """They may overlap."""
        for layer in (*self.pool, self.features.values):
            layer[:, target.start : target.stop] = layer[:, source.start : source.stop].clone()

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.head(hidden)

    def _hidden(self, spans: Sequence[Span]) -> Tensor:
        if not self.states:
            return self._eager(spans)
        sizes = (len(span.tokens) for span in spans)
        rows = max((size for size in sizes if size <= self.states[-1].rows), default=0)
        state = next(state for state in self.states if state.rows >= rows)
        by_index: dict[int, Tensor] = {}
        for step, indices in state.group(spans):
            members = [spans[index] for index in indices]
            hidden = step.run(members) if step else self._eager(members)
            parts = hidden.split([len(span.wanted) for span in members])
            by_index.update(zip(indices, parts, strict=True))
        return torch.cat([by_index[index] for index in range(len(spans))])

    def _eager(self, spans: Sequence[Span]) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in spans:
            offset = len(tokens) - span.start
            wanted += [offset + position for position in span.wanted]
            positions += range(span.start, span.stop)
            tokens += span.tokens
        indices = torch.from_numpy(np.array(tokens + positions + wanted, dtype=np.int64))
        parts = indices.to(self.device, non_blocking=True).tensor_split(
            [len(tokens), 2 * len(tokens)]
        )
        attend = self.model.kernels.attention(spans, self.pool)
        tap = self._tap(spans) if self.features.taps else None
        return self.model(Batch(parts[0], parts[1], parts[2], attend, tap), self._heartbeat)

    def _tap(self, spans: Sequence[Span]) -> Callable[[int, Tensor], None]:
        slots: list[int] = []  # -1 for a row that is not kept
        for span in spans:
            kept = span.slots if span.keep else None
            slots += kept[span.start : span.stop] if kept else [-1] * len(span.tokens)
        stores = torch.from_numpy(np.array(slots, dtype=np.int64)).to(self.device)
        if -1 not in slots:
            return self.features.writer(stores)
        return self.features.writer(stores[stores >= 0], stores >= 0)
