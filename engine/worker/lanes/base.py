"""All that the scheduler knows of a request, and of a model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from engine.messages import Progress, Scored
from engine.worker.history import History
from model.spans import Prediction, Span


class Verdict(NamedTuple):
    drafted: int
    accepted: int


class Lane(Protocol):
    key: int
    finished: bool

    @property
    def verdict(self) -> Verdict | None:
        """On the drafts in its last pass; None if that could carry none."""

    @property
    def history(self) -> History | None:
        """If its cache is exact, and so worth keeping and sharing."""

    @property
    def cache_tokens(self) -> int:
        """The slots that it needs until it next reaches a boundary."""

    @property
    def at_boundary(self) -> bool:
        """Whether its cache can be taken away now, at little cost and with no change of tokens."""

    def spans(self, slots: range | None, draft_length: int) -> list[Span]:
        """The work that it needs next. Asking changes nothing."""

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> Sequence[Progress | Scored]:
        """Take the predictions for those spans, and move on."""


def require_finite(predictions: Iterable[Prediction]) -> None:
    if any(math.isnan(prediction.doubt) for prediction in predictions):
        raise FloatingPointError("the model's logits are not finite; try another --dtype")


class Runner(Protocol):
    def run(self, spans: Sequence[Span]) -> list[list[Prediction]]: ...

    def check_device(self) -> None: ...
