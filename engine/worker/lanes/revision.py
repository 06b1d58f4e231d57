"""These update rules change tokens that they have shown, so a block settles only when it ends."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from engine.params.fields import Decoding
from engine.worker.lanes.rules import Block, Unmask, UpdateRule, commit, within_bound
from model.noise import noise_key
from model.spans import Prediction

MOST_EDITING_STEPS = 16  # after a block's last mask is filled


@dataclass(frozen=True)
class Edit(UpdateRule):
    """LLaDA2.1 fills masks as usual, and also replaces each token that it is sure is wrong."""

    fill: Unmask
    threshold: float
    revises = True

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        candidates = {at: predictions[at] for at in block.wanted if at not in block.masked}
        others = {
            at: p for at, p in candidates.items() if p.token != block.tokens[at - block.start]
        }
        edits = {at: p for at, p in others.items() if p.confidence > self.threshold}
        after = self.fill(block, predictions, step) if block.masked else block
        tokens, editing_steps = list(after.tokens), block.streak + (not block.masked)
        for position, prediction in edits.items():
            tokens[position - block.start] = prediction.token
        is_done = not block.masked and (not edits or editing_steps == MOST_EDITING_STEPS)
        return after._replace(
            tokens=tuple(tokens),
            wanted=() if is_done else tuple(range(block.settled, block.stop)),
            settled=block.stop if is_done else block.settled,
            streak=editing_steps,
        )

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        position = block.settled
        if position in block.masked:
            block = commit(block, {position: prediction}, [position])._replace(steps=block.steps)
        return block._replace(settled=position + 1, wanted=tuple(range(position + 1, block.stop)))


@dataclass(frozen=True)
class Renoise(UpdateRule):
    """DiffusionGemma keeps the samples that it is surest of, and draws all others at random again.

    The text is the likeliest tokens of the last step, and not the samples.
    """

    decoding: Decoding
    vocab_size: int
    conditions = revises = True

    def open(self, block: Block, step: int) -> Block:
        """Settled tokens stay. Their rows are wanted all the same, since each conditions itself."""
        kept = block.tokens[: block.settled - block.start]
        tokens = (*kept, *self.noise(block, step)[len(kept) :])
        wanted = range(block.start, block.stop)
        return block._replace(
            tokens=tokens, wanted=tuple(wanted), schedule_temperature=self._temperature(0)
        )

    def __call__(self, block: Block, predictions: Mapping[int, Prediction], step: int) -> Block:
        decoding = self.decoding
        rows = [predictions[at] for at in block.wanted if at >= block.settled]
        kept = block.tokens[: block.settled - block.start]
        entropies = [row.uncertainty for row in rows]
        tokens = self.noise(block, step + 1)[len(kept) :]
        ranked = sorted(range(len(rows)), key=entropies.__getitem__)
        for index in ranked[: within_bound(sorted(entropies), decoding.entropy_bound or 0)]:
            tokens[index] = rows[index].draw
        likeliest, steps = (*kept, *[row.token for row in rows]), block.steps + 1
        streak = block.streak + 1 if likeliest == block.likeliest else 0
        is_stable = streak >= (decoding.stability_threshold or 0)
        is_sure = fmean(entropies) < (decoding.confidence_threshold or 0)
        if (is_stable and is_sure) or steps == decoding.max_denoising_steps:
            return Block(block.start, likeliest, (), (), block.stop, steps)
        progress = block.settled, steps, likeliest, streak, self._temperature(steps)
        return Block(block.start, (*kept, *tokens), (), block.wanted, *progress)

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        tokens = list(block.tokens)
        tokens[block.settled - block.start] = prediction.token
        settled = block.settled + 1
        wanted = block.wanted if settled < block.stop else ()
        return block._replace(tokens=tuple(tokens), wanted=wanted, settled=settled)

    def noise(self, block: Block, step: int) -> list[int]:
        """Give a random token for each position. A greedy reply does not depend on its seed."""
        seed = self.decoding.seed if self.decoding.temperature else 0
        draws = random.Random(noise_key(b"canvas", seed, block.start, step))
        return draws.choices(range(self.vocab_size), k=len(block.tokens))

    def _temperature(self, steps: int) -> float:
        low = self.decoding.t_min
        high = self.decoding.t_max
        most = self.decoding.max_denoising_steps
        assert low is not None and high and most
        return low + (high - low) * (most - steps) / most
