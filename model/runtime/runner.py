"""A runner makes one forward pass over a list of spans, samples, and copies to the host once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice, zip_longest

import torch
from torch import Tensor

from model.backends.base import Row, Sampler
from model.batch import Batch, Description
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import hardware
from model.runtime.graphs import Capture, Graphs, Limits
from model.spans import Guide, Prediction, Span

LOGITS_AT_ONCE = 2**23  # bounds the memory of the head's output, whatever the batch


class Runner:
    """A runner turns spans into predictions. A subclass gives `hidden` and `head`."""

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
        return self.head(self.hidden(spans))

    def check_device(self) -> None:
        """Raise if an earlier error has left the device unusable."""
        torch.ones(1, device=self.device).sum().item()

    def _predict(self, spans: Sequence[Span]) -> Tensor:
        hidden, sampled = self.hidden(spans), []
        rows = [
            Row(span.sampling, at, span.step, target)
            for span in spans
            for at, target in zip_longest(span.wanted, span.targets)
        ]
        for part, guide in self._parts(spans):
            sampled.append(self._sample(self.head(hidden[part]), rows[part], guide))
            self.heartbeat()
        return torch.cat(sampled)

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

    def hidden(self, spans: Sequence[Span]) -> Tensor:
        """Give the final hidden states of the wanted rows, as [wanted, width]."""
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

    @torch.inference_mode()
    def capture_graphs(
        self, step_shapes: Mapping[int, int], limits: Limits, capture: Capture
    ) -> None:
        self.graphs.capture(self.network, self.cache, step_shapes, limits, capture, self._eager)

    @torch.inference_mode()
    def store_context(self, spans: Sequence[Span], target: KVCache, pages: Sequence[int]) -> None:
        """Give a DFlash drafter the K/V of `spans`, from the outputs in those pages of `target`."""
        assert isinstance(self.network, DFlash)
        outputs = target.read_outputs(torch.tensor(pages).to(self.device, non_blocking=True))
        self.network.store_context(outputs, self._batch(spans), self.cache)
        self.heartbeat()

    def head(self, hidden: Tensor) -> Tensor:
        return self.network.head(hidden)

    def hidden(self, spans: Sequence[Span]) -> Tensor:
        if not self.graphs.by_shape:
            return self._eager(spans)
        by_index: dict[int, Tensor] = {}
        for graph, indices in self.graphs.group(spans):
            members = [spans[index] for index in indices]
            hidden = graph.run(members) if graph else self._eager(members)
            parts = hidden.split([len(span.wanted) for span in members])
            by_index.update(zip(indices, parts, strict=True))
        return torch.cat([by_index[index] for index in range(len(spans))])

    def _eager(self, spans: Sequence[Span]) -> Tensor:
        return self.network(self._batch(spans), self.cache, self.heartbeat)

    def _batch(self, spans: Sequence[Span]) -> Batch:
        description = Description(spans, self.cache.capacity)
        batch = description.batch(description.values.to(self.device, non_blocking=True))
        if (embedded := self.network.embedding.look_up_on_host(description.tokens)) is not None:
            batch.embedded = embedded.to(self.device, non_blocking=True)
        return batch
