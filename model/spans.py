"""What one forward pass is asked for, and what it gives back. Free of torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Sampling:
    """How a row's logits become a candidate."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    with_entropy: bool = False


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, to be run through the model.

    `slots[p]` is the place in the K/V pool for position p of the sequence. A span sees its own
    fresh K/V, and the pool's for every other position that `slots` covers. With `keep`, its K/V
    are in the pool afterwards. Without, its own slots hold nothing that may be read.
    """

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    wanted: Sequence[int]  # the positions whose predictions are needed
    slots: range | None = None
    keep: bool = False
    causal_block: int = 0  # position i sees j when j // this <= i // this; 0 sees all
    sampling: Sampling = Sampling()
    step: int = 0  # with the seed and the position, it decides the noise

    @property
    def keys(self) -> int:
        """How many positions are in sight. A span with no slots is a whole sequence."""
        return len(self.tokens if self.slots is None else self.slots)


class Prediction(NamedTuple):
    token: int
    # The other tokens' summed weight over this token's. Unlike a probability next to one, it
    # keeps its precision in float32.
    doubt: float
    entropy: float = 0.0  # in nats, if the span asked for it

    @property
    def confidence(self) -> float:
        return 1 / (1 + self.doubt)
