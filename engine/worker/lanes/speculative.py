"""Left-to-right decoding that checks a drafter's block in each pass.

Each row gives the token that the model would have chosen alone, under that position's own noise.
The draft is kept for as long as it equals them, so no drafter can change a reply.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import takewhile

from engine.messages import Job, Round
from engine.worker.lanes.base import Verdict
from engine.worker.lanes.causal import CausalLane
from engine.worker.speculation.base import Draft, DraftRequest
from model.spans import Guide, Prediction, Span

_NO_DRAFT = Verdict(0, 0)


class SpeculativeLane(CausalLane):
    def __init__(self, job: Job, known_ids: frozenset[int]) -> None:
        super().__init__(job)
        self.known_ids = known_ids
        self.draft: Draft | None = None  # set from when it is drafted until it is verified
        self.guide: Guide | None = None
        self.drafting_seconds = self.drafted_at = 0.0

    @property
    def _is_decoding(self) -> bool:
        return self.history.cached >= max(self.history.settled, len(self.job.prompt))

    def wish(self, slots: range, length: int) -> DraftRequest | None:
        """None while its prompt is not in the pool, or its last draft is not verified."""
        if self.draft or not self._is_decoding:
            return None
        length = min(length, self.left - 1, len(slots) - len(self.history.tokens))
        return DraftRequest(self.key, self.history.tokens, slots, length, self.sampling)

    def receive(self, draft: Draft, seconds: float) -> None:
        tokens = list(takewhile(self.known_ids.__contains__, draft.tokens))
        if self.job.automaton:
            self.guide = self.job.automaton.for_rows(self.state, tokens, self.left)
            del tokens[len(self.guide.states) - 1 :]
        self.draft = draft._replace(tokens=tokens)
        self.drafting_seconds, self.drafted_at = seconds, time.perf_counter()

    def spans(self, slots: range | None, draft_length: int) -> list[Span]:
        if not (self.draft and self.draft.tokens and slots):
            return super().spans(slots, draft_length)
        tokens, start = [self.history.tokens[-1], *self.draft.tokens], self.history.settled
        rows = range(start, start + len(tokens))
        return [
            Span(
                tokens,
                start,
                rows,
                slots[: rows.stop],
                True,
                self.history.grid,
                self.sampling,
                guide=self.guide,
            )
        ]

    def _take(self, predictions: Sequence[Prediction]) -> None:
        draft, self.draft = self.draft, None
        if not draft:
            self.verdict = _NO_DRAFT if self._is_decoding else None
            return super()._take(predictions)
        accepted = 0
        for prediction, guess in zip(predictions, [*draft.tokens, None], strict=True):
            self._commit(prediction)
            accepted += prediction.token == guess
            if self.finished or prediction.token != guess:
                break
        self.verdict = Verdict(len(draft.tokens), accepted)
        seconds = self.drafting_seconds, time.perf_counter() - self.drafted_at
        self.rounds.append(Round(*self.verdict, *draft[1:], *seconds))
