"""LLaDA2.1 fills masks as usual, and also replaces written tokens if its prediction changes."""

from __future__ import annotations

from engine.messages import Job
from engine.worker.lanes.rules import Block, Predictions, Rule
from engine.worker.methods.block import BlockDiffusion
from model.spans import Span

MAX_EDITING_STEPS = 16  # per block, counting only the steps after its last mask is filled


class Editing(BlockDiffusion):
    fields = BlockDiffusion.fields | {"editing_threshold", "preset"}

    def rule(self, job: Job) -> Rule:
        fill = super().rule(job)
        threshold = job.decoding.editing_threshold
        return fill if threshold is None or threshold == 1 else Edit(fill, threshold)


class Edit(Rule):
    """Wraps a mask-filling rule to also edit written tokens. A block settles only when it ends.

    `block.state` counts the steps that started with no masks left.
    """

    revises = True

    def __init__(self, fill: Rule, threshold: float) -> None:
        self.fill = fill
        self.threshold = threshold
        self.can_speculate = fill.can_speculate
        self.uncertainty = fill.uncertainty

    def open(self, block: Block, step: int) -> Block:
        return block._replace(state=0)

    def prepare(self, span: Span, block: Block) -> None:
        self.fill.prepare(span, block)

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        after = self.fill.step(block, predictions, step) if block.masked else block
        tokens = list(after.tokens)
        has_edited = False
        for position in set(block.wanted).difference(block.masked, after.masked):
            candidate = predictions[position]
            index = position - block.start
            if candidate.token != block.tokens[index] and candidate.confidence > self.threshold:
                tokens[index] = candidate.token
                has_edited = True
        editing_steps = block.state if block.masked else block.state + 1
        is_done = not block.masked and (not has_edited or editing_steps == MAX_EDITING_STEPS)
        return after._replace(
            tokens=tuple(tokens),
            wanted=() if is_done else block.unsettled,
            settled=block.stop if is_done else block.settled,
            state=editing_steps,
        )
