"""Run one pass over a list of spans: forward, LM head, sampling, and one copy to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from model.backends.base import Sampler
from model.backends.torch.adjustments import adjust, capped, guided
from model.batch import Batch, Bucket, Description
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.runtime import hardware
from model.runtime.balancer import ExpertBalancer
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

if TYPE_CHECKING:
    from model.networks.vision import VisionTower

# A host-side sampler makes noised and sorted copies of its logits, so its chunks are kept small.
MAX_HOST_LOGITS = 2**23
BYTES_PER_HOST_LOGIT = 32

# Some wanted positions of a span, and their predictions.
Results = Iterator[tuple[Part, list[Prediction]]]


class Hidden(NamedTuple):
    states: Tensor  # [wanted, width]
    batch: Batch | None = None


class Runner:
    """Turns spans into predictions. Subclasses implement `forward` and `logits_of`."""

    def __init__(
        self, device: torch.device, head: Head, sampler: Sampler, heartbeat: Callable[[], None]
    ) -> None:
        self.device = device
        self.sampler = sampler
        self.heartbeat = heartbeat
        self.chunk_rows = max(1, MAX_HOST_LOGITS // head.vocab_size)
        self.head = head
        self._banned = torch.tensor(head.banned, dtype=torch.long)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]:
        """Return each span's predictions, one per wanted row. A failed call can be retried."""
        predictions: list[list[Prediction]] = [[] for _ in spans]
        try:
            for part, part_predictions in self._step(spans):
                predictions[part.number] += part_predictions
                if part.span.cfg_scale:  # the unconditional span gets the same predictions
                    predictions[part.number + 1] += part_predictions
        except RuntimeError as error:
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error).partition("\n")[0]) from error
            raise
        return predictions

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Return the raw LM head logits [wanted rows, vocabulary], for checks and measurements."""
        return self.logits_of(self.forward(spans).states).clone()

    def check_device(self) -> None:
        hardware.check_device(self.device)

    def forward(self, spans: Sequence[Span]) -> Hidden:
        raise NotImplementedError

    def logits_of(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def save_step_state(self, samples: Samples, batch: Batch | None, chunk: Chunk) -> None:
        """Save the state that the next step needs from these samples."""

    def _step(self, spans: Sequence[Span]) -> Results:
        states, batch = self.forward(spans)
        for chunk in chunks_of(spans, self.chunk_rows):
            logits = self.logits_of(_rows_of(chunk, states))
            # Copy first, because the sampler may overwrite the logits.
            requested = self._requested_logits(logits, chunk.parts)
            samples = self.sampler(logits, batch, chunk)
            self.save_step_state(samples, batch, chunk)
            yield from _read_results(samples.table, chunk.parts, requested)
            del logits, samples  # free them before the next chunk allocates its own
            self.heartbeat()

    def _requested_logits(
        self, logits: Tensor, parts: Sequence[Part]
    ) -> dict[tuple[int, int], Tensor]:
        """Copy the logits that spans request, keyed by (span index, index into `wanted`)."""
        requested = {}
        for span, number, first, stop, row in parts:
            for index in span.with_logits:
                if not first <= index < stop:
                    continue
                logits_row = row + index - first
                if span.cfg_scale:  # the unconditional rows follow
                    row_logits = guided(
                        logits[[logits_row, logits_row + stop - first]], span.cfg_scale
                    )
                else:
                    row_logits = logits[[logits_row]]
                row_logits = capped(row_logits, self.head.softcap).cpu()
                if span.adjustment:
                    row_logits = adjust(row_logits, span.adjustment, index)
                requested[number, index] = row_logits[0].index_fill_(0, self._banned, -math.inf)
        return requested


def _rows_of(chunk: Chunk, states: Tensor) -> Tensor:
    if chunk.stop - chunk.first == len(states):
        return states  # not a slice: the tensor may carry quantized activations for the head
    rows = states[chunk.first : chunk.stop]
    if not (offset := chunk.to_unconditional):
        return rows
    return torch.cat([rows, states[chunk.first + offset : chunk.stop + offset]])


def _read_results(
    table: Tensor, parts: Sequence[Part], logits: Mapping[tuple[int, int], Tensor]
) -> Results:
    fields = table[: fields_in_use(parts)].tolist()
    for part in parts:
        predictions = read_predictions(fields, part)
        for index in part.span.with_logits:
            if (row_logits := logits.get((part.number, index))) is not None:
                offset = index - part.first
                predictions[offset] = predictions[offset]._replace(logits=row_logits.numpy())
        yield part, predictions


class DecoderRunner(Runner):
    """Runs one of our own networks, with its KV cache and any CUDA graphs."""

    def __init__(
        self,
        network: Decoder,
        cache: KVCache,
        banned: Sequence[int] = (),
        heartbeat: Callable[[], None] = lambda: None,
        logit_rows: int = 256,
        tower: VisionTower | None = None,
    ) -> None:
        """`logit_rows` is the most rows that an on-device sampler handles at once."""
        arch = network.architecture
        head = Head(arch.vocab_size, banned, arch.softcap, arch.is_self_conditioning)
        sampler = network.backend.sampler(head, logit_rows)
        super().__init__(network.device, head, sampler, heartbeat)
        self.network = network
        self.cache = cache
        self.tower = tower
        self.graphs = Graphs()
        self._balancer = ExpertBalancer(network.split_experts)
        # All passes share one logits buffer, which constrained decoding can read after a graph
        # replay.
        self._logits: Tensor | None = None
        if sampler.is_on_device:
            self.chunk_rows = logit_rows
            self._logits = network.norm.weight.new_empty(logit_rows, arch.vocab_size)

    @torch.inference_mode()
    def capture_graphs(self, max_rows: int, capture: Capture[Tensor]) -> None:
        self.graphs.capture(self, Bucket(max_rows, self.chunk_rows), capture)

    def describe(self, spans: Sequence[Span], bucket: Bucket | None = None) -> Description:
        embedding = self.network.embedding
        embed = embedding.look_up if embedding.is_on_host else None
        return Description(spans, self.cache.shape, bucket, self.sampler.is_on_device, embed)

    def forward(self, spans: Sequence[Span]) -> Hidden:
        batch = self.describe(spans).on(self.device)
        if self.tower:
            batch.images = [
                (extent.row + image.positions.start - span.start, self.tower(image))
                for span, extent in zip(spans, batch.extents, strict=True)
                for image in span.images
            ]
        return Hidden(self.network(batch, self.cache, self.heartbeat), batch)

    def logits_of(self, states: Tensor) -> Tensor:
        if self._logits is None or len(states) > len(self._logits):
            return self.network.head(states)
        out = self._logits[: len(states)]
        return self.network.backend.matmul_into(self.network.head, states, out)

    def save_step_state(self, samples: Samples, batch: Batch | None, chunk: Chunk) -> None:
        if samples.probabilities is not None and batch:
            rows = slice(chunk.first, chunk.stop)
            self.network.save_step_state(samples.probabilities, rows, batch, self.cache)

    def whole_pass(self, batch: Batch) -> Tensor:
        """Run the network and the sampler, and return the samples table. Graphs capture this."""
        chunk = Chunk(0, len(batch.wanted))
        samples = self.sampler(self.logits_of(self.network(batch, self.cache)), batch, chunk)
        self.save_step_state(samples, batch, chunk)
        return samples.table

    def last_logits(self, rows: slice) -> Tensor:
        """Return the logits of these wanted rows from the most recent pass."""
        assert self._logits is not None
        return self._logits[rows]

    def _step(self, spans: Sequence[Span]) -> Results:
        if (table := self.graphs.replay(spans)) is None:
            yield from super()._step(spans)
        else:
            assert self._logits is not None
            parts = whole_chunk(spans).parts
            yield from _read_results(table, parts, self._requested_logits(self._logits, parts))
        self._balancer.after_pass()
