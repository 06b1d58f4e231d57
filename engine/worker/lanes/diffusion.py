"""A diffusion lane denoises block by block, with a layout, a cache policy and an update rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.canvas import OPEN
from engine.messages import Job, Progress, TokenDetail
from engine.worker.lanes.base import Acceptance, require_finite
from engine.worker.lanes.caching import CachePolicy, Part
from engine.worker.lanes.layouts import Layout
from engine.worker.lanes.rules import Block, UpdateRule
from model.spans import Guide, Prediction, Sampling, Span


@dataclass(eq=False)
class DiffusionLane:
    job: Job
    layout: Layout
    cache: CachePolicy
    rule: UpdateRule
    sampling: Sampling
    mask_id: int
    end: int  # decoding is over once the positions before this are settled
    shift: int = 0  # row i - shift predicts position i
    block: Block = field(init=False)
    predictions: dict[int, Prediction] = field(init=False)  # of the block's last step
    details: dict[int, TokenDetail] = field(init=False)

    def __post_init__(self) -> None:
        self.key, self.canvas = self.job.key, self.cache.table.tokens
        self.state = self.job.automaton.start if self.job.automaton else 0  # at the block's start
        self.step = self.passes = 0
        self.finished = False
        self.acceptance: Acceptance | None = None
        self._begin_block(len(self.job.prompt))

    def spans(self, draft_length: int) -> list[Span]:
        """Give the present block's span, then guesses at the next steps' from the last pass."""
        part = self.cache.part()
        if part.stop < self.block.stop:  # a piece of a long prompt; a pass must want something
            tokens = self.canvas[part.start : part.stop]
            return [Span(tokens, part.start, [part.stop - 1], part.pages, part.keep, part.grid)]
        block, spans = self.block, [self._span(part, self.block, self.step)]
        for step in range(self.step, self.step + draft_length) if self.predictions else ():
            block = self.rule(block, self.predictions, step)
            if not block.wanted or any(at not in self.predictions for at in block.wanted):
                break
            spans.append(self._span(part, block, step + 1))
        return spans

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        """Take one step, and another for as long as the next guess is what came of it."""
        self.passes += 1
        self.acceptance = Acceptance(len(spans) - 1, 0) if self.predictions else None
        self.cache.ran(spans[0].stop)
        if spans[0].stop < self.block.stop:
            return []
        events = self._take_step(results[0])
        for accepted, (guess, result) in enumerate(zip(spans[1:], results[1:], strict=True), 1):
            if self.finished or guess != self._span(self.cache.part(), self.block, self.step):
                break
            events += self._take_step(result)
            self.acceptance = Acceptance(len(spans) - 1, accepted)
        return events

    def _take_step(self, result: Sequence[Prediction]) -> list[Progress]:
        require_finite(result)
        job, before = self.job, self.block
        self.predictions = dict(zip(before.wanted, result, strict=True))
        block = self.block = self.rule(before, self.predictions, self.step)
        self.canvas[block.start : block.stop] = block.tokens
        self.step += 1
        if job.token_details:
            self._note_details(before)

        # A stop token counts only once it is settled, because these models fill the tail first.
        self.finished = (
            not set(job.stop_ids).isdisjoint(self.canvas[before.settled : block.settled])
            or block.settled >= self.end
            or self.step == job.decoding.max_nfe
        )
        events = [self._progress()] if self.finished or job.report_steps or not block.wanted else []
        if not block.wanted and not self.finished:
            if job.automaton:
                self.state = job.automaton.walk(self.state, block.tokens)
            self._begin_block(block.stop)
        return events

    def _begin_block(self, start: int) -> None:
        positions, length = self.layout.next_block(start)
        self.canvas += [self.mask_id] * (length - len(self.canvas))
        masked = tuple(positions)  # by position, because the prompt may hold a mask too
        extent = range(masked[0], masked[-1] + 1)
        tokens = tuple(self.canvas[extent.start : extent.stop])
        self.block = Block(extent.start, tokens, masked, wanted=masked, settled=extent.start)
        self.cache.begin_block(extent)
        self.predictions, self.details = {}, {}

    def _span(self, part: Part, block: Block, step: int) -> Span:
        tokens = self.canvas[part.start : part.stop]
        tokens[block.start - part.start : block.stop - part.start] = block.tokens
        wanted = [at - self.shift for at in block.wanted] if self.shift else block.wanted
        return Span(
            tokens, part.start, wanted, part.pages, part.keep, part.grid, self.sampling, step,
            guide=self._guide(block),
        )  # fmt: skip

    def _guide(self, block: Block) -> Guide | None:
        if not self.job.automaton:
            return None
        pinned = _with_open(block, block.wanted)
        return self.job.automaton.for_block(self.state, pinned, self.end - block.start)

    def _note_details(self, before: Block) -> None:
        old, new = (_with_open(block, block.masked) for block in (before, self.block))
        for at, prediction in self.predictions.items():
            if new[at - before.start] != old[at - before.start]:
                self.details[at] = TokenDetail(prediction.confidence, self.step)

    def _progress(self) -> Progress:
        block, prompt = self.block, len(self.job.prompt)
        positions = range(block.start, block.stop) if self.job.token_details else ()
        return Progress(
            self.key,
            offset=block.start - prompt,
            tokens=_with_open(block, block.masked),
            settled=block.settled - prompt,
            nfe=self.passes,
            finished=self.finished,
            cached_tokens=self.cache.table.reused or 0,
            details=tuple(map(self.details.get, positions)),
        )


def _with_open(block: Block, positions: Sequence[int]) -> tuple[int, ...]:
    tokens = list(block.tokens)
    for position in positions:
        tokens[position - block.start] = OPEN
    return tuple(tokens)
