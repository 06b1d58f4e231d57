"""The interfaces through which the scheduler sees a request (`Lane`) and a model (`RunnerLike`)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from engine.messages import Progress, Scored, TokenDetail
from engine.worker.pages import PageTable
from model.spans import MIN_LOGPROB, Prediction, Span


class Acceptance(NamedTuple):
    drafted: int
    accepted: int


class Cache(Protocol):
    """A lane's use of the KV cache."""

    table: PageTable

    @property
    def needed(self) -> int:
        """The number of pages that the lane needs until its next boundary."""

    @property
    def at_boundary(self) -> bool:
        """Whether the lane can be preempted now, cheaply and without changing its output."""


class Lane(Protocol):
    key: int

    @property
    def finished(self) -> bool: ...

    @property
    def acceptance(self) -> Acceptance | None:
        """Draft counts for the last pass, or None if that pass could not carry a draft."""

    @property
    def cache(self) -> Cache: ...

    def spans(self, draft_length: int) -> list[Span]:
        """Return the spans to run next. This has no side effects.

        An empty list means that the lane needs no forward pass, but `advance` still has work to do.
        """

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> Sequence[Progress | Scored]:
        """Consume the predictions for `spans`, and return the events to report."""


class RunnerLike(Protocol):
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]: ...

    def check_device(self) -> None: ...


def require_finite(predictions: Iterable[Prediction]) -> None:
    if math.isnan(sum(map(attrgetter("odds_against"), predictions))):
        raise FloatingPointError(
            "the model's logits are not finite: one of its weights is NaN or infinite, or an "
            "activation is too large for float16"
        )


def detail_of(token: int, prediction: Prediction, step: int, count: int | None) -> TokenDetail:
    """Return the details of a written token, which may differ from the predicted one.

    `count` is the number of top logprobs to include.
    """
    top_logprobs = prediction.top_logprobs[: count or 0]
    if token == prediction.token:
        return TokenDetail(prediction.confidence, step, prediction.logprob, top_logprobs)
    logprob = dict(prediction.top_logprobs).get(token)
    if logprob is None and prediction.logits is not None:
        shifted = prediction.logits - prediction.logits.max()
        log_total = math.log((math.e**shifted).sum())
        logprob = max(float(shifted[token]) - log_total, MIN_LOGPROB)
    if logprob is None:
        return TokenDetail(None, step, MIN_LOGPROB, top_logprobs)
    return TokenDetail(math.exp(logprob), step, logprob, top_logprobs)
