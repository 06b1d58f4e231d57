"""A causal lane decodes left to right, and checks a draft in each pass if it has one.

Each row gives the token that the model would have chosen alone, under that position's own noise.
A draft is kept for as long as it equals those tokens, so no proposer can change a reply.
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
from model.spans import Grid, Prediction, Sampling, Span

_REPORT_EVERY = 32  # tokens, when nobody is watching each one
_NO_DRAFT = Acceptance(0, 0)


class CausalLane:
    def __init__(self, job: Job, sampling: Sampling, draftable: frozenset[int] | None) -> None:
        """`draftable` has the ids that a proposer may offer, if there is one."""
        self.job, self.key, self.sampling, self.draftable = job, job.key, sampling, draftable
        self.cache = ExactCache(list(job.prompt), Grid(1), len(job.prompt) + job.max_tokens)
        self.table = self.cache.table
        self.table.settled = len(job.prompt) - 1  # the last token is run for its logits
        self.most_tokens = min(job.max_tokens, job.decoding.max_nfe or job.max_tokens)
        self.is_steered = False
        self.passes = self.reported = 0
        self.details: list[TokenDetail] = []  # these and `rounds` are since the last report
        self.rounds: list[Round] = []
        self.finished = False
        self.acceptance: Acceptance | None = None
        self.draft: Draft | None = None  # from when it is received until it is verified
        self.drafting_seconds = self.drafted_at = 0.0

    @property
    def left(self) -> int:
        return self.most_tokens - (len(self.table.tokens) - len(self.job.prompt))

    def rewind(self, kept: int, more: Sequence[int]) -> None:
        """Keep that many tokens of the reply, and go on after `more`."""
        table = self.table
        table.settled = len(self.job.prompt) + kept - (0 if more else 1)
        table.drop_unsettled()
        table.tokens[len(self.job.prompt) + kept :] = more
        table.settled = len(table.tokens) - 1
        self.reported = kept + len(more)
        self.finished = self.left <= 0

    def draft_request(self, length: int) -> DraftRequest | None:
        """There is none while the prompt is not cached, or the last draft is not verified."""
        if self.draft or not self._is_decoding:
            return None
        tokens, pages = self.table.tokens, self.table.pages
        length = min(length, self.left - 1, len(pages) - len(tokens))
        return DraftRequest(self.key, tokens, length, decoding=self.job.decoding, pages=pages)

    def receive(self, draft: Draft, seconds: float) -> None:
        self.draft = draft._replace(
            tokens=list(takewhile((self.draftable or ()).__contains__, draft.tokens))
        )
        self.drafting_seconds, self.drafted_at = seconds, time.perf_counter()

    def spans(self, draft_length: int) -> list[Span]:
        start, stop, pages, keep, grid = self.cache.part()
        tokens, draft = self.table.tokens[start:stop], self.draft.tokens if self.draft else ()
        wanted = range(stop - 1, stop + len(draft))
        if draft:
            tokens = [*tokens, *draft]
            pages = self.table.pages[: wanted.stop]
            grid = self.cache.grid
        span = Span(tokens, start, wanted, pages, keep, grid, self.sampling)
        if self.is_steered and stop == len(self.table.tokens):
            span.logits_row = 0
        span.top_logprobs = self.job.top_logprobs
        if self.job.decoding.is_adjusted:
            job, count = self.job, len(self.table.tokens) - len(self.job.prompt)
            written = self.table.tokens[len(job.prompt) :] if job.decoding.is_penalized else ()
            places = range(count, count + len(wanted))
            span.adjustment = adjustment(job, job.prompt, written, places, draft)
        return [span]

    def advance(
        self, spans: Sequence[Span], results: Sequence[Sequence[Prediction]]
    ) -> list[Progress]:
        self.passes, self.acceptance = self.passes + 1, None
        if self.draft:
            self._verify(self.draft, results[0])
        elif spans[0].stop == len(self.table.tokens):  # or it was a piece of a long prompt
            self.acceptance = _NO_DRAFT if self.draftable and self._is_decoding else None
            self._commit(results[0][0])
        self.cache.ran(spans[0].stop)  # which leaves out the K/V of a rejected draft
        is_due = len(self.details) >= (_REPORT_EVERY if self.reported else 1)
        is_reported = self.details and (self.finished or self.job.report_steps or is_due)
        return [self._progress()] if is_reported else []

    @property
    def _is_decoding(self) -> bool:
        return self.table.cached >= max(self.table.settled, len(self.job.prompt))

    def _verify(self, draft: Draft, predictions: Sequence[Prediction]) -> None:
        accepted, self.draft, guesses = 0, None, draft.tokens[: len(predictions) - 1]
        for row, guess in enumerate([*guesses, None]):
            token = self._commit(predictions[row])
            accepted += token == guess
            if self.finished or token != guess:
                break
        self.acceptance = Acceptance(len(guesses), accepted)
        lookahead = draft.lookahead_reused, draft.lookahead_dropped
        seconds = self.drafting_seconds, time.perf_counter() - self.drafted_at
        self.rounds.append(Round(*self.acceptance, *lookahead, *seconds))

    def _commit(self, prediction: Prediction) -> int:
        require_finite([prediction])
        token = prediction.token
        self.table.tokens.append(token)
        self.table.settled += 1
        self.details.append(detail_of(prediction, self.passes))
        self.finished = token in self.job.stop_ids or not self.left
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
        )
        self.reported, self.details, self.rounds = progress.settled, [], []
        return progress
