"""Which of a block's candidates a step commits."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate

from engine.messages import Job
from model.noise import uniform
from model.spans import Prediction


def commits(
    job: Job, predictions: Mapping[int, Prediction], block_step: int, step: int
) -> dict[int, int]:
    """Tokens by position: never none. The steps count from the block's start, and the job's."""
    if job.remasking == "random":
        predictions = {
            position: prediction._replace(doubt=1 / uniform(b"order", job.seed, position, step) - 1)
            for position, prediction in predictions.items()
        }
    if job.entropy_bound is None:
        ranked = sorted(predictions.items(), key=lambda item: item[1].doubt)
    else:
        ranked = sorted(predictions.items(), key=lambda item: item[1].entropy)
    count = _count(job, [prediction for _, prediction in ranked], block_step)
    return {position: prediction.token for position, prediction in ranked[: max(1, count)]}


def _count(job: Job, ranked: list[Prediction], block_step: int) -> int:
    if job.threshold is not None:
        return sum(prediction.confidence >= job.threshold for prediction in ranked)
    if job.factor is not None:
        return sum(p.confidence >= 1 - job.factor / (n + 1) for n, p in enumerate(ranked, 1))
    if job.entropy_bound is not None:
        # In this order the largest is the last, so sum - max is the sum of those before it.
        before = accumulate((prediction.entropy for prediction in ranked[:-1]), initial=0.0)
        return sum(total <= job.entropy_bound for total in before)
    quota, remainder = divmod(job.block_length, job.steps_per_block)
    return quota + (block_step < remainder)
