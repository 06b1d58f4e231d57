"""This is all that the scheduler knows of a request, and of a model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from engine.messages import Progress, Scored, TokenDetail
from engine.worker.pages import PageTable
from model.spans import Prediction, Span


class Acceptance(NamedTuple):
    drafted: int
    accepted: int


class Cache(Protocol):
    """This is a lane's claim on the K/V cache."""

    table: PageTable

    @property
    def needed(self) -> int:
        """The lane needs this many pages until it next reaches a boundary."""

    @property
    def at_boundary(self) -> bool:
        """The lane can now give up its turn, at little cost and with no change of tokens."""


class Lane(Protocol):
    key: int

    @property
    def finished(self) -> bool: ...

    @property
    def acceptance(self) -> Acceptance | None:
        """That of the drafts in its last pass, or None if that could carry none."""

    @property
    def cache(self) -> Cache: ...

    def spans(self, draft_length: int) -> list[Span]:
        """Give the work that it needs next. Asking changes nothing.

        With no spans, it has only work of its own to go on with.
        """

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> Sequence[Progress | Scored]:
        """Take the predictions for those spans, and move on."""


class Runner(Protocol):
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]: ...

    def check_device(self) -> None: ...


def require_finite(predictions: Iterable[Prediction]) -> None:
    if math.isnan(sum(map(attrgetter("odds_against"), predictions))):
        raise FloatingPointError(
            "the model's logits are not finite: one of its weights is NaN or infinite, or an "
            "activation is too large for float16"
        )


def detail_of(prediction: Prediction, step: int) -> TokenDetail:
    return TokenDetail(prediction.confidence, step, prediction.logprob, prediction.top_logprobs)
