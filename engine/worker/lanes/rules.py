"""Which of a block's candidates a step commits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from engine.messages import Job
from model.noise import uniform
from model.spans import Prediction


def spread_for(job: Job) -> str | None:
    """What to rank by before confidence, if anything."""
    if job.decoding.entropy_bound is not None:
        return "entropy"
    return job.decoding.remasking if job.decoding.remasking in ("entropy", "margin") else None


def commits(
    job: Job,
    predictions: Mapping[int, Prediction],
    block_step: int,
    step: int,
    first_alone: bool = False,
) -> dict[int, int]:
    """Tokens by position: never none. The steps count from the block's start, and the job's.

    With `first_alone`, a block's first step commits just its first position, as in Fast-dLLM.
    """
    if first_alone and job.steps_per_block > 1:
        if block_step == 0:
            return {min(predictions): predictions[min(predictions)].token}
        job = replace(
            job, block_length=job.block_length - 1, steps_per_block=job.steps_per_block - 1
        )
        block_step -= 1
    if job.decoding.remasking == "random":
        predictions = {
            position: prediction._replace(
                doubt=1 / uniform(b"order", job.decoding.seed, position, step) - 1
            )
            for position, prediction in predictions.items()
        }
    ranked = sorted(predictions.items(), key=lambda item: (item[1].spread, item[1].doubt))
    count = _count(job, [prediction for _, prediction in ranked], block_step)
    return {position: prediction.token for position, prediction in ranked[: max(1, count)]}


def _count(job: Job, ranked: list[Prediction], block_step: int) -> int:
    if job.decoding.threshold is not None:
        return sum(prediction.confidence >= job.decoding.threshold for prediction in ranked)
    if job.decoding.factor is not None:
        return sum(
            p.confidence >= 1 - job.decoding.factor / (n + 1) for n, p in enumerate(ranked, 1)
        )
    if job.decoding.entropy_bound is not None:
        # In this order the largest is the last, so sum - max is the sum of those before it.
        before = accumulate((prediction.spread for prediction in ranked[:-1]), initial=0.0)
        return sum(total <= job.decoding.entropy_bound for total in before)
    quota, remainder = divmod(job.block_length, job.steps_per_block)
    return quota + (block_step < remainder)
