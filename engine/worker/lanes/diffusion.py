"""Masked diffusion, block by block: LLaDA's algorithm with Fast-dLLM's caches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from engine.messages import OPEN, Job, Progress, TokenDetail
from engine.worker.history import History
from engine.worker.lanes import rules
from engine.worker.lanes.base import Verdict, require_finite
from model.families.family import Family
from model.spans import Prediction, Sampling, Span


class DiffusionLane:
    block: range  # the positions being decoded
    open: list[int]  # those of them that are still masked
    leftovers: dict[int, Prediction]  # the last step's predictions for those
    marks: dict[int, TokenDetail]  # for the others
    block_step: int

    history: History | None = None  # every position sees the open ones, so no K/V are final

    def __init__(self, job: Job, mask_id: int, family: Family) -> None:
        self.job, self.key, self.mask_id = job, job.key, mask_id
        self.sampling = Sampling(
            job.decoding.temperature,
            job.decoding.top_p,
            job.decoding.top_k,
            job.decoding.seed,
            family.tempered,
            rules.spread_for(job),
        )
        self.shift = int(family.shifted)
        # The row that predicts a block's first position lies before the block, where a cached
        # step cannot reach it.
        self.first_alone = family.shifted and job.decoding.cache != "none"
        self.canvas = list(job.prompt)
        self.end = len(job.prompt) + job.max_tokens
        self.state = job.automaton.start if job.automaton else 0  # at the block's start
        self.step = self.passes = 0
        self.finished = False
        self.verdict: Verdict | None = None
        self._begin_block(len(job.prompt))

    @property
    def cache_tokens(self) -> int:
        return 0 if self.job.decoding.cache == "none" else len(self.canvas)

    @property
    def at_boundary(self) -> bool:
        return self.block_step == 0 or self.job.decoding.cache == "none"

    def spans(self, slots: range | None, draft_length: int) -> list[Span]:
        """The present state, then guesses at the next ones from the predictions in hand."""
        spans = [self._guided(self._span(slots), self.open)]
        left = self.leftovers
        for ahead in range(draft_length if left else 0):
            chosen = rules.commits(
                self.job, left, self.block_step + ahead, self.step + ahead, self.first_alone
            )
            left = {at: prediction for at, prediction in left.items() if at not in chosen}
            if not left:
                break
            last = spans[-1]
            tokens = [chosen.get(at, token) for at, token in enumerate(last.tokens, last.start)]
            guess = replace(last, tokens=tokens, wanted=self._rows(left), step=last.step + 1)
            spans.append(self._guided(guess, left))
        return spans

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        """One ordinary step, and another for as long as the next guess is what came of it."""
        self.passes += 1
        self.verdict = Verdict(len(spans) - 1, 0) if self.leftovers else None
        events = self._step(dict(zip(self.open, results[0], strict=True)))
        for accepted, (guess, result) in enumerate(zip(spans[1:], results[1:], strict=True), 1):
            if self.finished or guess != self._guided(self._span(guess.slots), self.open):
                break
            events += self._step(dict(zip(self.open, result, strict=True)))
            self.verdict = Verdict(len(spans) - 1, accepted)
        return events

    def _span(self, slots: range | None) -> Span:
        if self.at_boundary:
            start, stop = 0, len(self.canvas)
        else:
            start = self.block.start
            stop = self.block.stop if self.job.decoding.cache == "dual" else len(self.canvas)
        return Span(
            self.canvas[start:stop],
            start,
            wanted=self._rows(self.open),
            slots=slots,
            keep=self.at_boundary and slots is not None,
            sampling=self.sampling,
            step=self.step,
        )

    def _guided(self, span: Span, still_open: Collection[int]) -> Span:
        if not self.job.automaton or span.stop < self.block.stop:  # or it is a piece of the prompt
            return span
        block = [OPEN if at in still_open else span.tokens[at - span.start] for at in self.block]
        guide = self.job.automaton.for_block(self.state, block, self.end - self.block.start)
        return replace(span, guide=guide)

    def _rows(self, positions: Iterable[int]) -> tuple[int, ...]:
        return tuple(position - self.shift for position in positions)

    def _step(self, predictions: dict[int, Prediction]) -> list[Progress]:
        require_finite(predictions.values())
        chosen = rules.commits(self.job, predictions, self.block_step, self.step, self.first_alone)
        for position, token in chosen.items():
            self.canvas[position] = token
            self.marks[position] = TokenDetail(predictions[position].confidence, self.step + 1)
        self.open = [position for position in self.open if position not in chosen]
        self.leftovers = {position: predictions[position] for position in self.open}
        self.step += 1
        self.block_step += 1

        # A stop token counts only once nothing before it is open: these models fill the tail first.
        settled = self.open[0] if self.open else self.block.stop
        self.finished = (
            any(token in self.job.stop_ids for token in self.canvas[self.block.start : settled])
            or settled >= self.end
            or self.step == self.job.decoding.max_nfe
        )
        events = (
            [self._progress()] if self.finished or self.job.report_steps or not self.open else []
        )
        if not self.open and not self.finished:
            if self.job.automaton:
                self.state = self.job.automaton.walk(
                    self.state, self.canvas[self.block.start : self.block.stop]
                )
            self._begin_block(self.block.stop)
        return events

    def _begin_block(self, start: int) -> None:
        self.open = list(self._next_block(start))  # by position: the prompt may hold a mask too
        self.block = range(self.open[0], self.open[-1] + 1)
        self.leftovers, self.marks, self.block_step = {}, {}, 0

    def _next_block(self, start: int) -> Sequence[int]:
        """Its masks. Also grows the canvas for them."""
        job = self.job
        end = len(job.prompt) + job.length
        block = range(start, min(start + job.block_length, end))
        if job.decoding.suffix_window is not None:
            end = min(end, block.stop + job.decoding.suffix_window)
        self.canvas += [self.mask_id] * (end - len(self.canvas))
        return block

    def _progress(self) -> Progress:
        still_open = set(self.open)
        tokens = tuple(OPEN if at in still_open else self.canvas[at] for at in self.block)
        offset = self.block.start - len(self.job.prompt)
        reused = (self.history and self.history.reused) or 0
        marks = tuple(map(self.marks.get, self.block)) if self.job.token_details else ()
        settled = (self.open[0] if self.open else self.block.stop) - len(self.job.prompt)
        return Progress(
            self.key, offset, tokens, settled, self.passes, self.finished, reused, marks
        )
