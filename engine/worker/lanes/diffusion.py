"""A diffusion lane denoises block by block, with a layout, a cache policy and an update rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from engine.canvas import OPEN
from engine.messages import Job, Progress, TokenDetail
from engine.worker.lanes.base import Acceptance, detail_of, require_finite
from engine.worker.lanes.caching import CachePolicy, Part
from engine.worker.lanes.guidance import Guidance
from engine.worker.lanes.layouts import Layout
from engine.worker.lanes.penalties import adjustment
from engine.worker.lanes.rules import Block, UpdateRule, commit
from model.spans import Prediction, Sampling, Span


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
    # With this, the context's last row gives a block's first token, where the context ends there.
    lead: Sampling | None = None
    guidance: Guidance | None = None
    block: Block = field(init=False)
    predictions: dict[int, Prediction] = field(init=False)  # of the block's last step
    details: dict[int, TokenDetail] = field(init=False)

    def __post_init__(self) -> None:
        self.key, self.canvas = self.job.key, self.cache.table.tokens
        self.is_steered = False  # if so, each step settles the first position that is not
        self.step = self.passes = 0
        self.finished = self.is_leading = False
        self.acceptance: Acceptance | None = None
        self._begin_block(len(self.job.prompt))

    def spans(self, draft_length: int) -> list[Span]:
        """Give the present block's span, then guesses at the next steps' from the last pass."""
        part, block = self.cache.part(), self.block
        if self._is_prefill(part.stop):  # a pass must want something
            return [self._span_of(part, self.canvas[part.start : part.stop], [part.stop - 1])]
        spans = [self._span(part, block, self.step)]
        if self.guidance:
            return self.guidance.pair(spans[0], self.cache.table.pages)
        for step in range(self.step, self.step + draft_length) if self._can_guess else ():
            if any(at not in self.predictions for at in block.wanted):
                break
            block = self.rule(block, self.predictions, step)
            if not block.wanted:
                break
            spans.append(self._span(part, block, step + 1))
        return spans

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        """Take one step, and another for as long as the next guess is what came of it."""
        guesses = () if self.guidance else spans[1:]
        self.passes += 1
        self.acceptance = Acceptance(len(guesses), 0) if self._can_guess else None
        self.cache.ran(spans[0].stop)
        if self._is_prefill(spans[0].stop):
            return []
        events = self._take_step(results[0])
        for accepted, guess in enumerate(guesses, 1):
            is_over = self.finished or not self.predictions
            if is_over or guess != self._span(self.cache.part(), self.block, self.step):
                break
            events += self._take_step(results[accepted])
            self.acceptance = Acceptance(len(guesses), accepted)
        return events

    @property
    def _can_guess(self) -> bool:
        """A step that is conditioned on the one before it cannot run beside that one."""
        return bool(self.predictions) and not (
            self.guidance or self.rule.conditions or self.is_steered
        )

    def _is_prefill(self, stop: int) -> bool:
        """Say whether a part that ends there only fills the cache."""
        return stop < (self.block.start if self.is_leading else self.block.stop)

    def _take_step(self, result: Sequence[Prediction]) -> list[Progress]:
        require_finite(result)
        job, before = self.job, self.block
        self.predictions = dict(zip(before.wanted, result, strict=True))
        if self.is_leading:
            block = commit(before, self.predictions, before.wanted)._replace(steps=0)
            block = self.rule.open(block, self.step + 1) if block.wanted else block
        else:
            block = self.rule(before, self.predictions, self.step)
        if self.is_steered and block.settled == before.settled:
            block = self.rule.settle_next(block, self.predictions[block.settled], self.step)
        self.step, self.is_leading = self.step + 1, False
        if self.step == job.decoding.max_nfe:  # so nothing will change again
            block = block._replace(settled=block.masked[0] if block.masked else block.stop)
        self.block = block
        if job.token_details:
            self._note_details(before)
        self.canvas[block.start : block.stop] = block.tokens

        # A stop token counts only once it is settled, because these models fill the tail first.
        self.finished = (
            not set(job.stop_ids).isdisjoint(self.canvas[before.settled : block.settled])
            or block.settled >= self.end
            or self.step == job.decoding.max_nfe
        )
        events = [self._progress()] if self.finished or job.report_steps or not block.wanted else []
        if not block.wanted and not self.finished:
            self._begin_block(block.stop)
        return events

    def rewind(self, kept: int, more: Sequence[int]) -> None:
        """Keep that many tokens of the reply, and go on after `more`. All else is masked again."""
        first = len(self.job.prompt) + kept
        position = first + len(more)
        self.finished = position >= self.end or self.step == self.job.decoding.max_nfe
        if self.finished:
            return
        self.canvas[first:] = [*more, *[self.mask_id] * (len(self.canvas) - position)]
        block = self.block
        if block.start <= first and block.start < position < block.stop and not self.is_leading:
            # The cache stays. A model that conditions itself forgets the tokens that were rejected.
            self._open_block(block.start, range(position, block.stop))
            if not self.rule.conditions:
                self.block = self.block._replace(steps=block.steps)
            return
        del self.canvas[position:]
        start = max(self.layout.start_of(position), len(self.job.prompt))
        self._begin_block(start, kept=position - start)
        self.cache.table.drop_unsettled()

    def _begin_block(self, start: int, kept: int = 0) -> None:
        """Its first `kept` positions already have their tokens."""
        positions, length = self.layout.next_block(start)
        self.canvas += [self.mask_id] * (length - len(self.canvas))
        self.is_leading = self.lead is not None and self.layout.opens_at(positions[kept])
        self._open_block(positions[0], positions[kept:])
        self.cache.begin_block(range(self.block.start, self.block.stop), self.is_leading)

    def _open_block(self, start: int, positions: Sequence[int]) -> None:
        masked = tuple(positions)  # by position, because the prompt may hold a mask too
        tokens = tuple(self.canvas[start : masked[-1] + 1])
        block = Block(start, tokens, masked, wanted=masked, settled=masked[0])
        if self.is_leading:
            self.block = block._replace(wanted=masked[:1])
        else:
            self.block = self.rule.open(block, self.step)
        self.predictions = {}
        self.details = {}

    def _span(self, part: Part, block: Block, step: int) -> Span:
        tokens = self.canvas[part.start : part.stop]
        if part.stop > block.start:
            tokens[block.start - part.start : block.stop - part.start] = block.tokens
        shift = 1 if self.is_leading else self.shift
        span = self._span_of(
            part, tokens, [at - shift for at in block.wanted] if shift else block.wanted
        )
        span.sampling = self.lead if self.is_leading and self.lead else self.sampling
        job, span.step = self.job, step
        if self.is_steered:
            span.logits_row = block.wanted.index(block.settled)
        span.top_logprobs = job.top_logprobs
        if job.decoding.is_adjusted:
            places = [at - len(job.prompt) for at in block.wanted]
            written = self._written(block) if job.decoding.is_penalized else ()
            span.adjustment = adjustment(job, self._prompted, written, places)
        if self.rule.conditions:
            span.sampling = self.sampling._replace(schedule_temperature=block.schedule_temperature)
            span.conditioned = block.steps > 0
        return span

    def _span_of(self, part: Part, tokens: list[int], wanted: Sequence[int]) -> Span:
        window = self.cache.table.window.pages
        return Span(
            tokens, part.start, wanted, part.pages, part.keep, part.grid, window_pages=window
        )

    @cached_property
    def _prompted(self) -> tuple[int, ...]:
        """These are the prompt's tokens that a penalty counts."""
        return tuple(set(self.job.prompt) - {*self.job.stop_ids, self.mask_id})

    def _written(self, block: Block) -> list[int]:
        """Give the tokens that penalties count. The stop tokens that fill a canvas are spared."""
        own = _shown(block)[: block.settled - block.start if self.rule.revises else None]
        tokens = [*self.canvas[len(self.job.prompt) : block.start], *own]
        return [token for token in tokens if token != OPEN and token not in self.job.stop_ids]

    def _note_details(self, before: Block) -> None:
        """A token has the step in which it last changed, and its latest confidence."""
        old, new = _shown(before), _shown(self.block)
        for at, prediction in self.predictions.items():
            token = new[at - before.start]
            has_changed = token != old[at - before.start]
            if at >= before.settled and (has_changed or token == prediction.token):
                step = self.step if has_changed else self.details[at].step
                self.details[at] = detail_of(prediction, step)

    def _progress(self) -> Progress:
        block, prompt = self.block, len(self.job.prompt)
        positions = range(block.start, block.stop) if self.job.token_details else ()
        return Progress(
            self.key,
            offset=block.start - prompt,
            tokens=_shown(block),
            settled=block.settled - prompt,
            nfe=self.passes,
            finished=self.finished,
            cached_tokens=self.cache.table.reused or 0,
            details=tuple(map(self.details.get, positions)),
        )


def _shown(block: Block) -> tuple[int, ...]:
    return block.likeliest or _with_open(block.tokens, block.start, block.masked)


def _with_open(tokens: Sequence[int], start: int, positions: Sequence[int]) -> tuple[int, ...]:
    opened = list(tokens)
    for position in positions:
        opened[position - start] = OPEN
    return tuple(opened)
