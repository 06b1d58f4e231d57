"""A runner makes one forward pass over a list of spans, samples, and copies to the host once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest

import torch
from torch import Tensor

from model.backends.base import Row, Sampler
from model.batch import Batch, Description, Padding
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.networks.gemma import Gemma
from model.runtime import hardware
from model.runtime.graphs import Capture, Graphs, Limits, Output
from model.spans import Prediction, Span

LOGITS_AT_ONCE = 2**23  # bounds the memory of the head's output, whatever the batch
BYTES_FOR_A_LOGIT = 32  # in torch's sampler, with its noise and its sorted copy for top_p


class Runner:
    """A runner turns spans into predictions. A subclass gives `forward` and `head`."""

    def __init__(
        self,
        device: torch.device,
        vocab_size: int,
        sampler: Sampler,
        heartbeat: Callable[[], None],
    ) -> None:
        self.device, self.heartbeat = device, heartbeat
        self._rows_at_once = max(1, LOGITS_AT_ONCE // vocab_size)
        self._sample = sampler

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """Give each span's predictions, one for each wanted row. A failed call can be repeated."""
        try:
            sampled = self._predict(spans).tolist()
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        predictions = (Prediction.of(*row) for row in sampled)
        return [list(islice(predictions, len(span.wanted))) for span in spans]

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Give [wanted rows, vocabulary], for checks and measurements."""
        return self.head(self.forward(spans).hidden[: sum(len(span.wanted) for span in spans)])

    def check_device(self) -> None:
        hardware.check_device(self.device)

    def _predict(self, spans: Sequence[Span]) -> Tensor:
        output, parts = self.forward(spans), []
        if output.sampled is not None and not any(span.guide or span.contrast for span in spans):
            return output.sampled[: sum(len(span.wanted) for span in spans)]
        rows = [
            Row(span.sampling, at, span.step, target)
            for span in spans
            for at, target in zip_longest(span.wanted, span.targets)
        ]
        for own, span in _runs(spans):
            if output.sampled is not None and not span:
                parts.append(output.sampled[own.start : own.stop])
                continue
            guide, predictions = span.guide if span else None, []
            count = len(own) if guide else self._rows_at_once
            for first in own[::count]:
                part = slice(first, min(own.stop, first + count))
                logits = self._logits(output.hidden, part, span)
                predictions.append(self._sample(logits, rows[part], guide))
                self._sampled(logits, output, part)
                self.heartbeat()
            parts += predictions * (2 if span and span.contrast else 1)  # a twin gets the same
        return torch.cat(parts)

    def _logits(self, hidden: Tensor, part: slice, span: Span | None) -> Tensor:
        if not span or not span.contrast:
            return self.head(hidden[part])
        twins = hidden[len(span.wanted) :][part]
        own, other = self.head(torch.cat([hidden[part], twins])).float().chunk(2)
        return other + (span.contrast + 1) * (own - other)

    def _sampled(self, logits: Tensor, output: Output, part: slice) -> None:
        """A subclass may use what the sampler has left of those wanted rows' logits."""

    def forward(self, spans: Sequence[Span]) -> Output:
        raise NotImplementedError

    def head(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


def _runs(spans: Sequence[Span]) -> Iterator[tuple[range, Span | None]]:
    """Give the wanted rows of each span with a guide or a twin, and the runs of rows between."""
    first = stop = 0
    for span in spans:
        if span.guide or span.contrast:
            if stop > first:
                yield range(first, stop), None
            yield range(stop, stop + len(span.wanted)), span
            first = stop + len(span.wanted) * (2 if span.contrast else 1)
        stop += len(span.wanted)
    if stop > first:
        yield range(first, stop), None


class DecoderRunner(Runner):
    """This runner has one of our networks, its K/V cache, and any graphs of its steps."""

    def __init__(
        self,
        network: Decoder,
        cache: KVCache,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        size, softcap = network.architecture.vocab_size, network.architecture.softcap
        super().__init__(network.device, size, network.backend.sampler(banned, softcap), heartbeat)
        self.network, self.cache, self.graphs = network, cache, Graphs()
        self._sample_batch = network.backend.batch_sampler(banned, size, softcap)

    @torch.inference_mode()
    def capture_graphs(
        self, step_shapes: Mapping[int, int], limits: Limits, capture: Capture[Output]
    ) -> None:
        self.graphs.capture(self, step_shapes, limits, capture)

    @torch.inference_mode()
    def store_context(self, spans: Sequence[Span], target: KVCache, pages: Sequence[int]) -> None:
        """Give a DFlash drafter the K/V of `spans`, from the outputs in those pages of `target`."""
        assert isinstance(self.network, DFlash)
        outputs = target.read_outputs(torch.tensor(pages).to(self.device, non_blocking=True))
        self.network.store_context(outputs, self.describe(spans).on(self.device), self.cache)
        self.heartbeat()

    def forward(self, spans: Sequence[Span]) -> Output:
        if graph := self.graphs.find(spans):
            return graph.run(spans)
        return self.compute(self.describe(spans).on(self.device))

    def head(self, hidden: Tensor) -> Tensor:
        return self.network.head(hidden)

    def describe(self, spans: Sequence[Span], padding: Padding | None = None) -> Description:
        embedding = self.network.embedding
        embed = embedding.look_up if embedding.is_on_host else None
        return Description(spans, self.cache.shape, padding, bool(self._sample_batch), embed)

    def compute(self, batch: Batch) -> Output:
        hidden = self.network(batch, self.cache, self.heartbeat)
        writes = batch.conditioning().writes if self.cache.shape.has_soft else None
        if not self._sample_batch:
            return Output(hidden, None, writes)
        sampled = hidden.new_empty(len(hidden), len(Prediction._fields), dtype=torch.float32)
        output = Output(hidden, sampled, writes)
        # This sampler makes no copies of the logits, so the same memory holds many more rows.
        count = self._rows_at_once * BYTES_FOR_A_LOGIT // hidden.element_size()
        for first in range(0, len(hidden), count):
            part = slice(first, first + count)
            logits = self.head(hidden if len(hidden) <= count else hidden[part])
            self._sample_batch(logits, batch, first, sampled)
            self._sampled(logits, output, part)
            del logits  # before the next are made
        return output

    def _sampled(self, logits: Tensor, output: Output, part: slice) -> None:
        if isinstance(self.network, Gemma) and output.writes is not None:
            self.network.remember(logits, output.writes[part], self.cache)
