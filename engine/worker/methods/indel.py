"""LLaDA2.2 fills and edits a block as 2.1 does, and can also insert and delete tokens in it.

It does so by writing two special tokens. DELETE removes its position, and SPLIT inserts a mask
before the token that was there. The block is then truncated, or padded with masks, to its old
length.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from engine.canvas import OPEN
from engine.messages import Job, MethodInfo
from engine.worker.lanes.rules import Block, Predictions, Rule, even_share
from engine.worker.methods.block import BlockDiffusion
from model.noise import uniform
from model.spans import MIN_TEMPERATURE, Prediction, Span

# These are the authors' settings.
FILLING_STEPS = 32  # steps to fill a block's original masks, unless the request sets `steps`
MAX_EDITING_STEPS = 16  # after the last original mask is filled
MAX_STEPS = 1000
MAX_ESCAPE_ATTEMPTS = 5


class Indel(BlockDiffusion):
    fields = frozenset(
        "block_length steps threshold editing_threshold cache trajectory continuations".split()
    )
    unsupported_reason = "insert and delete tokens by a rule of their own, one block at a time"

    @property
    def info(self) -> MethodInfo:
        """The MoE router picks experts per block, so a step must never run a partial block."""
        return super().info._replace(block_unit=self.family.block_length)

    def rule(self, job: Job) -> Rule:
        delete, split = self.family.control_tokens
        return InsertAndDelete(job, self.mask, delete, split)


class _IndelState(NamedTuple):
    first_masks: int  # how many masks the block began with
    original: frozenset[int]  # the current positions of those masks, filled or not
    steps: int = 0
    editing_steps: int = 0  # consecutive steps that started with no original masks left
    seen: frozenset[tuple[int, ...]] = frozenset()  # each earlier step's result, to detect loops
    # Resampling needs full rows of logits, which are not copied to the host by default. A step that
    # must resample saves its predictions here, and runs again to get the logits.
    postponed: Predictions | None = None


class InsertAndDelete(Rule):
    can_speculate = False
    revises = True

    def __init__(self, job: Job, mask_id: int, delete: int, split: int) -> None:
        self.decoding = job.decoding
        self.filling_steps = job.steps_per_block if job.decoding.steps else FILLING_STEPS
        self.mask_id = mask_id
        self.delete = delete
        self.split = split

    def open(self, block: Block, step: int) -> Block:
        return block._replace(state=_IndelState(len(block.masked), frozenset(block.masked)))

    def prepare(self, span: Span, block: Block) -> None:
        """Also request each row's argmax, because edits are greedy even when masks are sampled."""
        is_sampled = self.decoding.temperature > 0
        # Top logprobs ignore penalties and biases, so an adjusted span needs the full logits.
        if block.state.postponed or (is_sampled and span.adjustment):
            span.with_logits = range(len(span.wanted))
        elif is_sampled:
            span.top_logprobs = span.top_logprobs or 1

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        state: _IndelState = block.state
        original_masks = len(state.original.intersection(block.masked))
        editing_steps = 0 if original_masks else state.editing_steps + 1
        is_last = editing_steps >= MAX_EDITING_STEPS or state.steps + 1 == MAX_STEPS

        proposed = state.postponed or predictions
        filled = block.masked if is_last else self._masks_to_fill(block, proposed, original_masks)
        writes = {position: proposed[position].token for position in filled}
        writes |= self._edits(block, proposed)
        if is_last:  # the last step must leave no mask
            must_resample = not {self.delete, self.split}.isdisjoint(writes.values())
        else:
            must_resample = bool(writes) and _written(block, writes) in state.seen
        if must_resample and any(row.logits is None for row in predictions.values()):
            return block._replace(state=state._replace(postponed=predictions), moved_from=())
        if must_resample and is_last:
            self._replace_control_tokens(block, writes, predictions)
        elif must_resample:
            self._escape_loop(block, writes, predictions)

        written = _written(block, writes)
        after = self._with_insertions_and_deletions(block, written)
        if is_last or (not after.masked and after.shown == block.shown):
            return after._replace(wanted=(), settled=block.stop)
        moves = enumerate(after.moved_from, block.start)
        next_state = _IndelState(
            first_masks=state.first_masks,
            original=frozenset(position for position, source in moves if source in state.original),
            steps=state.steps + 1,
            editing_steps=editing_steps,
            seen=state.seen | {written},
        )
        return after._replace(state=next_state)

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        has_moved = block.moved_from and block.moved_from[block.settled - block.start] is None
        if block.state.postponed or has_moved or prediction.token in (self.delete, self.split):
            return block
        return super().settle_next(block, prediction, step)

    def _masks_to_fill(
        self, block: Block, predictions: Predictions, original_masks: int
    ) -> Collection[int]:
        """Return the masks to fill: all whose confidence is above the threshold.

        The minimum count is this step's share of the original masks, plus the number of inserted
        masks.
        """
        state: _IndelState = block.state
        if state.steps >= self.filling_steps:
            return block.masked
        min_count = even_share(state.first_masks, self.filling_steps, state.steps)
        min_count += len(block.masked) - original_masks
        ranked = sorted(block.masked, key=lambda position: predictions[position].odds_against)
        threshold = self.decoding.threshold or 1
        confident = [
            position for position in ranked if predictions[position].confidence > threshold
        ]
        return ranked[: max(min_count, len(confident))]

    def _edits(self, block: Block, predictions: Predictions) -> dict[int, int]:
        edits = {}
        for position in set(block.wanted).difference(block.masked):
            token, confidence = self._likeliest(predictions[position])
            is_confident = confidence > (self.decoding.editing_threshold or 0)
            if is_confident and token != block.tokens[position - block.start]:
                edits[position] = token
        return edits

    def _likeliest(self, prediction: Prediction) -> tuple[int, float]:
        if not self.decoding.temperature:
            return prediction.token, prediction.confidence
        if (logits := prediction.logits) is not None:
            confidence = 1 / float((math.e ** (logits - logits.max())).sum())
            return int(logits.argmax()), confidence
        token, logprob = prediction.top_logprobs[0]
        return token, math.exp(logprob)

    def _replace_control_tokens(
        self, block: Block, writes: dict[int, int], predictions: Predictions
    ) -> None:
        banned = [self.delete, self.split]
        for position, token in writes.items():
            if token in banned:
                writes[position] = self._resample(block, position, predictions, banned, attempt=0)

    def _escape_loop(self, block: Block, writes: dict[int, int], predictions: Predictions) -> None:
        """Resample changed positions at random until the block differs from earlier steps'."""
        old = block.shown
        for attempt in range(MAX_ESCAPE_ATTEMPTS):
            changed = sorted(at for at, token in writes.items() if token != old[at - block.start])
            if not changed or _written(block, writes) not in block.state.seen:
                return
            position = changed[int(self.draw(b"escape", block, attempt) * len(changed))]
            banned = [writes[position]]
            writes[position] = self._resample(block, position, predictions, banned, attempt)

    def _resample(
        self, block: Block, position: int, predictions: Predictions, banned: list[int], attempt: int
    ) -> int:
        """Choose a token that is not `banned`: sample it for a mask, otherwise take the argmax."""
        decoding = self.decoding
        logits = predictions[position].logits
        assert logits is not None
        logits = logits.astype(float)
        logits[banned] = -math.inf
        if not decoding.temperature or position not in block.masked:
            return int(logits.argmax())
        ranked = (-logits).argsort(kind="stable")[: decoding.top_k or None]
        weights = math.e ** (
            (logits[ranked] - logits.max()) / max(decoding.temperature, MIN_TEMPERATURE)
        )
        cumulative = weights.cumsum()
        count = int(cumulative.searchsorted(decoding.top_p * cumulative[-1])) + 1
        count = min(count, len(weights[weights >= decoding.min_p]))
        draw = self.draw(b"resample %d" % position, block, attempt)
        return int(ranked[cumulative.searchsorted(draw * cumulative[count - 1])])

    def draw(self, purpose: bytes, block: Block, attempt: int) -> float:
        """Return a random number from 0 to 1. A greedy reply does not depend on its seed."""
        seed = self.decoding.seed if self.decoding.temperature else 0
        counter = block.state.steps * MAX_ESCAPE_ATTEMPTS + attempt
        return uniform(purpose, seed, block.start, counter)

    def _with_insertions_and_deletions(self, block: Block, written: tuple[int, ...]) -> Block:
        old = block.shown
        entries: list[tuple[int, int | None]] = []  # (token, old position)
        for index, token in enumerate(written):
            position = block.start + index
            if position < block.settled or token not in (self.delete, self.split):
                entries.append((token, position))
            elif token == self.split:
                entries += [(OPEN, None), (old[index], position)]
        entries += [(OPEN, None)] * (len(old) - len(entries))
        tokens, sources = zip(*entries[: len(old)], strict=True)
        return block._replace(
            tokens=tuple([self.mask_id if token == OPEN else token for token in tokens]),
            masked=tuple([at for at, token in enumerate(tokens, block.start) if token == OPEN]),
            wanted=block.unsettled,
            moved_from=sources,
        )


def _written(block: Block, writes: dict[int, int]) -> tuple[int, ...]:
    """Return the block's tokens after those writes, before any insertion or deletion."""
    return tuple([writes.get(at, token) for at, token in enumerate(block.shown, block.start)])
