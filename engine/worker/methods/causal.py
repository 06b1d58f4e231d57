"""Ordinary left-to-right (autoregressive) decoding, as in Llama and Qwen."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.messages import Job, ScoreJob
from engine.params.fields import Decoding
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.scoring import Sample, causal_samples
from engine.worker.methods.base import Method
from model.spans import Grid, Span


class Causal(Method):
    fields = frozenset({"continuations"})
    unsupported_reason = "write one token after another"

    def lane(self, job: Job) -> CausalLane:
        return CausalLane(job, self.sampling(job))

    def score_samples(self, job: ScoreJob, tokens: list[int]) -> Iterator[Sample]:
        return causal_samples(job, tokens)

    def calibration_span(
        self, prompt: Sequence[int], reply: Sequence[int], noise: float, rng: random.Random
    ) -> Span:
        return Span([*prompt, *reply], 0, wanted=(), grid=Grid(1))

    def draft_decoding(self, target: Decoding) -> Decoding:
        """Reuse the target's settings and seed, so the drafter often samples the same token."""
        return replace(target, max_nfe=None, logit_bias=None)
