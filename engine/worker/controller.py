"""How many tokens or steps to draft: as many as acceptance suggests, unless the clock says fewer.

`Slot` is SGLang's adaptive rule, with its config keys. It knows acceptance but not cost, so it
only sets a ceiling. Below that, `AdaptiveController` takes the length that gains most per second.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

BUILT_IN: dict[str, Any] = {
    "1": {"candidate_steps": [0, 1, 3, 5, 7, 15], "down_hysteresis": -0.25},
    "8": {"candidate_steps": [0, 1, 3]},
    "32": {"candidate_steps": [0, 1]},
    "64": {"candidate_steps": [0]},
}
_TRIAL_SHARE = 0.015  # of the time, may be lost to trying a length that seems worse
_MARGIN = 1.05  # what a longer length must win by
_MEMORY = 0.9  # of a length's measurements, kept at each new one


class Controller(Protocol):
    def length(self, batch: int) -> int:
        """How much each of `batch` requests should draft in the next round."""

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        """A round in which each request gained one step and its `accepted` drafts."""


@dataclass(frozen=True)
class FixedController:
    steps: int

    def length(self, batch: int) -> int:
        return self.steps

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        pass


@dataclass
class Slot:
    candidate_steps: Sequence[int]  # ascending
    ema_alpha: float = 0.2
    warmup_batches: int = 10
    update_interval: int = 5
    down_hysteresis: float = 0.0
    up_hysteresis: float = 0.0
    ceiling_coeff: float = 0.0

    def __post_init__(self) -> None:
        self.steps = self.candidate_steps[0]
        self.accepted = max(0.0, self.steps - 1)  # a moving average, for each request
        self.batches = 0

    def observe(self, accepted: float | None) -> None:
        """`accepted` is None for a round with no drafts, which says nothing of acceptance."""
        if accepted is not None:
            self.accepted += self.ema_alpha * (accepted - self.accepted)
        self.batches += 1
        since_warmup = self.batches - self.warmup_batches
        if since_warmup > 0 and since_warmup % self.update_interval == 0:
            self.steps = self._next_steps()

    def _next_steps(self) -> int:
        candidates, average = self.candidate_steps, self.accepted
        at = was = candidates.index(self.steps)
        if self.steps == 0:
            return candidates[min(1, len(candidates) - 1)]
        while at > 0 and average <= max(candidates[at - 1] - 0.5, 0.5) + self.down_hysteresis:
            at -= 1
        while (
            was <= at < len(candidates) - 1 and average > candidates[at] - 0.5 + self.up_hysteresis
        ):
            at += 1
        if self.ceiling_coeff > 0:
            while at > 0 and candidates[at] > max(1, math.ceil(average * self.ceiling_coeff)):
                at -= 1
        return candidates[at]


@dataclass
class _Measure:
    gained: float = 0.0
    seconds: float = 0.0
    round: int = 0  # in which it was last taken

    @property
    def rate(self) -> float:
        return self.gained / self.seconds if self.seconds else 0.0


class AdaptiveController:
    def __init__(self, config: Mapping[str, Any] = BUILT_IN) -> None:
        defaults = {key: value for key, value in config.items() if not key.isdigit()}
        self.slots = {int(k): Slot(**defaults | slot) for k, slot in config.items() if k.isdigit()}
        self._measures: dict[tuple[int, int], _Measure] = defaultdict(_Measure)  # by batch, length
        self._credit = 0.0  # seconds that trials may still lose
        self._rounds = 0

    def length(self, batch: int) -> int:
        allowed, best = self._choices(batch)
        if self._credit <= 0:
            return allowed[best]
        # Rates drift, so the best length and its neighbours take turns at being measured.
        nearby = allowed[max(0, best - 1) : best + 2]
        return min(nearby, key=lambda length: self._measures[batch, length].round)

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        gained = len(accepted) + sum(accepted)
        allowed, best = self._choices(batch)
        if length == allowed[best]:
            # Capped, so that a long quiet spell does not pay for a burst of trials.
            self._credit = min(self._credit + _TRIAL_SHARE * seconds, seconds)
        elif best_rate := self._measures[batch, allowed[best]].rate:
            self._credit -= seconds - gained / best_rate
        self._rounds += 1
        measure = self._measures[batch, length]
        measure.gained = _MEMORY * measure.gained + gained
        measure.seconds = _MEMORY * measure.seconds + seconds
        measure.round = self._rounds
        self._slot(batch).observe(sum(accepted) / len(accepted) if length else None)

    def _slot(self, batch: int) -> Slot:
        return self.slots[max((low for low in self.slots if low <= batch), default=min(self.slots))]

    def _choices(self, batch: int) -> tuple[list[int], int]:
        """The lengths up to the rule's ceiling, and the index of the fastest."""
        slot, best = self._slot(batch), 0
        allowed = sorted({0, *(steps for steps in slot.candidate_steps if steps <= slot.steps)})
        rates = [self._measures[batch, length].rate for length in allowed]
        for index, rate in enumerate(rates):
            if rate > _MARGIN * rates[best]:
                best = index
        return allowed, best
