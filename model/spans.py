"""A span asks for part of a forward pass, and predictions answer it. This is free of torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

# A page of the K/V cache holds one token. The first two belong to no request: padding reads the
# blank one, which holds zeros, and K/V that are not kept may be written to the sink.
BLANK_PAGE, SINK_PAGE, FIRST_PAGE = range(3)
PREFILL = 1024  # rows of a long prompt in one pass, so that other streams keep moving
COLDEST = 1e-6  # the least temperature to divide by, so that nothing overflows
WINDOW_SHARE = 4  # pages for each one of the layers with a window, beyond what one request needs


def window_capacity(capacity: int, window: int) -> int:
    """Count the pages of the layers that have a window, where the others have `capacity`."""
    return min(capacity, window + PREFILL + capacity // WINDOW_SHARE)


class Sampling(NamedTuple):
    """These settings say how a row's logits become a prediction."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    tempered: bool = False  # confidence is measured after temperature and filters, not before
    uncertainty: str | None = None  # entropy or margin, if one is needed
    schedule_temperature: float = 1.0  # divides the logits of a model that conditions itself
    min_p: float = 0.0

    @property
    def has_filter(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


GREEDY = Sampling()


class Adjustment(NamedTuple):
    """These are a request's changes to the logits of one span."""

    written: tuple[int, ...]  # the tokens that the penalties count
    draft: tuple[int, ...]  # of which row n also counts the first n
    prompt: tuple[int, ...]  # which only `repetition` counts
    presence: float
    frequency: float
    repetition: float
    bias: tuple[tuple[int, float], ...]
    barred: tuple[int, ...]  # in the first `barred_rows`
    barred_rows: int


class Grid(NamedTuple):
    """A grid cuts positions into blocks, of which the first is `offset` short.

    A position sees its own block and all earlier ones, so a size of 1 is causal attention.
    """

    size: int
    offset: int = 0

    def floor(self, position: int) -> int:
        return max(0, position - (position + self.offset) % self.size)

    def ceiling(self, position: int) -> int:
        return position + -(position + self.offset) % self.size


@dataclass(slots=True)  # not frozen, which would make each one several times slower to build
class Span:
    """A span is consecutive tokens of one sequence, to be run through the model.

    `pages[p]` holds the K/V of position p. A span attends to its own fresh K/V, and to the pages
    for every other position that the table covers. It writes its own pages only with `keep`, so
    several spans of a pass may share a table.
    """

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    wanted: Sequence[int]  # the positions whose logits are needed
    pages: Sequence[int] | None = None  # with none, the span is a whole sequence
    keep: bool = False
    grid: Grid | None = None  # with none, every position sees all
    sampling: Sampling = GREEDY
    step: int = 0  # with the seed and the position, it decides the noise
    targets: Sequence[int] = ()  # for scoring: a token for each wanted position
    logits_row: int | None = None  # the index in `wanted` of a prediction that has its logits
    # The table for layers with a window. It may end early, and is blank where nothing is seen.
    window_pages: Sequence[int] = ()
    conditioned: bool = False  # on the probabilities that the last step left in its pages
    # Classifier-free guidance: with a scale, the next span is this one's unconditional span.
    cfg_scale: float = 0.0
    adjustment: Adjustment | None = None
    top_logprobs: int | None = None  # with a number, its predictions have logprobs

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def keys(self) -> int:
        return len(self.tokens if self.pages is None else self.pages)


class Prediction(NamedTuple):
    token: int
    # (1 - p) / p, which unlike a probability next to one keeps its precision in float32.
    odds_against: float
    uncertainty: float = 0.0  # if asked for: the entropy in nats, or the top two's margin negated
    logprob: float = 0.0  # of its position's target if there is one, or of its token if asked for
    # In a model that conditions itself, `token` is the likeliest, and this is the sample.
    draw: int = 0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its logprob
    logits: np.ndarray | None = None  # after penalties and biases, for a constraint to choose from

    @property
    def confidence(self) -> float:
        return 1 / (1 + self.odds_against)
