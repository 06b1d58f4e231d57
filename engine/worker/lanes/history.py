"""Record when and how confidently each token was written, for `token_details` and `trajectory`."""

from __future__ import annotations

from engine.canvas import OPEN
from engine.messages import Candidate, Job, Step, TokenDetail
from engine.worker.lanes.base import detail_of
from engine.worker.lanes.rules import Block, Predictions


class History:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._details: dict[int, TokenDetail] = {}  # for the current block, by position
        self._steps: list[Step] = []  # not reported yet

    def begin_block(self) -> None:
        self._details = {}

    def record(self, before: Block, after: Block, predictions: Predictions, step: int) -> None:
        if self._job.token_details:
            self._details = self._details_after(before, after, predictions, step)
        if self._job.trajectory:
            self._steps.append(self._trajectory_step(after, predictions, step))

    def details_of(self, block: Block) -> tuple[TokenDetail | None, ...]:
        if not self._job.token_details:
            return ()
        return tuple(map(self._details.get, range(block.start, block.stop)))

    def take_steps(self) -> tuple[Step, ...]:
        steps = tuple(self._steps)
        self._steps = []
        return steps

    def _details_after(
        self, before: Block, after: Block, predictions: Predictions, step: int
    ) -> dict[int, TokenDetail]:
        """Return each token's details: the step when it last changed, and its last confidence."""
        old_tokens = before.shown
        positions = range(after.start, after.stop)
        sources = after.moved_from or positions
        details = {}
        for position, token, source in zip(positions, after.shown, sources, strict=True):
            if token == OPEN or source is None:
                continue
            earlier = self._details.get(source)
            prediction = predictions.get(source) if source >= before.settled else None
            has_changed = token != old_tokens[source - before.start]
            if prediction and (has_changed or token == prediction.token):
                changed_at = step if has_changed or not earlier else earlier.step
                details[position] = detail_of(token, prediction, changed_at, self._job.top_logprobs)
            elif earlier:
                details[position] = earlier
        return details

    def _trajectory_step(self, after: Block, predictions: Predictions, step: int) -> Step:
        prompt_length = len(self._job.prompt)
        count = self._job.top_logprobs or 0
        old_positions = after.moved_from or range(after.start, after.stop)
        written = dict(zip(old_positions, after.shown, strict=True))
        candidates = tuple(
            Candidate(
                position=position - prompt_length,
                token=prediction.token,
                confidence=prediction.confidence,
                top_logprobs=prediction.top_logprobs[:count],
                is_committed=written.get(position) == prediction.token,
            )
            for position, prediction in predictions.items()
        )
        return Step(step, after.start - prompt_length, after.shown, candidates)
