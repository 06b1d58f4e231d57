"""A runner makes one forward pass over a list of spans, samples, and copies to the host once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice, zip_longest

import torch
from torch import Tensor

from model.backends.base import Row, Sampler
from model.batch import Batch, Description, Padding
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import hardware
from model.runtime.graphs import Capture, Graphs, Limits, Output
from model.spans import Guide, Prediction, Span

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
        predictions = (Prediction(int(token), *measures) for token, *measures in sampled)
        return [list(islice(predictions, len(span.wanted))) for span in spans]

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Give [wanted rows, vocabulary], for checks and measurements."""
        return self.head(self.forward(spans).hidden[: sum(len(span.wanted) for span in spans)])

    def check_device(self) -> None:
        hardware.check_device(self.device)

    def _predict(self, spans: Sequence[Span]) -> Tensor:
        (hidden, sampled), parts = self.forward(spans), []
        if sampled is not None and not any(span.guide for span in spans):
            return sampled[: sum(len(span.wanted) for span in spans)]
        rows = [
            Row(span.sampling, at, span.step, target)
            for span in spans
            for at, target in zip_longest(span.wanted, span.targets)
        ]
        for part, guide in self._parts(spans):
            if sampled is not None and not guide:
                parts.append(sampled[part])
            else:
                parts.append(self._sample(self.head(hidden[part]), rows[part], guide))
            self.heartbeat()
        return torch.cat(parts)

    def _parts(self, spans: Sequence[Span]) -> Iterator[tuple[slice, Guide | None]]:
        """Cut the wanted rows into parts for the head. A guided span is one part by itself."""
        start = 0
        for is_guided, group in groupby(spans, lambda span: span.guide is not None):
            for members in ([span] for span in group) if is_guided else [list(group)]:
                stop = start + sum(len(span.wanted) for span in members)
                size = stop - start if is_guided else self._rows_at_once
                for first in range(start, stop, size):
                    yield slice(first, min(stop, first + size)), members[0].guide
                start = stop

    def forward(self, spans: Sequence[Span]) -> Output:
        raise NotImplementedError

    def head(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class DecoderRunner(Runner):
    """This runner has one of our networks, its K/V cache, and any graphs of its steps."""

    def __init__(
        self,
        network: Decoder,
        cache: KVCache,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        sampler = network.backend.sampler(banned)
        super().__init__(network.device, network.architecture.vocab_size, sampler, heartbeat)
        self.network, self.cache, self.graphs = network, cache, Graphs()
        self._sample_batch = network.backend.batch_sampler(banned, network.architecture.vocab_size)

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
        return Description(spans, self.cache.capacity, padding, bool(self._sample_batch), embed)

    def compute(self, batch: Batch) -> Output:
        hidden = self.network(batch, self.cache, self.heartbeat)
        if not self._sample_batch:
            return Output(hidden)
        sampled = hidden.new_empty(len(hidden), len(Prediction._fields), dtype=torch.float32)
        # This sampler makes no copies of the logits, so the same memory holds many more rows.
        count = self._rows_at_once * BYTES_FOR_A_LOGIT // hidden.element_size()
        for first in range(0, len(hidden), count):
            rows = hidden if len(hidden) <= count else hidden[first : first + count]
            self._sample_batch(self.head(rows), batch, first, sampled)
        return Output(hidden, sampled)
