"""What a sampler is given and what it returns, whatever the back end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from torch import Tensor

from model.spans import Prediction, Span

# A table of samples has these fields of `Prediction`, and then a token and its logprob in turn for
# each of the top logprobs.
SAMPLED_FIELDS = 5
MOST_TOP_LOGPROBS = 256
LEAST_LOGPROB = -9999.0  # as OpenAI has it, since JSON has no infinity
BARRED_LOGIT = -1e4  # finite, so that a schema which allows nothing else still has a token to take


class Head(NamedTuple):
    """What a sampler needs to know of the model whose logits it reads."""

    vocab_size: int
    banned: Sequence[int] = ()  # these ids are no candidates, but count in probabilities
    softcap: float = 0.0
    # Such a model's next step reads the probabilities, after the `schedule_temperature`. Its
    # predictions have the likeliest token, with the sample beside it.
    conditions_itself: bool = False


class Part(NamedTuple):
    """Some consecutive wanted positions of one span."""

    span: Span
    number: int  # the span's, in its pass
    first: int  # these two index `span.wanted`
    stop: int
    row: int  # of the first, among the logits of its chunk

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.stop - self.first)


class Chunk(NamedTuple):
    """Consecutive wanted rows of a pass, whose logits are made and sampled at once."""

    first: int
    stop: int
    parts: Sequence[Part] = ()
    # A chunk of one span under classifier-free guidance has the logits of the unconditional span
    # after its own. They are this many wanted rows further on.
    to_unconditional: int = 0


class Samples(NamedTuple):
    table: Tensor  # float32 [fields, rows], so that the fields in use are one piece of memory
    probabilities: Tensor | None = None  # [rows, vocabulary], if the model conditions itself


def whole_chunk(spans: Sequence[Span]) -> Chunk:
    """Return all wanted rows as one chunk. An unconditional span has rows there, but no part."""
    parts = []
    row = 0
    for number, span in enumerate(spans):
        if not number or not spans[number - 1].cfg_scale:
            parts.append(Part(span, number, 0, len(span.wanted), row))
        row += len(span.wanted)
    return Chunk(0, row, parts)


def chunks_of(spans: Sequence[Span], most_rows: int) -> Iterator[Chunk]:
    """Cut the wanted rows into chunks, which bounds the memory of their logits."""
    parts: list[Part] = []
    first = 0
    for span, number, _, count, row in whole_chunk(spans).parts:
        if span.cfg_scale:
            if parts:
                yield Chunk(first, row, parts)
            size = max(1, most_rows // 2)
            for begin in range(0, count, size):
                end = min(begin + size, count)
                own = [Part(span, number, begin, end, 0)]
                yield Chunk(row + begin, row + end, own, count)
            parts = []
            continue
        begin = 0
        while begin < count:
            if not parts:
                first = row + begin
            end = min(count, first + most_rows - row)
            parts.append(Part(span, number, begin, end, row + begin - first))
            if row + end == first + most_rows:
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
    top_logprobs = map(_pairs, zip(*top, strict=True)) if top else repeat(())
    sampled = map(int, tokens), odds_against, uncertainties, logprobs, map(int, draws)
    rows = zip(*sampled, top_logprobs, repeat(None), strict=False)
    # The usual constructor is Python code, and would take a third of a GPU step's time on the host.
    return list(map(tuple.__new__, repeat(Prediction), rows))


def _pairs(row: Sequence[float]) -> tuple[tuple[int, float], ...]:
    """A vocabulary may have fewer tokens than were asked for. Their ids are then negative."""
    pairs = zip(map(int, row[::2]), row[1::2], strict=True)
    return tuple(pair for pair in pairs if pair[0] >= 0)
