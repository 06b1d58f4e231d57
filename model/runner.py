"""One forward call over a list of spans: pack, run, reduce, and copy to the host once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from model import graphs, hardware
from model.reducer import Reducer, Row
from model.spans import Prediction, Span
from model.transformer import Batch, Transformer

_LOGITS_AT_ONCE = 2**23  # bounds the memory of the head's output, whatever the batch


class Runner:
    def __init__(
        self,
        model: Transformer,
        cache_tokens: int,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
        capture: graphs.Capture | None = None,
    ) -> None:
        shape, weight = model.architecture, model.norm.weight
        self.model, self.device = model, weight.device
        slots = cache_tokens + (graphs.SCRATCH_SLOTS if capture else 0)
        self.pool = weight.new_empty(shape.layers, 2 * shape.kv_heads, slots, shape.head_size)
        self._reduce = Reducer(banned, self.device)
        self._heartbeat = heartbeat
        self.graphs = graphs.StepGraphs()
        if capture:
            with torch.inference_mode():
                self.graphs.build(model, self.pool, capture, self._eager)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """For each span, a prediction for each wanted position. A failed call can be repeated."""
        try:
            reduced = self._predict(spans).tolist()
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        predictions = (Prediction(int(token), doubt, entropy) for token, doubt, entropy in reduced)
        return [list(islice(predictions, len(span.wanted))) for span in spans]

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """[wanted positions, vocabulary], for checks and measurements."""
        return self.model.head(self._hidden(spans))

    def check_device(self) -> None:
        """Raises if an earlier error has left the device unusable."""
        torch.ones(1, device=self.device).sum().item()

    def _predict(self, spans: Sequence[Span]) -> Tensor:
        hidden = self._hidden(spans)
        rows = [Row(span.sampling, at, span.step) for span in spans for at in span.wanted]
        chunk, reduced = max(1, _LOGITS_AT_ONCE // self.model.architecture.vocab_size), []
        for first in range(0, len(rows), chunk):
            part = slice(first, first + chunk)
            reduced.append(self._reduce(self.model.head(hidden[part]), rows[part]))
            self._heartbeat()
        return torch.cat(reduced)

    def _hidden(self, spans: Sequence[Span]) -> Tensor:
        if not self.graphs.steps:
            return self._eager(spans)
        by_index: dict[int, Tensor] = {}
        for step, indices in self.graphs.group(spans):
            members = [spans[index] for index in indices]
            hidden = graphs.run_step(step, members) if step else self._eager(members)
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
            positions += range(span.start, span.start + len(span.tokens))
            tokens += span.tokens
        indices = torch.from_numpy(np.array(tokens + positions + wanted, dtype=np.int64))
        parts = indices.to(self.device, non_blocking=True).tensor_split(
            [len(tokens), 2 * len(tokens)]
        )
        attend = self.model.kernels.attention(spans, self.pool)
        return self.model(Batch(parts[0], parts[1], parts[2], attend), self._heartbeat)
