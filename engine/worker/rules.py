"""Which of a block's candidates a step commits."""

from __future__ import annotations

from collections.abc import Mapping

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
    ranked = sorted(predictions.items(), key=lambda item: item[1].doubt)
    count = _count(job, [prediction for _, prediction in ranked], block_step)
    return {position: prediction.token for position, prediction in ranked[: max(1, count)]}


def _count(job: Job, ranked: list[Prediction], block_step: int) -> int:
    if job.threshold is not None:
        return sum(prediction.confidence >= job.threshold for prediction in ranked)
    quota, remainder = divmod(job.block_length, job.steps_per_block)
    return quota + (block_step < remainder)
