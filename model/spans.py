"""What one forward pass is asked for, and what it gives back. Free of torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np


class Sampling(NamedTuple):
    """How a row's logits become a prediction."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    tempered: bool = False  # measure it after temperature and filters, not before
    spread: str | None = None  # entropy or margin, if one is needed


GREEDY = Sampling()


class Grid(NamedTuple):
    """Blocks of positions, the first `offset` short. A position sees its block and earlier ones."""

    size: int
    offset: int = 0

    def floor(self, position: int) -> int:
        return max(0, position - (position + self.offset) % self.size)

    def ceiling(self, position: int) -> int:
        return position + -(position + self.offset) % self.size


class Guide(Protocol):
    """Says which tokens a span's wanted rows may have, by classes of tokens."""

    @property
    def classes(self) -> np.ndarray:
        """The class of each token."""

    def allowed(self, best_scores: Callable[[int], np.ndarray]) -> np.ndarray:
        """[rows, classes]. `best_scores(classes)` gives each row's best score in each class."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, to be run through the model.

    `slots[p]` is the place in the K/V pool for position p of the sequence. A span sees its own
    fresh K/V, and the pool's for every other position that `slots` covers. With `keep`, its K/V
    are in the pool afterwards. Without, its own slots hold nothing that may be read.
    """

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    wanted: Sequence[int]  # the positions whose logits are needed
    slots: range | None = None
    keep: bool = False
    grid: Grid | None = None  # with none, every position sees all
    sampling: Sampling = GREEDY
    step: int = 0  # with the seed and the position, it decides the noise
    targets: Sequence[int] = ()  # for scoring: a token for each wanted position
    guide: Guide | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def keys(self) -> int:
        """How many positions are in sight. A span with no slots is a whole sequence."""
        return len(self.tokens if self.slots is None else self.slots)


class Prediction(NamedTuple):
    token: int
    # The other tokens' summed weight over this token's. Unlike a probability next to one, it
    # keeps its precision in float32.
    doubt: float
    spread: float = 0.0  # if asked for: the entropy in nats, or the top two's margin negated
    log_probability: float = 0.0  # of its position's target, if there is one

    @property
    def confidence(self) -> float:
        return 1 / (1 + self.doubt)
