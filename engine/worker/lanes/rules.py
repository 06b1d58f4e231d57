"""An update rule is a pure function from a block and its predictions to the next block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Protocol

from engine.params.fields import Decoding
from model.noise import uniform
from model.spans import Prediction

_RANK = attrgetter("uncertainty", "odds_against")


class Block(NamedTuple):
    """A block is the part of a canvas that is being decoded. It is done when nothing is wanted."""

    start: int
    tokens: tuple[int, ...]  # as the model is to see them
    masked: tuple[int, ...]  # the positions that have no token yet
    wanted: tuple[int, ...]  # the positions that the next step needs predictions for
    settled: int  # no position before this one will change again
    steps: int = 0  # that it has had

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class UpdateRule(Protocol):
    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        """`predictions` covers the wanted positions, and `step` counts from the job's start."""


@dataclass(frozen=True)
class Unmask:
    """Each step commits the surest candidates, at least one, and a committed token is final."""

    decoding: Decoding
    block_length: int
    steps_per_block: int
    first_alone: bool = False  # a block's first step commits just its first position

    @property
    def uncertainty(self) -> str | None:
        """Candidates are ranked by this measure before their confidence, if by any."""
        if self.decoding.entropy_bound is not None:
            return "entropy"
        return self.decoding.remasking if self.decoding.remasking in ("entropy", "margin") else None

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        chosen, tokens = self._choose(block, predictions, step), list(block.tokens)
        for position in chosen:
            tokens[position - block.start] = predictions[position].token
        masked = tuple([position for position in block.masked if position not in chosen])
        settled = masked[0] if masked else block.stop
        return Block(block.start, tuple(tokens), masked, masked, settled, block.steps + 1)

    def _choose(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> set[int]:
        alone = self.first_alone and self.steps_per_block > 1
        if alone and not block.steps:
            return {block.masked[0]}
        candidates = [predictions[position] for position in block.masked]
        if self.decoding.remasking == "random":
            draws = (uniform(b"order", self.decoding.seed, at, step) for at in block.masked)
            pairs = zip(candidates, draws, strict=True)
            candidates = [each._replace(odds_against=1 / draw - 1) for each, draw in pairs]
        ranked = sorted(zip(map(_RANK, candidates), block.masked, candidates, strict=True))
        count = self._count([candidate for _, _, candidate in ranked], block.steps - alone, alone)
        return {position for _, position, _ in ranked[: max(1, count)]}

    def _count(self, ranked: list[Prediction], steps: int, alone: bool) -> int:
        decoding = self.decoding
        if (threshold := decoding.threshold) is not None:
            return sum(prediction.confidence >= threshold for prediction in ranked)
        if (factor := decoding.factor) is not None:
            return sum(p.confidence >= 1 - factor / (n + 1) for n, p in enumerate(ranked, 1))
        if (bound := decoding.entropy_bound) is not None:
            # In this order the largest is the last, so sum - max is the sum of those before it.
            before = accumulate((each.uncertainty for each in ranked[:-1]), initial=0.0)
            return sum(total <= bound for total in before)
        quota, remainder = divmod(self.block_length - alone, self.steps_per_block - alone)
        return quota + (steps < remainder)
