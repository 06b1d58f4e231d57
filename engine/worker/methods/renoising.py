"""DiffusionGemma has no mask token. It starts from random tokens and renoises uncertain ones.

Each step is also fed the previous step's probabilities (self-conditioning).
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from engine.messages import Job
from engine.params.fields import Decoding
from engine.worker.lanes.caching import StoredContext
from engine.worker.lanes.diffusion import DiffusionLane
from engine.worker.lanes.layouts import GridBlocks
from engine.worker.lanes.rules import Block, Predictions, Rule, within_bound
from engine.worker.methods.base import Method
from model.noise import noise_key
from model.spans import GREEDY, Grid, Prediction, Sampling, Span


class Renoising(Method):
    fields = frozenset(
        """
        block_length entropy_bound max_denoising_steps t_max t_min stability_threshold
        confidence_threshold trajectory
        """.split()
    )
    unsupported_reason = "have no masks, and redraw a whole canvas until it stops changing"
    can_draft = False

    @property
    def vocab_size(self) -> int:
        assert self.family.architecture
        return self.family.architecture.vocab_size

    def lane(self, job: Job) -> DiffusionLane:
        canvas = list(job.prompt)
        # All images have the same placeholder tokens. The prefix cache must see their digests.
        for positions, picture in job.pictures:
            canvas[positions.start : positions.stop] = [picture.digest] * len(positions)
        layout = GridBlocks.for_job(job, self.family.grid(len(job.prompt), job.block_length))
        cache = StoredContext(canvas, Grid(1), layout.end)
        cache.table.images = [positions for positions, _ in job.pictures]
        return DiffusionLane(
            job=job,
            canvas=canvas,
            layout=layout,
            cache=cache,
            rule=Renoise(job.decoding, self.vocab_size),
            sampling=self.sampling(job, "entropy"),
            mask_id=0,  # a placeholder, which the rule overwrites with noise
            end=len(job.prompt) + job.max_tokens,
        )

    def steering_sampling(self, job: Job) -> Sampling:
        """Steer greedily, because this model's final text is its argmax and not its samples."""
        return GREEDY

    def calibration_span(
        self, prompt: Sequence[int], reply: Sequence[int], noise: float, rng: random.Random
    ) -> Span:
        noised = [rng.randrange(self.vocab_size) if rng.random() < noise else t for t in reply]
        return Span([*prompt, *noised], 0, wanted=())


class _CanvasState(NamedTuple):
    steps: int = 0  # since the canvas was last all noise
    stable_steps: int = 0  # consecutive steps in which the argmax tokens have not changed


@dataclass
class Renoise(Rule):
    """Keep the samples with the lowest entropies, and replace all other tokens with new noise."""

    decoding: Decoding
    vocab_size: int
    can_speculate = False  # since a step needs the probabilities of the one before it
    revises = True

    def open(self, block: Block, step: int) -> Block:
        """Fill the unsettled positions with noise, and reset self-conditioning.

        Settled tokens are kept, but their rows are still wanted for self-conditioning.
        """
        kept = block.tokens[: block.settled - block.start]
        tokens = (*kept, *self.noise(block, step)[len(kept) :])
        wanted = tuple(range(block.start, block.stop))
        return block._replace(tokens=tokens, wanted=wanted, state=_CanvasState())

    def prepare(self, span: Span, block: Block) -> None:
        steps = block.state.steps
        span.sampling = span.sampling._replace(schedule_temperature=self._temperature(steps))
        span.reads_step_state = steps > 0

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        decoding = self.decoding
        kept = block.tokens[: block.settled - block.start]
        rows = [predictions[position] for position in block.wanted if position >= block.settled]
        entropies = [row.uncertainty for row in rows]
        likeliest = (*kept, *[row.token for row in rows])
        state = _CanvasState(
            steps=block.state.steps + 1,
            stable_steps=block.state.stable_steps + 1 if likeliest == block.preview else 0,
        )
        is_stable = state.stable_steps >= (decoding.stability_threshold or 0)
        is_confident = fmean(entropies) < (decoding.confidence_threshold or 0)
        block = block._replace(masked=(), preview=likeliest, state=state)
        if (is_stable and is_confident) or state.steps == decoding.max_denoising_steps:
            return block._replace(tokens=likeliest, wanted=(), settled=block.stop)

        tokens = self.noise(block, step + 1)[len(kept) :]
        ranked = sorted(range(len(rows)), key=entropies.__getitem__)
        for index in ranked[: within_bound(sorted(entropies), decoding.entropy_bound or 0)]:
            tokens[index] = rows[index].draw
        return block._replace(tokens=(*kept, *tokens))

    def settle_next(self, block: Block, prediction: Prediction, step: int) -> Block:
        tokens = list(block.tokens)
        tokens[block.settled - block.start] = prediction.token
        settled = block.settled + 1
        wanted = block.wanted if settled < block.stop else ()
        return block._replace(tokens=tuple(tokens), wanted=wanted, settled=settled)

    def noise(self, block: Block, step: int) -> list[int]:
        """Return a random token for each position. A greedy reply does not depend on its seed."""
        seed = self.decoding.seed if self.decoding.temperature else 0
        rng = random.Random(noise_key(b"canvas", seed, block.start, step))
        return rng.choices(range(self.vocab_size), k=len(block.tokens))

    def _temperature(self, steps: int) -> float:
        low = self.decoding.t_min
        high = self.decoding.t_max
        max_steps = self.decoding.max_denoising_steps
        assert low is not None and high and max_steps
        return low + (high - low) * (max_steps - steps) / max_steps
