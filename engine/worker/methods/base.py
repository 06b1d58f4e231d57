"""The interface of a decoding method, which is all that the rest of the engine depends on."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import ClassVar

from engine.messages import Job, MethodInfo, ScoreJob
from engine.params.fields import Decoding
from engine.worker.lanes.base import Lane
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.scoring import Sample
from model.families.family import Family
from model.spans import Sampling, Span


class Method:
    # The request fields marked `by_method` that this method supports. The others are rejected with
    # a message that ends in `unsupported_reason`: "... LLaDA models, which <reason>".
    fields: ClassVar[frozenset[str]]
    unsupported_reason: ClassVar[str]
    can_draft: ClassVar[bool] = True  # whether it can write a short draft for another model

    def __init__(self, family: Family, mask_id: int | None) -> None:
        self.family = family
        self.mask_id = mask_id

    @property
    def info(self) -> MethodInfo:
        """What the parent needs in order to validate requests."""
        return MethodInfo(self.fields, self.unsupported_reason)

    def lane(self, job: Job) -> CausalLane | DiffusionLane:
        raise NotImplementedError

    def infill_lane(self, job: Job) -> Lane:
        """Return a lane for infilling. Required only if the method supports `parts`."""
        raise NotImplementedError

    def score_samples(self, job: ScoreJob, tokens: list[int]) -> Iterator[Sample]:
        """Return the samples to score. Required only if the method supports `continuations`."""
        raise NotImplementedError

    def calibration_span(
        self, prompt: Sequence[int], reply: Sequence[int], noise: float, rng: random.Random
    ) -> Span:
        """Return a text as the model sees it while decoding. `noise` is the fraction to noise."""
        raise NotImplementedError

    def draft_decoding(self, target: Decoding) -> Decoding:
        """Return the settings for drafting, given the target request's. The default is greedy."""
        return Decoding()

    def sampling(self, job: Job, uncertainty: str | None = None) -> Sampling:
        decoding = job.decoding
        # Under greedy decoding, only some families' reference code applies filters to confidence.
        is_filtered = decoding.temperature > 0 or self.family.tempered != "when sampling"
        return Sampling(
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k,
            min_p=decoding.min_p,
            seed=decoding.seed,
            tempered=decoding.confidence == "tempered" and is_filtered,
            uncertainty=uncertainty,
        )

    def steering_sampling(self, job: Job) -> Sampling:
        """Return the sampling settings for replacing a token that a constraint has rejected."""
        return self.sampling(job)
