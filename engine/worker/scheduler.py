"""Continuous batching: which lanes hold cache, and which of them share the next pass.

A lane gives its cache back at each boundary and joins the end of the line, and the line moves
strictly in order. So a short request waits for one block of the others, not for their ends, and a
large one cannot be passed over for ever.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from engine.messages import Counters, Event, Failed, Gauges, Heartbeat, Started, Tick
from engine.worker.history import PrefixCache
from engine.worker.lanes.base import Lane, Runner
from engine.worker.speculation.base import Drafter
from engine.worker.speculation.controller import Controller
from engine.worker.speculation.rounds import hand_out_drafts
from model.spans import Span

log = logging.getLogger("unmask.worker")

_SMOOTHING = 0.2

Work = list[tuple[Lane, list[Span]]]


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        send: Callable[[Started | Tick], None],
        *,
        pool: PrefixCache,
        max_batch: int,
        token_budget: int,
        controller: Controller,
        drafter: Drafter | None = None,
        pulse: Heartbeat | None = None,
    ) -> None:
        self.runner, self.send, self.controller = runner, send, controller
        self.drafter, self.pulse = drafter, pulse or Heartbeat()
        self.batch = self.draft_length = 0  # of the present tick
        self.drafting_seconds = 0.0
        self.max_batch, self.token_budget = max_batch, token_budget
        self.pool = pool
        self.waiting: dict[int, Lane] = {}  # in order of arrival
        self.running: dict[int, tuple[Lane, range | None]] = {}  # the longest without a pass first
        self.unstarted: set[int] = set()
        self.totals, self.levels = Counters(), Gauges()

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, lane: Lane) -> None:
        self.waiting[lane.key] = lane
        self.unstarted.add(lane.key)

    def remove(self, key: int) -> None:
        self.unstarted.discard(key)
        self.waiting.pop(key, None)
        self._release(key)
        if self.drafter:
            self.drafter.forget(key)

    def _release(self, key: int) -> None:
        lane, slots = self.running.pop(key, (None, None))
        if lane and slots:
            self.pool.release(slots, lane.history)

    def step(self) -> None:
        self._admit()
        self.batch = len(self.running)
        self.draft_length = self.controller.length(self.batch)
        if self.drafter:
            self._draft(self.drafter)
        work = self._plan()
        if starting := tuple(lane.key for lane, _ in work if lane.key in self.unstarted):
            self.unstarted.difference_update(starting)
            self.send(Started(starting))
        events = self._run(work) if work else []
        # Waking the parent costs a small model much of a step, so quiet ticks are summed up.
        if events or self.idle or self.totals.seconds > 0.5:
            levels = replace(self.levels, cache_used=self.pool.used, draft_length=self.draft_length)
            self.send(Tick(tuple(events), self.totals, levels))
            self.totals = Counters()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            lane = next(iter(self.waiting.values()))
            slots = (
                self.pool.reserve(lane.cache_tokens, lane.history) if lane.cache_tokens else None
            )
            if lane.cache_tokens and slots is None:
                return
            self.running[lane.key] = (self.waiting.pop(lane.key), slots)

    def _draft(self, drafter: Drafter) -> None:
        self.pulse.is_drafting = True
        self.drafting_seconds = hand_out_drafts(drafter, self.running.values(), self.draft_length)
        self.pulse.is_drafting = False
        self.levels.peak_branches = max(self.levels.peak_branches, drafter.branches)

    def _plan(self) -> Work:
        """Fill the token budget. The first lane always runs, alone if it is over the budget."""
        work: Work = []
        room = self.token_budget
        for lane, slots in self.running.values():
            spans = lane.spans(slots, self.draft_length)
            if _rows(spans) <= room or not work:
                work.append((lane, spans))
                room -= _rows(spans)
        return work

    def _run(self, work: Work) -> list[Event]:
        spans = [span for _, lane_spans in work for span in lane_spans]
        began = time.perf_counter()
        try:
            results = iter(self.runner.run(spans))
        except Exception as error:
            self.runner.check_device()  # if it is lost, this process must be replaced
            if len(work) == 1:
                return [self._fail(work[0][0], error)]
            if isinstance(error, MemoryError):
                self.token_budget = max(1, _rows(spans) // 2)
            log.warning("a batch of %d failed (%s); running each alone", len(work), error)
        else:
            events: list[Event] = []
            for lane, lane_spans in work:
                own = list(islice(results, len(lane_spans)))
                try:
                    events += lane.advance(lane_spans, own)
                    self._requeue(lane)
                except Exception as error:
                    events.append(self._fail(lane, error))
            self._record(work, time.perf_counter() - began)
            return events
        # Outside the handler, whose traceback keeps the failed pass's tensors alive.
        return [event for item in work for event in self._run([item])]

    def _record(self, work: Work, seconds: float) -> None:
        rows = sum(_rows(spans) for _, spans in work)
        verdicts = [lane.verdict for lane, _ in work if lane.verdict]
        drafted, accepted = sum(v.drafted for v in verdicts), [v.accepted for v in verdicts]
        if verdicts:
            share = sum(_rows(spans) for lane, spans in work if lane.verdict) / rows
            spent = self.drafting_seconds + seconds * share
            self.controller.observe(self.batch, self.draft_length, accepted, spent)
        if drafted:
            levels = self.levels
            levels.acceptance += _SMOOTHING * (sum(accepted) / drafted - levels.acceptance)
            levels.peak_verifications = max(
                levels.peak_verifications, sum(v.drafted > 0 for v in verdicts)
            )
        self.totals.passes += 1
        self.totals.lane_passes += len(work)
        self.totals.rows += rows
        self.totals.drafted += drafted
        self.totals.accepted += sum(accepted)
        self.totals.seconds += seconds

    def _requeue(self, lane: Lane) -> None:
        if lane.finished:
            self.remove(lane.key)
        elif lane.at_boundary:
            self._release(lane.key)
            self.waiting[lane.key] = lane
        else:
            self.running[lane.key] = self.running.pop(lane.key)

    def _fail(self, lane: Lane, error: Exception) -> Failed:
        log.error("a request failed", exc_info=error)
        self.remove(lane.key)
        if isinstance(error, MemoryError):
            return Failed(lane.key, "out of memory; shorten the request, or lower --cache-tokens")
        return Failed(lane.key, f"{type(error).__name__}: {error}")


def _rows(spans: list[Span]) -> int:
    return sum(len(span.tokens) for span in spans)
