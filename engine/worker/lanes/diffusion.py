"""A diffusion lane denoises one request's canvas, block by block.

It combines three strategies. The layout picks the positions of the next block, the cache policy
picks the tokens that a forward pass must run, and the rule turns that pass's predictions into
tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from engine.canvas import OPEN
from engine.errors import RuleError
from engine.messages import Job, Progress
from engine.worker.lanes.base import Acceptance, require_finite
from engine.worker.lanes.caching import CachePolicy, Segment
from engine.worker.lanes.guidance import Guidance
from engine.worker.lanes.history import History
from engine.worker.lanes.layouts import Layout
from engine.worker.lanes.penalties import adjustment
from engine.worker.lanes.rules import Block, Rule, candidates_at, commit
from model.spans import Image, Prediction, Sampling, Span


@dataclass(eq=False, kw_only=True)
class DiffusionLane:
    job: Job
    canvas: list[int]  # prompt and reply. Only the lane writes it; the cache policy reads it
    layout: Layout
    cache: CachePolicy
    rule: Rule
    sampling: Sampling
    mask_id: int
    end: int  # decoding is over once the positions before this are settled
    shift: int = 0  # row i - shift predicts position i
    # If set, a block's first token (its lead token) is sampled from the last row of the prefill,
    # with these settings.
    lead: Sampling | None = None
    guidance: Guidance | None = None
    block: Block = field(init=False)
    predictions: dict[int, Prediction] = field(init=False)  # from the block's last step

    def __post_init__(self) -> None:
        self.key = self.job.key
        self.step = 0
        self.passes = 0
        self.finished = False
        self.is_leading = False  # whether the next pass samples a lead token
        self.is_steered = False  # while steered, each step settles the leftmost open position
        self.acceptance: Acceptance | None = None
        self.history = History(self.job)
        self._begin_block(len(self.job.prompt))

    def spans(self, draft_length: int) -> list[Span]:
        """Return the next step's span, followed by self-speculative guesses at later steps."""
        segment = self.cache.segment()
        if self._is_prefill(segment.stop):
            return [self._prefill_span(segment)]
        span = self._step_span(segment, self.block, self.step)
        if self.guidance:
            return self.guidance.pair(span, self.cache.table.pages)
        if draft_length and self._can_guess:
            return [span, *self._guesses(segment, draft_length)]
        return [span]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        """Take one step, plus one more for each consecutive guess that turns out to be right."""
        guesses = () if self.guidance else spans[1:]
        self.passes += 1
        self.acceptance = Acceptance(len(guesses), 0) if self._can_guess else None
        self.cache.ran(spans[0].stop)
        if self._is_prefill(spans[0].stop):
            return []
        events = self._take_step(results[0])
        for accepted, guess in enumerate(guesses, 1):
            is_over = self.finished or not self.predictions
            if is_over or guess != self._step_span(self.cache.segment(), self.block, self.step):
                break
            events += self._take_step(results[accepted])
            self.acceptance = Acceptance(len(guesses), accepted)
        return events

    def _take_step(self, result: Sequence[Prediction]) -> list[Progress]:
        require_finite(result)
        job = self.job
        before = self.block
        self.predictions = dict(zip(before.wanted, result, strict=True))
        block = self._next_block(before)
        self.block = block
        self.step += 1
        self.is_leading = False
        self.history.record(before, block, self.predictions, self.step)
        self.canvas[block.start : block.stop] = block.tokens

        # A stop token counts only once it is settled, because these models fill the tail first.
        self.finished = (
            not set(job.stop_ids).isdisjoint(self.canvas[before.settled : block.settled])
            or block.settled >= self.end
            or self.step == job.decoding.max_nfe
        )
        should_report = self.finished or job.report_steps or not block.wanted
        events = [self._progress()] if should_report else []
        if not block.wanted and not self.finished:
            self._begin_block(block.stop)
        return events

    def _next_block(self, before: Block) -> Block:
        if self.is_leading:
            lead_token = candidates_at(before.wanted, self.predictions)
            block = commit(before, lead_token)._replace(steps=0)
            if block.wanted:
                block = self.rule.open(block, self.step + 1)
        else:
            block = self.rule.step(before, self.predictions, self.step)
        if self.is_steered and block.settled == before.settled:
            block = self.rule.settle_next(block, self.predictions[block.settled], self.step)
        if self.step + 1 == self.job.decoding.max_nfe:  # the last step, so settle what is written
            block = block._replace(settled=block.masked[0] if block.masked else block.stop)
        return block

    @property
    def _can_guess(self) -> bool:
        is_plain = not self.guidance and not self.is_steered
        return bool(self.predictions) and self.rule.can_speculate and is_plain

    def _guesses(self, segment: Segment, count: int) -> list[Span]:
        """Guess the next states of the block, by applying the rule to the last predictions."""
        block = self.block
        spans = []
        for step in range(self.step, self.step + count):
            if any(position not in self.predictions for position in block.wanted):
                break
            try:
                block = self.rule.step(block, self.predictions, step)
            except RuleError:  # the request fails only if a real step raises it too
                break
            if not block.wanted:
                break
            spans.append(self._step_span(segment, block, step + 1))
        return spans

    def _is_prefill(self, stop: int) -> bool:
        """Return whether a segment that ends at `stop` only fills the KV cache."""
        return stop < (self.block.start if self.is_leading else self.block.stop)

    def rewind(self, kept: int, appended: Sequence[int]) -> None:
        """Truncate the reply to `kept` tokens, add `appended`, and mask everything after that."""
        first = len(self.job.prompt) + kept
        position = first + len(appended)
        self.finished = position >= self.end or self.step == self.job.decoding.max_nfe
        if self.finished:
            return
        masks = [self.mask_id] * (len(self.canvas) - position)
        self.canvas[first:] = [*appended, *masks]
        block = self.block
        if block.start <= first and block.start < position < block.stop and not self.is_leading:
            # Stay in this block: keep the cache and the step count, but reset the rule's state.
            self._open_block(block.start, range(position, block.stop))
            self.block = self.block._replace(steps=block.steps)
            return
        del self.canvas[position:]
        start = max(self.layout.start_of(position), len(self.job.prompt))
        self._begin_block(start, kept=position - start)
        self.cache.table.drop_unsettled()

    def _begin_block(self, start: int, kept: int = 0) -> None:
        """Move to the block at `start`, whose first `kept` positions already have their tokens."""
        positions, length = self.layout.next_block(start)
        self.canvas += [self.mask_id] * (length - len(self.canvas))
        self.is_leading = self.lead is not None and self.layout.opens_at(positions[kept])
        self._open_block(positions[0], positions[kept:])
        self.cache.begin_block(range(self.block.start, self.block.stop), self.is_leading)

    def _open_block(self, start: int, positions: Sequence[int]) -> None:
        masked = tuple(positions)  # tracked by position, as the prompt may contain a mask token
        tokens = tuple(self.canvas[start : masked[-1] + 1])
        block = Block(
            start, tokens, writable=masked, masked=masked, wanted=masked, settled=masked[0]
        )
        if self.is_leading:
            self.block = block._replace(wanted=masked[:1])
        else:
            self.block = self.rule.open(block, self.step)
        self.predictions = {}
        self.history.begin_block()

    def _prefill_span(self, segment: Segment) -> Span:
        start = segment.start
        stop = segment.stop
        prompt = self.job.prompt  # the canvas has digests in place of an image's tokens
        tokens = [*prompt[start:stop], *self.canvas[max(start, len(prompt)) : stop]]
        span = self._span_of(segment, tokens, wanted=[stop - 1])  # a span must want some row
        span.images = [
            Image(positions, picture.size, picture.pixels)
            for positions, picture in self.job.pictures
            if start <= positions.start < stop
        ]
        return span

    def _step_span(self, segment: Segment, block: Block, step: int) -> Span:
        job = self.job
        tokens = self.canvas[segment.start : segment.stop]
        if segment.stop > block.start:
            tokens[block.start - segment.start : block.stop - segment.start] = block.tokens
        shift = 1 if self.is_leading else self.shift
        rows = [position - shift for position in block.wanted] if shift else block.wanted
        span = self._span_of(segment, tokens, wanted=rows)
        span.step = step
        span.top_logprobs = job.top_logprobs
        if self.is_steered:
            span.with_logits = (block.wanted.index(block.settled),)
        if job.decoding.is_adjusted:
            offsets = [position - len(job.prompt) for position in block.wanted]
            written = self._written(block) if job.decoding.is_penalized else ()
            span.adjustment = adjustment(job, self._prompt_tokens, written, offsets)
        if self.is_leading and self.lead:
            span.sampling = self.lead
        else:
            span.sampling = self.sampling
            self.rule.prepare(span, block)
        return span

    def _span_of(self, segment: Segment, tokens: list[int], wanted: Sequence[int]) -> Span:
        return Span(
            tokens,
            segment.start,
            wanted,
            pages=segment.pages,
            keep=segment.keep,
            grid=segment.grid,
            window_pages=self.cache.table.window.pages,
            is_context=segment.is_context,
        )

    @cached_property
    def _prompt_tokens(self) -> tuple[int, ...]:
        """The prompt's tokens that the repetition penalty counts."""
        return tuple(set(self.job.prompt) - {*self.job.stop_ids, self.mask_id})

    def _written(self, block: Block) -> list[int]:
        """Return the reply's tokens that penalties count. Stop tokens are padding, so skip them."""
        in_block = block.shown[: block.settled - block.start] if self.rule.revises else block.shown
        tokens = [*self.canvas[len(self.job.prompt) : block.start], *in_block]
        return [token for token in tokens if token != OPEN and token not in self.job.stop_ids]

    def _progress(self) -> Progress:
        block = self.block
        prompt_length = len(self.job.prompt)
        return Progress(
            self.key,
            offset=block.start - prompt_length,
            tokens=block.shown,
            settled=block.settled - prompt_length,
            nfe=self.passes,
            finished=self.finished,
            cached_tokens=self.cache.table.reused or 0,
            details=self.history.details_of(block),
            steps=self.history.take_steps(),
        )
