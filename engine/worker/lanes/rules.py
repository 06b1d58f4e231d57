"""An update rule is a pure function from a block and its predictions to the next block."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import ClassVar, NamedTuple

from engine.params.fields import Decoding
from model.noise import uniform
from model.spans import Grid, Prediction

_RANK = attrgetter("uncertainty", "odds_against")


class Block(NamedTuple):
    """A block is the part of a canvas that is being decoded. It is done when nothing is wanted."""

    start: int
    tokens: tuple[int, ...]  # as the model is to see them
    masked: tuple[int, ...]  # the positions that have no token yet
    wanted: tuple[int, ...]  # the positions that the next step needs predictions for
    settled: int  # no position before this one will change again
    steps: int = 0  # that it has had
    # Only rules that revise use the rest.
    likeliest: tuple[int, ...] = ()  # what a reader is shown, if not `tokens`
    streak: int = 0  # steps in a row that count towards the block's end
    schedule_temperature: float = 1.0  # of the next step's logits

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class UpdateRule:
    conditions: ClassVar[bool] = False  # whether the model is fed its last step's probabilities
    revises: ClassVar[bool] = False  # whether a token may change until it is settled

    def open(self, block: Block, step: int) -> Block:
        """Make a block ready for its first step. It comes with all its masks wanted."""
        return block

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        """`predictions` covers the wanted positions, and `step` counts from the job's start."""
        raise NotImplementedError

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        """After a step, settle the leftmost open position, so that a constraint can check it."""
        filled = commit(block, {block.settled: prediction}, [block.settled])
        return self.open(filled._replace(steps=block.steps), step)


def commit(block: Block, predictions: Mapping[int, Prediction], chosen: Iterable[int]) -> Block:
    """Fill the chosen masks for good."""
    tokens, chosen = list(block.tokens), set(chosen)
    for position in chosen:
        tokens[position - block.start] = predictions[position].token
    masked = tuple([position for position in block.masked if position not in chosen])
    settled = masked[0] if masked else block.stop
    return Block(block.start, tuple(tokens), masked, masked, settled, block.steps + 1)


def within_bound(entropies: Sequence[float], bound: float) -> int:
    """Count the leading entropies, of ascending ones, whose sum less their largest is in bounds."""
    return bisect_right(list(accumulate(entropies[:-1], initial=0.0)), bound)


@dataclass(frozen=True)
class Unmask(UpdateRule):
    """Each step commits the surest candidates, at least one, and a committed token is final."""

    decoding: Decoding
    block_length: int
    steps_per_block: int
    first_alone: bool = False  # a block's first step commits just its first position
    parts: Grid | None = None  # with these, a block is filled part by part, from the left

    @property
    def uncertainty(self) -> str | None:
        """Candidates are ranked by this measure before their confidence, if by any."""
        if self.decoding.entropy_bound is not None:
            return "entropy"
        return self.decoding.remasking if self.decoding.remasking in ("entropy", "margin") else None

    def open(self, block: Block, step: int) -> Block:
        if not self.parts or not block.masked:
            return block
        # The parts count from where the block would begin if it held none of the prompt.
        origin = block.start - block.start % self.block_length
        stop = origin + self.parts.ceiling(block.masked[0] - origin + 1)
        return block._replace(wanted=tuple([at for at in block.masked if at < stop]))

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        return self.open(commit(block, predictions, self._choose(block, predictions, step)), step)

    def _choose(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> set[int]:
        alone = self.first_alone and self.steps_per_block > 1
        if alone and not block.steps:
            return {block.masked[0]}
        positions = block.wanted if self.parts else block.masked
        candidates = [predictions[position] for position in positions]
        if self.decoding.remasking == "random":
            draws = (uniform(b"order", self.decoding.seed, at, step) for at in positions)
            pairs = zip(candidates, draws, strict=True)
            candidates = [each._replace(odds_against=1 / draw - 1) for each, draw in pairs]
        ranked = sorted(zip(map(_RANK, candidates), positions, candidates, strict=True))
        count = self._count([candidate for _, _, candidate in ranked], block.steps - alone, alone)
        return {position for _, position, _ in ranked[: max(1, count)]}

    def _count(self, ranked: list[Prediction], steps: int, alone: bool) -> int:
        decoding = self.decoding
        if (threshold := decoding.threshold) is not None:
            return sum(prediction.confidence >= threshold for prediction in ranked)
        if (factor := decoding.factor) is not None:
            return sum(p.confidence >= 1 - factor / (n + 1) for n, p in enumerate(ranked, 1))
        if (bound := decoding.entropy_bound) is not None:
            return within_bound([each.uncertainty for each in ranked], bound)
        quota, remainder = divmod(self.block_length - alone, self.steps_per_block - alone)
        return quota + (steps < remainder)
