"""The scheduler does continuous batching: it says which lanes run, and which share the next pass.

A lane gives up its turn at each boundary and joins the end of the line, and the line moves
strictly in order. So a short request waits for one block of the others, not for their ends, and a
large one cannot be passed over for ever.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from itertools import islice

from engine.messages import Counters, Event, Failed, Gauges, Heartbeat, Job, ScoreJob, Started, Tick
from engine.proposers.base import Proposer
from engine.worker.lanes.base import Lane, Runner
from engine.worker.pages import PageManager
from engine.worker.speculation.controller import Controller
from engine.worker.speculation.rounds import hand_out_drafts
from model.spans import Span

log = logging.getLogger("unmask.worker")

_SMOOTHING = 0.2
_RECOVERY_PASSES = 64  # without running out of memory, after which a lowered budget is doubled

Work = list[tuple[Lane, list[Span]]]


class Scheduler:
    def __init__(
        self,
        runner: Runner,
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
        self.runner, self.make_lane, self.send = runner, make_lane, send
        self.pages, self.controller = pages, controller
        self.proposer, self.heartbeat = proposer, heartbeat or Heartbeat()
        self.batch = self.draft_length = 0  # of the present tick
        self.drafting_seconds = 0.0
        self.max_batch, self.full_budget = max_batch, token_budget
        self.token_budget, self.good_passes = token_budget, 0
        self.waiting: dict[int, Lane] = {}  # in order of arrival
        self.running: dict[int, Lane] = {}  # the longest without a pass first
        self.unstarted: set[int] = set()
        self.events: list[Event] = []  # these and the counters are since the last report
        self.counters, self.gauges = Counters(), Gauges()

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
        # Waking the parent costs a small model much of a step, so quiet ticks are summed up.
        if self.events or self.idle or self.counters.seconds > 0.5:
            self.gauges.cache_used, self.gauges.draft_length = self.pages.used, self.draft_length
            self.send(Tick(tuple(self.events), self.counters, self.gauges))
            self.events, self.counters = [], Counters()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            lane = next(iter(self.waiting.values()))
            if self.pages.is_coming(lane.cache.table) or not self._reserve(lane):
                return
            self.running[lane.key] = self.waiting.pop(lane.key)

    def _reserve(self, first: Lane) -> bool:
        """If the cache is full, lanes that wait behind the first let go of it, the last first."""
        table, needed = first.cache.table, first.cache.needed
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
        self.drafting_seconds = hand_out_drafts(proposer, self.running.values(), self.draft_length)
        self.heartbeat.is_drafting = False
        self.gauges.peak_branches = max(self.gauges.peak_branches, proposer.branches)

    def _plan(self) -> Work:
        """Fill the token budget. The first lane always runs, alone if it is over the budget."""
        work: Work = []
        room = self.token_budget
        for lane in list(self.running.values()):
            try:
                spans = lane.spans(self.draft_length)
            except Exception as error:
                self._fail(lane.key, error)
                continue
            if (rows := _rows(spans)) <= room or not work:
                work.append((lane, spans))
                room -= rows
        return work

    def _run(self, work: Work) -> None:
        spans = [span for _, lane_spans in work for span in lane_spans]
        began = time.perf_counter()
        try:
            results = iter(self.runner.run(spans) if spans else ())
        except Exception as error:
            self.runner.check_device()  # if it is lost, this process must be replaced
            if len(work) == 1:
                return self._fail(work[0][0].key, error)
            if isinstance(error, MemoryError):
                self.token_budget, self.good_passes = max(1, _rows(spans) // 2), 0
            log.warning("a batch of %d failed (%s); running each alone", len(work), error)
        else:
            for lane, lane_spans in work:
                own = list(islice(results, len(lane_spans)))
                try:
                    self.events += lane.advance(lane_spans, own)
                    self._requeue(lane)
                except Exception as error:
                    self._fail(lane.key, error)
            return self._record(work, time.perf_counter() - began)
        # Outside the handler, whose traceback keeps the failed pass's tensors alive.
        for item in work:
            self._run([item])

    def _requeue(self, lane: Lane) -> None:
        if lane.finished:
            return self.remove(lane.key)
        if self.proposer and lane.cache.table.is_rewound:
            self.proposer.forget(lane.key)
        self.pages.ran(lane.cache.table)
        del self.running[lane.key]
        (self.waiting if lane.cache.at_boundary else self.running)[lane.key] = lane
        if lane.cache.at_boundary and not lane.cache.table.cached:  # it has nothing worth keeping
            self.pages.release(lane.cache.table)

    def _record(self, work: Work, seconds: float) -> None:
        rows = sum(_rows(spans) for _, spans in work)
        outcomes = [lane.acceptance for lane, _ in work if lane.acceptance]
        drafted, accepted = sum(o.drafted for o in outcomes), [o.accepted for o in outcomes]
        if outcomes:
            share = sum(_rows(spans) for lane, spans in work if lane.acceptance) / rows
            spent = self.drafting_seconds + seconds * share
            self.controller.observe(self.batch, self.draft_length, accepted, spent)
        gauges, counters = self.gauges, self.counters
        if drafted:
            gauges.acceptance += _SMOOTHING * (sum(accepted) / drafted - gauges.acceptance)
            verifications = sum(outcome.drafted > 0 for outcome in outcomes)
            gauges.peak_verifications = max(gauges.peak_verifications, verifications)
        counters.passes += 1 if rows else 0
        counters.lane_passes += sum(1 for _, spans in work if spans)
        counters.rows += rows
        counters.drafted += drafted
        counters.accepted += sum(accepted)
        counters.seconds += seconds
        self.good_passes += 1
        if self.good_passes % _RECOVERY_PASSES == 0:
            self.token_budget = min(2 * self.token_budget, self.full_budget)

    def _fail(self, key: int, error: Exception) -> None:
        """Whatever a request raises ends that request alone."""
        log.error("a request failed", exc_info=error)
        self.remove(key)
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, MemoryError):
            cause = "out of memory; shorten the request, or lower --cache-tokens"
        self.events.append(Failed(key, cause))


def _rows(spans: list[Span]) -> int:
    return sum(len(span.tokens) for span in spans)
