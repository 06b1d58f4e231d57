"""A runner makes one pass over a list of spans: forward, head, sample, and one copy to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model.backends.base import Sampler
from model.backends.torch.adjustments import adjust, capped, guided
from model.batch import Batch, Bucket, Description
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import hardware
from model.runtime.graphs import Capture, Graphs
from model.sampling import (
    Chunk,
    Head,
    Part,
    Samples,
    chunks_of,
    fields_in_use,
    read_predictions,
    whole_chunk,
)
from model.spans import Prediction, Span

# A sampler on the host makes copies of its logits, with noise and sorted, so it gets few at once.
HOST_LOGITS = 2**23
BYTES_FOR_A_HOST_LOGIT = 32

# Some wanted positions of a span, and their predictions.
Results = Iterator[tuple[Part, list[Prediction]]]


class Hidden(NamedTuple):
    states: Tensor  # [wanted, width]
    batch: Batch | None = None


class Runner:
    """A runner turns spans into predictions. A subclass gives `forward` and `logits_of`."""

    def __init__(
        self, device: torch.device, head: Head, sampler: Sampler, heartbeat: Callable[[], None]
    ) -> None:
        self.device = device
        self.sampler = sampler
        self.heartbeat = heartbeat
        self.chunk_rows = max(1, HOST_LOGITS // head.vocab_size)
        self.head = head
        self._banned = torch.tensor(head.banned, dtype=torch.long)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """Return each span's predictions, one for a wanted row. A failed call can be repeated."""
        predictions: list[list[Prediction]] = [[] for _ in spans]
        try:
            for part, own in self._step(spans):
                predictions[part.number] += own
                if part.span.cfg_scale:  # the unconditional span gets the same
                    predictions[part.number + 1] += own
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        return predictions

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Return the head's own logits [wanted rows, vocabulary], for checks and measurements."""
        return self.logits_of(self.forward(spans).states).clone()

    def check_device(self) -> None:
        hardware.check_device(self.device)

    def forward(self, spans: Sequence[Span]) -> Hidden:
        raise NotImplementedError

    def logits_of(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def remember(self, samples: Samples, batch: Batch | None, chunk: Chunk) -> None:
        """Keep what the next step needs of this one's samples."""

    def _step(self, spans: Sequence[Span]) -> Results:
        states, batch = self.forward(spans)
        for chunk in chunks_of(spans, self.chunk_rows):
            logits = self.logits_of(_rows_of(chunk, states))
            kept = self._asked_for(logits, chunk.parts)  # before the sampler consumes them
            samples = self.sampler(logits, batch, chunk)
            self.remember(samples, batch, chunk)
            yield from _read(samples.table, chunk.parts, kept)
            del logits, samples  # before the next are made
            self.heartbeat()

    def _asked_for(self, logits: Tensor, parts: Sequence[Part]) -> dict[int, Tensor]:
        """Copy out the rows of logits that spans have asked for, by the number of the span."""
        kept = {}
        for span, number, first, stop, row in parts:
            if span.logits_row is None or not first <= span.logits_row < stop:
                continue
            index = row + span.logits_row - first
            if span.cfg_scale:  # the unconditional rows follow
                own = guided(logits[[index, index + stop - first]], span.cfg_scale)
            else:
                own = logits[[index]]
            own = capped(own, self.head.softcap).cpu()
            if span.adjustment:
                own = adjust(own, span.adjustment, span.logits_row)
            kept[number] = own[0].index_fill_(0, self._banned, -math.inf)
        return kept


def _rows_of(chunk: Chunk, states: Tensor) -> Tensor:
    if chunk.stop - chunk.first == len(states):
        return states  # the same tensor, which may carry its rounding for the head
    own = states[chunk.first : chunk.stop]
    if not (offset := chunk.to_unconditional):
        return own
    return torch.cat([own, states[chunk.first + offset : chunk.stop + offset]])


def _read(table: Tensor, parts: Sequence[Part], logits: Mapping[int, Tensor]) -> Results:
    fields = table[: fields_in_use(parts)].tolist()
    for part in parts:
        predictions = read_predictions(fields, part)
        if part.number in logits:
            assert part.span.logits_row is not None
            index = part.span.logits_row - part.first
            predictions[index] = predictions[index]._replace(logits=logits[part.number].numpy())
        yield part, predictions


class DecoderRunner(Runner):
    """This runner has one of our networks, its K/V cache, and any graphs of its passes."""

    def __init__(
        self,
        network: Decoder,
        cache: KVCache,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
        logit_rows: int = 256,
    ) -> None:
        """A sampler on the device takes up to `logit_rows` at once."""
        shape = network.architecture
        head = Head(shape.vocab_size, banned, shape.softcap, shape.conditions_itself)
        sampler = network.backend.sampler(head, logit_rows)
        super().__init__(network.device, head, sampler, heartbeat)
        self.network = network
        self.cache = cache
        self.graphs = Graphs()
        # All passes share one buffer for their logits, which a constraint can read after a graph.
        self._logits: Tensor | None = None
        if sampler.is_on_device:
            self.chunk_rows = logit_rows
            self._logits = network.norm.weight.new_empty(logit_rows, shape.vocab_size)

    @torch.inference_mode()
    def capture_graphs(self, most_rows: int, capture: Capture[Tensor]) -> None:
        self.graphs.capture(self, Bucket(most_rows, self.chunk_rows), capture)

    @torch.inference_mode()
    def store_context(self, spans: Sequence[Span], target: KVCache, pages: Sequence[int]) -> None:
        """Give a DFlash drafter the K/V of `spans`, from the outputs in those pages of `target`."""
        assert isinstance(self.network, DFlash)
        outputs = target.read_outputs(torch.tensor(pages).to(self.device, non_blocking=True))
        self.network.store_context(outputs, self.describe(spans).on(self.device), self.cache)
        self.heartbeat()

    def describe(self, spans: Sequence[Span], bucket: Bucket | None = None) -> Description:
        embedding = self.network.embedding
        embed = embedding.look_up if embedding.is_on_host else None
        return Description(spans, self.cache.shape, bucket, self.sampler.is_on_device, embed)

    def forward(self, spans: Sequence[Span]) -> Hidden:
        batch = self.describe(spans).on(self.device)
        return Hidden(self.network(batch, self.cache, self.heartbeat), batch)

    def logits_of(self, states: Tensor) -> Tensor:
        if self._logits is None or len(states) > len(self._logits):
            return self.network.head(states)
        out = self._logits[: len(states)]
        return self.network.backend.matmul_into(self.network.head, states, out)

    def remember(self, samples: Samples, batch: Batch | None, chunk: Chunk) -> None:
        if samples.probabilities is not None and batch:
            rows = slice(chunk.first, chunk.stop)
            self.network.remember(samples.probabilities, rows, batch, self.cache)

    def whole_pass(self, batch: Batch) -> Tensor:
        """Return the table of samples for all wanted rows. This is what a graph holds."""
        chunk = Chunk(0, len(batch.wanted))
        samples = self.sampler(self.logits_of(self.network(batch, self.cache)), batch, chunk)
        self.remember(samples, batch, chunk)
        return samples.table

    def last_logits(self, rows: slice) -> Tensor:
        """Return those wanted rows of the logits that the last graph has left."""
        assert self._logits is not None
        return self._logits[rows]

    def _step(self, spans: Sequence[Span]) -> Results:
        if (table := self.graphs.replay(spans)) is None:
            yield from super()._step(spans)
            return
        assert self._logits is not None
        parts = whole_chunk(spans).parts
        yield from _read(table, parts, self._asked_for(self._logits, parts))
