"""Spans, the inputs of a forward pass, and predictions, its outputs. Does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

# A KV cache page holds one token. The first two pages are reserved. Padding reads BLANK_PAGE, which
# holds zeros. K/V that should not be cached may be written to SINK_PAGE.
BLANK_PAGE, SINK_PAGE, FIRST_PAGE = range(3)
PREFILL_CHUNK = 1024  # chunked prefill: prompt tokens per pass, so that other streams keep moving
MIN_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
MIN_TEMPERATURE = 1e-6  # the minimum temperature to divide by, so that logits do not overflow
# Full-attention pages per sliding-window page, beyond what one request needs.
PAGES_PER_WINDOW_PAGE = 4


def window_capacity(capacity: int, window: int) -> int:
    """Return the page count of sliding-window layers, given that of full-attention layers."""
    return min(capacity, window + PREFILL_CHUNK + capacity // PAGES_PER_WINDOW_PAGE)


class Sampling(NamedTuple):
    """The settings that turn a row of logits into a prediction."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    tempered: bool = False  # confidence is measured after temperature and filters, not before
    uncertainty: str | None = None  # entropy or margin, if one is needed
    schedule_temperature: float = 1.0  # divides the logits of a self-conditioning model
    min_p: float = 0.0

    @property
    def has_filter(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


GREEDY = Sampling()


class Adjustment(NamedTuple):
    """A request's penalties, logit bias and suppressed tokens, for one span."""

    written: tuple[int, ...]  # the output tokens that the penalties count
    draft: tuple[int, ...]  # draft tokens: row n also counts the first n of them
    prompt: tuple[int, ...]  # prompt tokens, which only `repetition` counts
    presence: float
    frequency: float
    repetition: float
    bias: tuple[tuple[int, float], ...]
    barred: tuple[int, ...]  # tokens to suppress in the first `suppressed_rows` rows
    suppressed_rows: int


class Grid(NamedTuple):
    """The blocks of block-causal attention. The first block is shorter by `offset` positions.

    A position attends to its own block and all earlier ones, so a size of 1 is causal attention.
    """

    size: int
    offset: int = 0

    def floor(self, position: int) -> int:
        return max(0, position - (position + self.offset) % self.size)

    def ceiling(self, position: int) -> int:
        return position + -(position + self.offset) % self.size


class Image(NamedTuple):
    """An image in a span. Its rows come from the vision tower, and all attend to each other."""

    positions: range
    size: tuple[int, int]  # width, height
    pixels: bytes  # RGB


@dataclass(slots=True)  # not frozen, which would make each one several times slower to build
class Span:
    """Consecutive tokens of one sequence, to be run through the model.

    `pages[p]` holds the K/V of position p. A span attends to its own newly computed K/V, and to the
    cached K/V of every other position in its page table. It writes to the cache only if `keep` is
    set, so several spans of a pass may share a page table.
    """

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    wanted: Sequence[int]  # the positions whose logits are needed
    pages: Sequence[int] | None = None  # the page table; None if the span is a whole sequence
    keep: bool = False
    grid: Grid | None = None  # None means full bidirectional attention
    sampling: Sampling = GREEDY
    step: int = 0  # determines the sampling noise, together with the seed and the position
    targets: Sequence[int] = ()  # for scoring: a token for each wanted position
    with_logits: Sequence[int] = ()  # indices into `wanted` whose predictions include logits
    # The page table for sliding-window layers. It may be shorter than `pages`, and holds BLANK_PAGE
    # for positions outside the window.
    window_pages: Sequence[int] = ()
    # Whether its rows are context, and not being denoised. They read and save no step state.
    is_context: bool = False
    reads_step_state: bool = False  # whether to read the state that the previous step saved
    # Classifier-free guidance. If nonzero, the next span is this one's unconditional span.
    cfg_scale: float = 0.0
    adjustment: Adjustment | None = None
    top_logprobs: int | None = None  # how many top logprobs to return; None for no logprobs at all
    images: Sequence[Image] = ()  # each lies wholly within the span

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def keys(self) -> int:
        return len(self.tokens if self.pages is None else self.pages)


class Prediction(NamedTuple):
    token: int
    # (1 - p) / p. Unlike p itself, this keeps its float32 precision when p is close to 1.
    odds_against: float
    uncertainty: float = 0.0  # if requested: the entropy in nats, or the negated top-2 margin
    logprob: float = 0.0  # of the target token if there is one, else of `token` if requested
    # For self-conditioning models, `token` is the argmax and this is the sampled token.
    draw: int = 0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its logprob
    logits: np.ndarray | None = None  # after penalties and biases, for constrained decoding

    @property
    def confidence(self) -> float:
        return 1 / (1 + self.odds_against)
