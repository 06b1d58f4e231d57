"""A causal lane decodes left to right, and verifies a draft in each pass if it has one.

Each row samples the token that the model would have chosen without a draft, using that position's
own noise. Draft tokens are accepted only while they equal those tokens, so a proposer cannot change
the output.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import takewhile

from engine.messages import Job, Progress, Round, TokenDetail
from engine.proposers.base import Draft, DraftRequest
from engine.worker.lanes.base import Acceptance, detail_of, require_finite
from engine.worker.lanes.caching import ExactCache
from engine.worker.lanes.penalties import adjustment
from engine.worker.lanes.prediction import PredictedOutput
from model.spans import Grid, Prediction, Sampling, Span

REPORT_EVERY = 32  # tokens between progress reports, unless the job asks for every step
_NO_DRAFT = Acceptance(0, 0)


class CausalLane:
    def __init__(self, job: Job, sampling: Sampling) -> None:
        self.job = job
        self.key = job.key
        self.sampling = sampling
        self.draftable: frozenset[int] | None = None  # token ids allowed in drafts, with a proposer
        self.cache = ExactCache(list(job.prompt), Grid(1), len(job.prompt) + job.max_tokens)
        self.table = self.cache.table
        self.table.settled = len(job.prompt) - 1  # the last token is run for its logits
        self.max_tokens = min(job.max_tokens, job.decoding.max_nfe or job.max_tokens)
        self.is_steered = False
        self.passes = 0
        self.reported = 0  # tokens reported so far
        self.details: list[TokenDetail] = []  # since the last report
        self.rounds: list[Round] = []  # since the last report
        self.finished = False
        self.acceptance: Acceptance | None = None
        self.draft: Draft | None = None  # received but not verified yet
        self.drafting_seconds = 0.0
        self.drafted_at = 0.0
        self.predicted = PredictedOutput(job.prediction) if job.prediction else None
        self.predicted_draft: Sequence[int] = ()  # it takes precedence over a proposer's
        self.predicted_tokens = 0  # how many of those drafts' tokens were accepted

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - (len(self.table.tokens) - len(self.job.prompt))

    def rewind(self, kept: int, appended: Sequence[int]) -> None:
        """Truncate the reply to `kept` tokens, add `appended`, and continue from there."""
        table = self.table
        table.settled = len(self.job.prompt) + kept
        if not appended:  # the last kept token must run again for its logits
            table.settled -= 1
        table.drop_unsettled()
        table.tokens[len(self.job.prompt) + kept :] = appended
        table.settled = len(table.tokens) - 1
        self.reported = kept + len(appended)
        self.finished = self.tokens_left <= 0
        self.predicted_draft = ()

    def draft_request(self, length: int) -> DraftRequest | None:
        """Return a request for a draft, or None during prefill or while a draft is unverified."""
        if self.draft or self.predicted_draft or not self._is_decoding:
            return None
        table = self.table
        length = min(length, self._draft_room)
        decoding = self.job.decoding
        return DraftRequest(self.key, table.tokens, length, decoding=decoding, pages=table.pages)

    def receive(self, draft: Draft, seconds: float) -> None:
        allowed = self.draftable or ()
        self.draft = draft._replace(tokens=list(takewhile(allowed.__contains__, draft.tokens)))
        self.drafting_seconds = seconds
        self.drafted_at = time.perf_counter()

    def spans(self, draft_length: int) -> list[Span]:
        start, stop, pages, keep, grid, _ = self.cache.segment()
        tokens = self.table.tokens[start:stop]
        draft = self.draft.tokens if self.draft else ()
        if self.predicted_draft and self._is_decoding:
            draft = self.predicted_draft[: self._draft_room]
        wanted = range(stop - 1, stop + len(draft))
        if draft:
            tokens = [*tokens, *draft]
            pages = self.table.pages[: wanted.stop]
            grid = self.cache.grid
        span = Span(tokens, start, wanted, pages, keep=keep, grid=grid, sampling=self.sampling)
        if self.is_steered and stop == len(self.table.tokens):
            span.with_logits = (0,)
        span.top_logprobs = self.job.top_logprobs
        if self.job.decoding.is_adjusted:
            job = self.job
            count = len(self.table.tokens) - len(self.job.prompt)
            written = self._reply if job.decoding.is_penalized else ()
            offsets = range(count, count + len(wanted))
            span.adjustment = adjustment(job, job.prompt, written, offsets, draft)
        return [span]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        self.passes += 1
        self.acceptance = None
        if self.draft:
            self._verify_proposal(self.draft, results[0])
        elif len(results[0]) > 1:
            self._verify_prediction(results[0])
        elif spans[0].stop == len(self.table.tokens):  # otherwise it was a chunk of a long prefill
            self.acceptance = _NO_DRAFT if self.draftable and self._is_decoding else None
            self._commit(results[0][0])
        self.cache.ran(spans[0].stop)  # does not count the K/V of rejected draft tokens
        if self.predicted and not self.is_steered:
            self.predicted_draft = self.predicted.draft(self._reply)
        is_due = len(self.details) >= (REPORT_EVERY if self.reported else 1)
        should_report = self.details and (self.finished or self.job.report_steps or is_due)
        return [self._progress()] if should_report else []

    @property
    def _is_decoding(self) -> bool:
        return self.table.cached >= max(self.table.settled, len(self.job.prompt))

    @property
    def _reply(self) -> list[int]:
        return self.table.tokens[len(self.job.prompt) :]

    @property
    def _draft_room(self) -> int:
        return min(self.tokens_left - 1, len(self.table.pages) - len(self.table.tokens))

    def _verify(self, guesses: Sequence[int], predictions: Sequence[Prediction]) -> int:
        """Commit the model's tokens up to its first that differs. Return how many guesses held."""
        accepted = 0
        for row, guess in enumerate([*guesses, None]):
            token = self._commit(predictions[row])
            if token == guess:
                accepted += 1
            if self.finished or token != guess:
                break
        return accepted

    def _verify_prediction(self, predictions: Sequence[Prediction]) -> None:
        assert self.predicted
        accepted = self._verify(self.predicted_draft[: len(predictions) - 1], predictions)
        self.predicted_tokens += accepted
        self.predicted.record(self._reply, accepted)

    def _verify_proposal(self, draft: Draft, predictions: Sequence[Prediction]) -> None:
        self.draft = None
        guesses = draft.tokens[: len(predictions) - 1]
        accepted = self._verify(guesses, predictions)
        self.acceptance = Acceptance(len(guesses), accepted)
        self.rounds.append(
            Round(
                drafted=len(guesses),
                accepted=accepted,
                lookahead_reused=draft.lookahead_reused,
                lookahead_dropped=draft.lookahead_dropped,
                drafting_s=self.drafting_seconds,
                verifying_s=time.perf_counter() - self.drafted_at,
            )
        )

    def _commit(self, prediction: Prediction) -> int:
        require_finite([prediction])
        token = prediction.token
        self.table.tokens.append(token)
        self.table.settled += 1
        self.details.append(detail_of(token, prediction, self.passes, self.job.top_logprobs))
        self.finished = token in self.job.stop_ids or not self.tokens_left
        return token

    def _progress(self) -> Progress:
        progress = Progress(
            self.key,
            offset=self.reported,
            tokens=tuple(self.table.tokens[-len(self.details) :]),
            settled=self.reported + len(self.details),
            nfe=self.passes,
            finished=self.finished,
            cached_tokens=self.table.reused or 0,
            details=tuple(self.details) if self.job.token_details else (),
            rounds=tuple(self.rounds),
            predicted_tokens=self.predicted_tokens,
        )
        self.reported = progress.settled
        self.details = []
        self.rounds = []
        return progress
