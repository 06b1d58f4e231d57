"""The inputs and outputs of a sampler, shared by all back ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from torch import Tensor

from model.spans import Prediction, Span

# The samples table starts with this many fields of `Prediction`. A (token, logprob) pair of fields
# follows for each top logprob.
SAMPLED_FIELDS = 5
MAX_TOP_LOGPROBS = 256
# The logit of a suppressed token. It is finite, so that sampling still works if a schema allows
# only suppressed tokens.
SUPPRESSED_LOGIT = -1e4


class Head(NamedTuple):
    """The properties of a model's LM head that a sampler needs."""

    vocab_size: int
    banned: Sequence[int] = ()  # never sampled, but still part of the softmax
    softcap: float = 0.0
    # Self-conditioning: the next step reads this step's probabilities, after
    # `schedule_temperature`. Predictions then hold the argmax in `token` and the sampled token in
    # `draw`.
    is_self_conditioning: bool = False


class Part(NamedTuple):
    """A run of consecutive wanted positions of one span."""

    span: Span
    number: int  # the span's index in the pass
    first: int  # `first` and `stop` index `span.wanted`
    stop: int
    row: int  # the part's first row in the chunk's logits

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.stop - self.first)


class Chunk(NamedTuple):
    """Consecutive wanted rows of a pass, whose logits are computed and sampled together."""

    first: int
    stop: int
    parts: Sequence[Part] = ()
    # With classifier-free guidance, a chunk covers one span, and its logits are followed by those
    # of the unconditional span. This is the offset between the two spans' wanted rows.
    to_unconditional: int = 0


class Samples(NamedTuple):
    table: Tensor  # float32 [fields, rows], so that the fields in use are contiguous
    probabilities: Tensor | None = None  # [rows, vocabulary], for self-conditioning models


def whole_chunk(spans: Sequence[Span]) -> Chunk:
    """Return all wanted rows as one chunk. An unconditional span gets rows but no `Part`."""
    parts = []
    row = 0
    for number, span in enumerate(spans):
        if number == 0 or not spans[number - 1].cfg_scale:
            parts.append(Part(span, number, 0, len(span.wanted), row))
        row += len(span.wanted)
    return Chunk(0, row, parts)


def chunks_of(spans: Sequence[Span], max_rows: int) -> Iterator[Chunk]:
    """Split the wanted rows into chunks, to bound the memory that logits take."""
    parts: list[Part] = []
    first = 0
    for span, number, _, count, row in whole_chunk(spans).parts:
        if span.cfg_scale:
            if parts:
                yield Chunk(first, row, parts)
            size = max(1, max_rows // 2)
            for begin in range(0, count, size):
                end = min(begin + size, count)
                part = Part(span, number, begin, end, 0)
                yield Chunk(row + begin, row + end, [part], to_unconditional=count)
            parts = []
            continue
        begin = 0
        while begin < count:
            if not parts:
                first = row + begin
            end = min(count, first + max_rows - row)
            parts.append(Part(span, number, begin, end, row + begin - first))
            if row + end == first + max_rows:
                yield Chunk(first, row + end, parts)
                parts = []
            begin = end
    if parts:
        yield Chunk(first, first + parts[-1].rows.stop, parts)


def fields_in_use(parts: Sequence[Part]) -> int:
    return SAMPLED_FIELDS + 2 * max(part.span.top_logprobs or 0 for part in parts)


def read_predictions(table: list[list[float]], part: Part) -> list[Prediction]:
    """Read a part's rows from a table of samples that has been copied to the host."""
    fields = [field[part.rows] for field in table[: fields_in_use([part])]]
    tokens, odds_against, uncertainties, logprobs, draws, *top = fields
    top_logprobs = map(_top_logprob_pairs, zip(*top, strict=True)) if top else repeat(())
    sampled = map(int, tokens), odds_against, uncertainties, logprobs, map(int, draws)
    rows = zip(*sampled, top_logprobs, repeat(None), strict=False)
    # Bypass the NamedTuple constructor. It is Python code, and would take a third of the host time
    # of a GPU step.
    return list(map(tuple.__new__, repeat(Prediction), rows))


def _top_logprob_pairs(row: Sequence[float]) -> tuple[tuple[int, float], ...]:
    """Return (token, logprob) pairs, without the negative ids that pad a short list.

    The list is short if the vocabulary has fewer tokens than were requested.
    """
    pairs = zip(map(int, row[::2]), row[1::2], strict=True)
    return tuple(pair for pair in pairs if pair[0] >= 0)
