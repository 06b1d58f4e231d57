"""A runner makes one forward pass over a list of spans, samples, and copies to the host once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor

from model.backends.base import Row, Sampler
from model.backends.torch.sampler import TorchSampler
from model.batch import Batch, Description, Padding
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.networks.gemma import Gemma
from model.runtime import hardware
from model.runtime.graphs import Capture, Graphs, Limits, Output
from model.runtime.logits import adjust, ranked
from model.spans import SAMPLED_FIELDS, Prediction, Span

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
        banned: Sequence[int],
        softcap: float = 0.0,
    ) -> None:
        self.device, self.heartbeat = device, heartbeat
        self._rows_at_once = max(1, LOGITS_AT_ONCE // vocab_size)
        self._sample = self._sample_adjusted = sampler
        self._banned, self._softcap = list(banned), softcap
        if softcap:
            self._sample_adjusted = TorchSampler(banned, device, math.inf)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """Give each span's predictions, one for each wanted row. A failed call can be repeated."""
        rankings: dict[int, dict[str, Any]] = {}  # by row, for the spans that want logprobs
        try:
            sampled = self._predict(spans, rankings).tolist()
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        found = [Prediction.of(*row) for row in sampled]
        for row, ranking in rankings.items():
            found[row] = found[row]._replace(**ranking)
        predictions = iter(found)
        return [list(islice(predictions, len(span.wanted))) for span in spans]

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Give [wanted rows, vocabulary], for checks and measurements."""
        return self.head(self.forward(spans).hidden[: sum(len(span.wanted) for span in spans)])

    def check_device(self) -> None:
        hardware.check_device(self.device)

    def _predict(self, spans: Sequence[Span], rankings: dict[int, dict[str, Any]]) -> Tensor:
        output, parts = self.forward(spans), []
        if output.sampled is not None and not any(map(_is_apart, spans)):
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
            count, predictions = len(own) if span and span.guide else self._rows_at_once, []
            for first in own[::count]:
                part = slice(first, min(own.stop, first + count))
                logits, logprobs = self._logits(output.hidden, part, span), None
                if span and span.top_logprobs is not None:  # the model's own, before any change
                    logprobs = self._capped(logits).log_softmax(-1)
                    logprobs[:, self._banned] = -math.inf
                predictions.append(
                    self._draw(logits, rows[part], span, first - own.start, output, part)
                )
                if span and logprobs is not None:
                    found = ranked(logprobs, predictions[-1][:, 0], span.top_logprobs or 0)
                    rankings.update(enumerate(found, first))
                self.heartbeat()
            parts += predictions * (2 if span and span.cfg_scale else 1)  # a twin gets the same
        return torch.cat(parts)

    def _draw(
        self,
        logits: Tensor,
        rows: Sequence[Row],
        span: Span | None,
        first: int,
        output: Output,
        part: slice,
    ) -> Tensor:
        """Sample a span's wanted rows from its `first` on, which are that `part` of the output."""
        if output.sampled is not None and span and not span.needs_own_sampling:
            return output.sampled[part]  # so that asking for logprobs changes no token
        sample, dtype = self._sample, logits.dtype
        if span and span.adjustment:
            logits = adjust(self._capped(logits), span.adjustment, first)
            sample = self._sample_adjusted
        predictions = sample(logits, rows, span.guide if span else None)
        self._sampled(logits.to(dtype) if self._softcap else logits, output, part)
        return predictions

    def _capped(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return (logits / self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def _logits(self, hidden: Tensor, part: slice, span: Span | None) -> Tensor:
        if not span or not span.cfg_scale:
            return self.head(hidden[part])
        twins = hidden[len(span.wanted) :][part]
        own, other = self.head(torch.cat([hidden[part], twins])).float().chunk(2)
        return other + (span.cfg_scale + 1) * (own - other)

    def _sampled(self, logits: Tensor, output: Output, part: slice) -> None:
        """A subclass may use what the sampler has left of those wanted rows' logits."""

    def forward(self, spans: Sequence[Span]) -> Output:
        raise NotImplementedError

    def head(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


def _is_apart(span: Span) -> bool:
    return span.needs_own_sampling or span.top_logprobs is not None


def _runs(spans: Sequence[Span]) -> Iterator[tuple[range, Span | None]]:
    """Give the wanted rows of each span that is sampled apart, and the runs of rows between."""
    first = stop = 0
    for span in spans:
        if _is_apart(span) and stop >= first:  # a twin's rows are those of the span before it
            if stop > first:
                yield range(first, stop), None
            yield range(stop, stop + len(span.wanted)), span
            first = stop + len(span.wanted) * (2 if span.cfg_scale else 1)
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
        super().__init__(
            network.device,
            size,
            network.backend.sampler(banned, softcap),
            heartbeat,
            banned,
            softcap,
        )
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
        sampled = hidden.new_empty(len(hidden), SAMPLED_FIELDS, dtype=torch.float32)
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
