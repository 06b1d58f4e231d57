"""A rule decides what one denoising step does to a block, given the model's predictions."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from engine.canvas import OPEN
from engine.params.fields import Decoding
from model.noise import uniform
from model.spans import Grid, Prediction, Span

Predictions = Mapping[int, Prediction]  # by position

_RANK = attrgetter("uncertainty", "odds_against")


class Block(NamedTuple):
    """The part of the canvas that is being denoised. It is done when nothing is `wanted`."""

    start: int
    tokens: tuple[int, ...]  # as the model is to see them
    writable: tuple[int, ...]  # the positions that are neither prompt nor given text
    masked: tuple[int, ...]  # the writable positions that have no token yet
    wanted: tuple[int, ...]  # the positions that the next step needs predictions for
    settled: int  # no position before this one will change again
    steps: int = 0  # steps taken on this block so far
    state: Any = None  # whatever the rule keeps from one step to the next
    preview: tuple[int, ...] = ()  # what a client is shown, if that is not `tokens`
    # If the last step moved tokens: each token's old position, or None for a new mask.
    moved_from: tuple[int | None, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def shown(self) -> tuple[int, ...]:
        """The tokens that a client is shown, with `OPEN` for each mask."""
        if self.preview:
            return self.preview
        tokens = list(self.tokens)
        for position in self.masked:
            tokens[position - self.start] = OPEN
        return tuple(tokens)

    @property
    def unsettled(self) -> tuple[int, ...]:
        return tuple([position for position in self.writable if position >= self.settled])


class Rule:
    """The base class of update rules. Each request gets its own instance."""

    # Whether `step` may be run on stale predictions, to guess the next steps (self-speculation).
    can_speculate = True
    revises = False  # whether a token may still change after it has been written
    uncertainty: str | None = None  # "entropy" or "margin", if the rule needs that measure

    def open(self, block: Block, step: int) -> Block:
        """Prepare a block for its first step. On entry, all of its masks are `wanted`."""
        return block

    def prepare(self, span: Span, block: Block) -> None:
        """Request extra outputs, such as top logprobs, on the span for the block's next step."""

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        """Return the block after one step. `step` counts from the start of the request."""
        raise NotImplementedError

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        """After a step, settle the leftmost open position, so that a constraint can check it."""
        position = block.settled
        if position in block.masked:
            block = commit(block, {position: prediction.token})._replace(steps=block.steps)
        if not self.revises:
            return self.open(block, step)
        block = block._replace(settled=position + 1)
        return block._replace(wanted=block.unsettled)


def commit(block: Block, chosen: Mapping[int, int]) -> Block:
    """Take one step that fills masks permanently. `chosen` maps positions to tokens."""
    tokens = list(block.tokens)
    for position, token in chosen.items():
        tokens[position - block.start] = token
    masked = tuple([position for position in block.masked if position not in chosen])
    return Block(
        start=block.start,
        tokens=tuple(tokens),
        writable=block.writable,
        masked=masked,
        wanted=masked,
        settled=masked[0] if masked else block.stop,
        steps=block.steps + 1,
        state=block.state,
    )


def candidates_at(positions: Iterable[int], predictions: Predictions) -> dict[int, int]:
    return {position: predictions[position].token for position in positions}


def even_share(total: int, steps: int, step: int) -> int:
    """Return one step's share of `total` split over `steps`. Early steps take the remainder."""
    share, remainder = divmod(total, steps)
    return share + 1 if step < remainder else share


def within_bound(entropies: Sequence[float], bound: float) -> int:
    """Count the leading (sorted) entropies whose sum, minus the largest, is at most `bound`."""
    return bisect_right(list(accumulate(entropies[:-1], initial=0.0)), bound)


@dataclass
class Unmask(Rule):
    """The default rule: each step permanently commits the most confident tokens, at least one."""

    decoding: Decoding
    block_length: int
    steps_per_block: int
    first_alone: bool = False  # whether a block's first step commits only its first position

    def __post_init__(self) -> None:
        if self.decoding.entropy_bound is not None:
            self.uncertainty = "entropy"
        elif self.decoding.remasking in ("entropy", "margin"):
            self.uncertainty = self.decoding.remasking

    def open(self, block: Block, step: int) -> Block:
        """With `sub_block_length`, want only the masks of the leftmost unfinished sub-block."""
        if not self.decoding.sub_block_length or not block.masked:
            return block
        # Align sub-blocks to the block grid, even if the block starts with part of the prompt.
        origin = block.start - block.start % self.block_length
        sub_blocks = Grid(self.decoding.sub_block_length)
        stop = origin + sub_blocks.ceiling(block.masked[0] - origin + 1)
        return block._replace(wanted=tuple([at for at in block.masked if at < stop]))

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        chosen = candidates_at(self._choose(block, predictions, step), predictions)
        return self.open(commit(block, chosen), step)

    def _choose(self, block: Block, predictions: Predictions, step: int) -> list[int]:
        begins_alone = self.first_alone and self.steps_per_block > 1
        if begins_alone and not block.steps:
            return [block.masked[0]]
        positions = block.wanted if self.decoding.sub_block_length else block.masked
        candidates = [predictions[position] for position in positions]
        if self.decoding.remasking == "random":
            draws = (uniform(b"order", self.decoding.seed, at, step) for at in positions)
            pairs = zip(candidates, draws, strict=True)
            candidates = [
                candidate._replace(odds_against=1 / draw - 1) for candidate, draw in pairs
            ]
        ranked = sorted(zip(map(_RANK, candidates), positions, candidates, strict=True))
        count = self._count([candidate for _, _, candidate in ranked], block.steps, begins_alone)
        return [position for _, position, _ in ranked[: max(1, count)]]

    def _count(self, ranked: list[Prediction], steps: int, begins_alone: bool) -> int:
        """Return how many candidates to commit. `ranked` is sorted best first."""
        decoding = self.decoding
        if (threshold := decoding.threshold) is not None:
            return len([candidate for candidate in ranked if candidate.confidence >= threshold])
        if (factor := decoding.factor) is not None:
            numbered = enumerate(ranked, 1)
            return len(
                [n for n, candidate in numbered if candidate.confidence >= 1 - factor / (n + 1)]
            )
        if (bound := decoding.entropy_bound) is not None:
            return within_bound([candidate.uncertainty for candidate in ranked], bound)
        if begins_alone:
            return even_share(self.block_length - 1, self.steps_per_block - 1, steps - 1)
        return even_share(self.block_length, self.steps_per_block, steps)
