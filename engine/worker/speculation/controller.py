"""A controller drafts as far ahead as acceptance suggests, unless the clock says less.

`Slot` is SGLang's adaptive rule, with its config keys. It knows acceptance but not cost, so it
only sets a ceiling. Below that, `AdaptiveController` takes the length that gains most per second.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.params.adaptive_config import BUILT_IN

_TRIAL_SHARE = 0.01  # of the time, may be lost to trying a length that seems worse
_MARGIN = 1.05  # what drafting must win by
_MEMORY = 0.93  # of what was accepted, kept from one round to the next
_SAVED_ROUNDS = 0.25  # for each further request in the batch
_RIVAL = 0.8  # of the best length's rate, above which another is worth a trial
_COST_SAMPLES = _RETHINK_EVERY = 8


class Controller(Protocol):
    def length(self, batch: int) -> int:
        """Say how much each of `batch` requests should draft in the next round."""

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        """Note a round in which each request gained one step and its `accepted` drafts."""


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


class _Acceptance:
    """This estimates the chance that each place in a draft passes, if all before it have."""

    def __init__(self) -> None:
        self._passed: dict[int, float] = defaultdict(float)
        self._tried: dict[int, float] = defaultdict(float)
        self._first = 0.5

    def observe(self, length: int, accepted: Sequence[int]) -> None:
        for place in self._tried:
            self._passed[place] *= _MEMORY
            self._tried[place] *= _MEMORY
        for place in range(min(length, max(accepted) + 1)):
            self._tried[place] += sum(count >= place for count in accepted)
            self._passed[place] += sum(count > place for count in accepted)
        if length:
            self._first = (self._passed[0] + self._first) / (self._tried[0] + 1)

    def gains(self, longest: int) -> list[float]:
        """Give the tokens that a round is expected to gain, at each length."""
        gains, chance, reached = [1.0], self._first, 1.0
        for place in range(longest):
            if place:  # with little evidence, a place is like the one before it
                chance = (self._passed.get(place, 0) + chance) / (self._tried.get(place, 0) + 1)
            reached *= chance
            gains.append(gains[-1] + reached)
        return gains


class _Cost:
    """This estimates the seconds of a round, for each request in it."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_COST_SAMPLES)
        self.seconds = math.inf
        self.round = 0  # in which it was last taken

    def observe(self, seconds: float, round_: int) -> None:
        self._recent.append(seconds)
        # Less the slowest, in which the machine was busy or the drafter was catching up.
        usual = sorted(self._recent)[:-1] or [seconds]
        self.seconds, self.round = sum(usual) / len(usual), round_


class AdaptiveController:
    def __init__(self, config: Mapping[str, Any] = BUILT_IN) -> None:
        """`config` is as `check_config` gives it."""
        self.slots = {int(size): Slot(**settings) for size, settings in config.items()}
        self._lows = sorted(self.slots)
        self._acceptance = _Acceptance()
        self._costs: dict[tuple[int, int], _Cost] = defaultdict(_Cost)  # by batch and length
        self._credit = 0.0  # seconds that trials may still lose
        self._may_try = False
        self._rounds = 0
        self._best = 0, 0.0  # the last choice's best length, and its rate

    def length(self, batch: int) -> int:
        if self._best[0] == 0 and not self._may_try and self._rounds % _RETHINK_EVERY:
            return 0  # on a tiny model, even the sums below are felt
        slot, best = self._slot(batch), 0
        allowed = sorted({0, *(steps for steps in slot.candidate_steps if steps <= slot.steps)})
        gains = self._acceptance.gains(allowed[-1])
        rates = [gains[length] / self._costs[batch, length].seconds for length in allowed]
        for index, rate in enumerate(rates):
            if rate > rates[best] * (_MARGIN if best == 0 else 1):
                best = index
        self._best = allowed[best], rates[best]
        if not self._may_try or not rates[0]:
            return allowed[best] if rates[0] else 0
        # Costs drift, so the best length and its rivals take turns at being measured.
        rivals, seconds = [], math.inf
        for index, length in enumerate(allowed):
            cost = self._costs[batch, length]
            seconds = cost.seconds if cost.round else seconds  # at best, that of a shorter one
            if abs(index - best) <= 1 or gains[length] / seconds > _RIVAL * rates[best]:
                rivals.append(length)
        return min(rivals, key=lambda length: self._costs[batch, length].round)

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        self._rounds += 1
        self._acceptance.observe(length, accepted)
        self._costs[batch, length].observe(seconds / len(accepted), self._rounds)
        self._slot(batch).observe(sum(accepted) / len(accepted) if length else None)
        best, best_rate = self._best
        if length == best:
            self._credit += _TRIAL_SHARE * seconds
        elif best_rate:
            self._credit -= seconds - len(accepted) * self._acceptance.gains(length)[-1] / best_rate
        # A trial can make a drafter read every request's whole text, so a large batch saves first.
        savings = seconds * (batch - 1) * _SAVED_ROUNDS
        # Capped, so that a long quiet spell does not pay for a burst of trials.
        self._credit = min(self._credit, seconds + savings)
        self._may_try = self._credit > savings

    def _slot(self, batch: int) -> Slot:
        return self.slots[self._lows[max(0, bisect.bisect(self._lows, batch) - 1)]]
