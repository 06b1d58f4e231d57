"""Masked diffusion, block by block: LLaDA's algorithm with Fast-dLLM's caches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.messages import OPEN, Job, Progress
from engine.worker import rules
from model.spans import Prediction, Sampling, Span


class DiffusionLane:
    block: range  # the positions being decoded
    open: list[int]  # those of them that are still masked
    block_step: int

    def __init__(self, job: Job, mask_id: int) -> None:
        self.job, self.key, self.mask_id = job, job.key, mask_id
        self.sampling = Sampling(job.temperature, job.top_p, job.top_k, job.seed)
        self.canvas = list(job.prompt)
        self.step = self.passes = 0
        self.finished = False
        self._begin_block(len(job.prompt))

    @property
    def cache_tokens(self) -> int:
        return 0 if self.job.cache == "none" else len(self.canvas)

    @property
    def at_boundary(self) -> bool:
        return self.block_step == 0 or self.job.cache == "none"

    def spans(self, slots: range | None) -> list[Span]:
        if self.at_boundary:
            start, stop = 0, len(self.canvas)
        else:
            start = self.block.start
            stop = self.block.stop if self.job.cache == "dual" else len(self.canvas)
        return [
            Span(
                self.canvas[start:stop],
                start,
                wanted=tuple(self.open),
                slots=slots,
                keep=self.at_boundary,
                sampling=self.sampling,
                step=self.step,
            )
        ]

    def advance(self, results: Sequence[Sequence[Prediction]]) -> list[Progress]:
        self.passes += 1
        return self._step(dict(zip(self.open, results[0], strict=True)))

    def _step(self, predictions: dict[int, Prediction]) -> list[Progress]:
        if any(math.isnan(prediction.doubt) for prediction in predictions.values()):
            raise FloatingPointError("the model's logits are not finite; try another --dtype")
        chosen = rules.commits(self.job, predictions, self.block_step, self.step)
        for position, token in chosen.items():
            self.canvas[position] = token
        self.open = [position for position in self.open if position not in chosen]
        self.step += 1
        self.block_step += 1

        # A stop token counts only once nothing before it is open: these models fill the tail first.
        settled = self.open[0] if self.open else self.block.stop
        self.finished = (
            any(token in self.job.stop_ids for token in self.canvas[self.block.start : settled])
            or settled >= len(self.job.prompt) + self.job.max_tokens
            or self.step == self.job.max_nfe
        )
        events = (
            [self._progress()] if self.finished or self.job.report_steps or not self.open else []
        )
        if not self.open and not self.finished:
            self._begin_block(self.block.stop)
        return events

    def _begin_block(self, start: int) -> None:
        job = self.job
        end = len(job.prompt) + job.length
        self.block = range(start, min(start + job.block_length, end))
        if job.suffix_window is not None:
            end = min(end, self.block.stop + job.suffix_window)
        self.canvas += [self.mask_id] * (end - len(self.canvas))
        self.open = list(self.block)  # by position: the prompt may hold the mask's id too
        self.block_step = 0

    def _progress(self) -> Progress:
        still_open = set(self.open)
        tokens = tuple(OPEN if at in still_open else self.canvas[at] for at in self.block)
        offset = self.block.start - len(self.job.prompt)
        return Progress(self.key, offset, tokens, self.passes, self.finished)
