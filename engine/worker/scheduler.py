"""Continuous batching: decide which lanes run, and which of them share the next forward pass.

At each boundary, a lane goes to the back of the waiting queue, which is strictly FIFO. So a short
request waits for one block of the other requests instead of for them to finish, and a large request
cannot starve.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from itertools import islice

from engine.errors import RuleError
from engine.messages import Counters, Event, Failed, Gauges, Heartbeat, Job, ScoreJob, Started, Tick
from engine.proposers.base import Proposer
from engine.worker.lanes.base import Lane, RunnerLike
from engine.worker.pages import PageManager
from engine.worker.speculation.controller import Controller
from engine.worker.speculation.rounds import distribute_drafts
from model.spans import Span

log = logging.getLogger("unmask.worker")

_ACCEPTANCE_EMA_ALPHA = 0.2
# After an out-of-memory error lowers the token budget, it doubles every this many good passes.
_RECOVERY_PASSES = 64

Work = list[tuple[Lane, list[Span]]]


class Scheduler:
    def __init__(
        self,
        runner: RunnerLike,
        make_lane: Callable[[Job | ScoreJob], Lane],
        send: Callable[[Started | Tick], None],
        *,
        pages: PageManager,
        max_batch: int,
        token_budget: int,
        controller: Controller,
        proposer: Proposer | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self.runner = runner
        self.make_lane = make_lane
        self.send = send
        self.pages = pages
        self.controller = controller
        self.proposer = proposer
        self.heartbeat = heartbeat or Heartbeat()
        self.batch = 0  # running lanes in the current tick
        self.draft_length = 0  # in the current tick
        self.drafting_seconds = 0.0
        self.max_batch = max_batch
        self.full_budget = token_budget
        self.token_budget = token_budget
        self.good_passes = 0
        self.waiting: dict[int, Lane] = {}  # in order of arrival
        self.running: dict[int, Lane] = {}  # least recently run first
        self.unstarted: set[int] = set()
        self.events: list[Event] = []  # since the last report
        self.counters = Counters()  # since the last report
        self.gauges = Gauges()

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, job: Job | ScoreJob) -> None:
        try:
            self.waiting[job.key] = self.make_lane(job)
            self.unstarted.add(job.key)
        except Exception as error:
            self._fail(job.key, error)

    def remove(self, key: int) -> None:
        self.unstarted.discard(key)
        if lane := self.waiting.pop(key, None) or self.running.pop(key, None):
            self.pages.release(lane.cache.table)
        if self.proposer:
            self.proposer.forget(key)

    def step(self) -> None:
        self._admit()
        self.batch = len(self.running)
        self.draft_length = self.controller.length(self.batch)
        if self.proposer:
            self._draft(self.proposer)
        work = self._plan()
        if starting := tuple(lane.key for lane, _ in work if lane.key in self.unstarted):
            self.unstarted.difference_update(starting)
            self.send(Started(starting))
        if work:
            self._run(work)
        # For a small model, waking the parent costs a large part of a step. So ticks with no events
        # are accumulated into one report.
        if self.events or self.idle or self.counters.seconds > 0.5:
            self.gauges.cache_used = self.pages.used
            self.gauges.draft_length = self.draft_length
            self.send(Tick(tuple(self.events), self.counters, self.gauges))
            self.events = []
            self.counters = Counters()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            lane = next(iter(self.waiting.values()))
            if self.pages.should_wait_for_prefix(lane.cache.table) or not self._reserve(lane):
                return
            self.running[lane.key] = self.waiting.pop(lane.key)

    def _reserve(self, first: Lane) -> bool:
        """Reserve pages for `first`. If the cache is full, preempt waiting lanes, last first."""
        table = first.cache.table
        needed = first.cache.needed
        if self.pages.reserve(table, needed):
            return True
        for lane in reversed(self.waiting.values()):
            if lane is not first and lane.cache.table.pages:
                self.pages.release(lane.cache.table)
                if self.pages.reserve(table, needed):
                    return True
        return False

    def _draft(self, proposer: Proposer) -> None:
        self.heartbeat.is_drafting = True
        self.drafting_seconds = distribute_drafts(
            proposer, self.running.values(), self.draft_length
        )
        self.heartbeat.is_drafting = False
        self.gauges.peak_branches = max(self.gauges.peak_branches, proposer.branches)

    def _plan(self) -> Work:
        """Fill the token budget. The first lane always runs, alone if it is over the budget."""
        work: Work = []
        budget_left = self.token_budget
        for lane in list(self.running.values()):
            try:
                spans = lane.spans(self.draft_length)
            except Exception as error:
                self._fail(lane.key, error)
                continue
            if (rows := _rows(spans)) <= budget_left or not work:
                work.append((lane, spans))
                budget_left -= rows
        return work

    def _run(self, work: Work) -> None:
        spans = [span for _, lane_spans in work for span in lane_spans]
        began = time.perf_counter()
        try:
            results = iter(self.runner.run(spans) if spans else ())
        except Exception as error:
            self.runner.check_device()  # raises if the device is lost, so that we are restarted
            if len(work) == 1:
                return self._fail(work[0][0].key, error)
            if isinstance(error, MemoryError):
                self.token_budget = max(1, _rows(spans) // 2)
                self.good_passes = 0
            log.warning("a batch of %d failed (%s); running each alone", len(work), error)
        else:
            for lane, lane_spans in work:
                lane_results = list(islice(results, len(lane_spans)))
                try:
                    self.events += lane.advance(lane_spans, lane_results)
                    self._requeue(lane)
                except Exception as error:
                    self._fail(lane.key, error)
            return self._record(work, time.perf_counter() - began)
        # Retry outside the `except` block, whose traceback keeps the failed pass's tensors alive.
        for item in work:
            self._run([item])

    def _requeue(self, lane: Lane) -> None:
        if lane.finished:
            return self.remove(lane.key)
        if self.proposer and lane.cache.table.is_rewound:
            self.proposer.forget(lane.key)
        self.pages.ran(lane.cache.table)
        del self.running[lane.key]
        queue = self.waiting if lane.cache.at_boundary else self.running
        queue[lane.key] = lane
        if lane.cache.at_boundary and not lane.cache.table.cached:  # no final K/V to keep
            self.pages.release(lane.cache.table)

    def _record(self, work: Work, seconds: float) -> None:
        rows = sum(_rows(spans) for _, spans in work)
        outcomes = [lane.acceptance for lane, _ in work if lane.acceptance]
        drafted = sum(outcome.drafted for outcome in outcomes)
        accepted = [outcome.accepted for outcome in outcomes]
        if outcomes:
            share = sum(_rows(spans) for lane, spans in work if lane.acceptance) / rows
            spent = self.drafting_seconds + seconds * share
            self.controller.observe(self.batch, self.draft_length, accepted, spent)
        gauges = self.gauges
        counters = self.counters
        if drafted:
            gauges.acceptance += _ACCEPTANCE_EMA_ALPHA * (
                sum(accepted) / drafted - gauges.acceptance
            )
            verifications = sum(outcome.drafted > 0 for outcome in outcomes)
            gauges.peak_verifications = max(gauges.peak_verifications, verifications)
        if rows:
            counters.passes += 1
        counters.lane_passes += sum(1 for _, spans in work if spans)
        counters.rows += rows
        counters.drafted += drafted
        counters.accepted += sum(accepted)
        counters.seconds += seconds
        self.good_passes += 1
        if self.good_passes % _RECOVERY_PASSES == 0:
            self.token_budget = min(2 * self.token_budget, self.full_budget)

    def _fail(self, key: int, error: Exception) -> None:
        """Fail one request. An exception in one request never affects the others."""
        log.error("a request failed", exc_info=error)
        self.remove(key)
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, RuleError):
            cause = str(error)
        if isinstance(error, MemoryError):
            cause = "out of memory; shorten the request, or lower --cache-tokens"
        self.events.append(Failed(key, cause))


def _rows(spans: list[Span]) -> int:
    return sum(len(span.tokens) for span in spans)
