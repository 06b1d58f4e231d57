"""Choose the draft length from the acceptance rate and the measured time per round.

`Slot` is SGLang's adaptive rule, with its config keys. It tracks acceptance but not cost, so it
only sets an upper limit. Within that limit, `AdaptiveController` picks the length that yields the
most tokens per second.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.params.adaptive_config import DEFAULT_ADAPTIVE_CONFIG

_TRIAL_SHARE = 0.01  # fraction of time that may be lost trying lengths that look worse
_MIN_SPEEDUP = 1.05  # the speedup over not drafting that is required to draft
_DECAY = 0.93  # per-round decay of the acceptance counts
_SAVED_ROUNDS = 0.25  # rounds of credit to save before a trial, per extra request
_CONTENDER_RATIO = 0.8  # a length gets trials if its rate may exceed this fraction of the best
_COST_SAMPLES = 8
_RECHECK_EVERY = 8  # rounds between decisions, while the best choice is not to draft


class Controller(Protocol):
    def length(self, batch: int) -> int:
        """Return the draft length for each of `batch` requests in the next round."""

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        """Record a round in which each request gained one step plus its `accepted` drafts."""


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
        self.accepted = max(0.0, self.steps - 1)  # moving average of accepted tokens per request
        self.batches = 0

    def observe(self, accepted: float | None) -> None:
        """Record a round. `accepted` is None if it had no drafts, so the average is unchanged."""
        if accepted is not None:
            self.accepted += self.ema_alpha * (accepted - self.accepted)
        self.batches += 1
        since_warmup = self.batches - self.warmup_batches
        if since_warmup > 0 and since_warmup % self.update_interval == 0:
            self.steps = self._next_steps()

    def _next_steps(self) -> int:
        candidates = self.candidate_steps
        average = self.accepted
        current = candidates.index(self.steps)
        index = current
        if self.steps == 0:
            return candidates[min(1, len(candidates) - 1)]
        while index > 0 and average <= max(candidates[index - 1] - 0.5, 0.5) + self.down_hysteresis:
            index -= 1
        while (
            current <= index < len(candidates) - 1
            and average > candidates[index] - 0.5 + self.up_hysteresis
        ):
            index += 1
        if self.ceiling_coeff > 0:
            while index > 0 and candidates[index] > max(1, math.ceil(average * self.ceiling_coeff)):
                index -= 1
        return candidates[index]


class _Acceptance:
    """Estimates the chance that each draft position is accepted, given that all before it are."""

    def __init__(self) -> None:
        self._passed: dict[int, float] = defaultdict(float)
        self._tried: dict[int, float] = defaultdict(float)
        self._first = 0.5

    def observe(self, length: int, accepted: Sequence[int]) -> None:
        for position in self._tried:
            self._passed[position] *= _DECAY
            self._tried[position] *= _DECAY
        for position in range(min(length, max(accepted) + 1)):
            self._tried[position] += sum(count >= position for count in accepted)
            self._passed[position] += sum(count > position for count in accepted)
        if length:
            self._first = (self._passed[0] + self._first) / (self._tried[0] + 1)

    def gains(self, longest: int) -> list[float]:
        """Return the expected tokens per round for each draft length from 0 to `longest`."""
        gains = [1.0]
        chance = self._first
        reached = 1.0
        for position in range(longest):
            if position:  # the previous position's estimate is the prior
                chance = (self._passed.get(position, 0) + chance) / (
                    self._tried.get(position, 0) + 1
                )
            reached *= chance
            gains.append(gains[-1] + reached)
        return gains


class _Cost:
    """Estimates the duration of a round, in seconds per request."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_COST_SAMPLES)
        self.seconds = math.inf
        self.round = 0  # the round of the last measurement

    def observe(self, seconds: float, round_: int) -> None:
        self._recent.append(seconds)
        # Drop the slowest sample, in which the machine was busy or the drafter was catching up.
        typical = sorted(self._recent)[:-1] or [seconds]
        self.seconds = sum(typical) / len(typical)
        self.round = round_


class AdaptiveController:
    def __init__(self, config: Mapping[str, Any] = DEFAULT_ADAPTIVE_CONFIG) -> None:
        """`config` must have been validated by `check_config`."""
        self.slots = {int(size): Slot(**settings) for size, settings in config.items()}
        self._min_batch_sizes = sorted(self.slots)
        self._acceptance = _Acceptance()
        self._costs: dict[tuple[int, int], _Cost] = defaultdict(_Cost)  # by batch and length
        self._credit = 0.0  # seconds that trials may still waste
        self._may_try = False
        self._rounds = 0
        self._best_length = 0  # as of the last decision
        self._best_rate = 0.0  # its tokens per second

    def length(self, batch: int) -> int:
        if self._best_length == 0 and not self._may_try and self._rounds % _RECHECK_EVERY:
            return 0  # skip the arithmetic below, whose cost is noticeable on a tiny model
        slot = self._slot(batch)
        best = 0
        allowed = sorted({0, *(steps for steps in slot.candidate_steps if steps <= slot.steps)})
        gains = self._acceptance.gains(allowed[-1])
        rates = [gains[length] / self._costs[batch, length].seconds for length in allowed]
        for index, rate in enumerate(rates):
            if rate > rates[best] * (_MIN_SPEEDUP if best == 0 else 1):
                best = index
        self._best_length = allowed[best]
        self._best_rate = rates[best]
        if not self._may_try or not rates[0]:
            return allowed[best] if rates[0] else 0
        # Costs drift, so re-measure the best length and its contenders in turn.
        contenders = []
        seconds = math.inf
        for index, length in enumerate(allowed):
            cost = self._costs[batch, length]
            # If this length is unmeasured, optimistically assume the cost of a shorter one.
            seconds = cost.seconds if cost.round else seconds
            if abs(index - best) <= 1 or gains[length] / seconds > _CONTENDER_RATIO * rates[best]:
                contenders.append(length)
        return min(contenders, key=lambda length: self._costs[batch, length].round)

    def observe(self, batch: int, length: int, accepted: Sequence[int], seconds: float) -> None:
        self._rounds += 1
        self._acceptance.observe(length, accepted)
        self._costs[batch, length].observe(seconds / len(accepted), self._rounds)
        self._slot(batch).observe(sum(accepted) / len(accepted) if length else None)
        if length == self._best_length:
            self._credit += _TRIAL_SHARE * seconds
        elif self._best_rate:
            expected_tokens = len(accepted) * self._acceptance.gains(length)[-1]
            self._credit -= seconds - expected_tokens / self._best_rate
        # A trial can force the drafter to prefill every request, so a large batch needs more credit
        # first.
        savings = seconds * (batch - 1) * _SAVED_ROUNDS
        # Cap the credit, so that a long time without trials does not pay for a burst of them.
        self._credit = min(self._credit, seconds + savings)
        self._may_try = self._credit > savings

    def _slot(self, batch: int) -> Slot:
        index = max(0, bisect.bisect(self._min_batch_sizes, batch) - 1)
        return self.slots[self._min_batch_sizes[index]]
