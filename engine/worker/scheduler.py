"""Continuous batching: which lanes hold cache, and which of them share the next pass.

A lane gives its cache back at each boundary and joins the end of the line, and the line moves
strictly in order. So a short request waits for one block of the others, not for their ends, and a
large one cannot be passed over for ever.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from itertools import islice

from engine.messages import Failed, Progress, Scored, Started, Tick, Totals
from engine.worker.controller import Controller
from engine.worker.history import PrefixCache
from engine.worker.lane import Lane, Runner
from model.spans import Span

log = logging.getLogger("unmask.worker")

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
    ) -> None:
        self.runner, self.send, self.controller = runner, send, controller
        self.batch = self.draft_length = 0  # of the present tick
        self.max_batch, self.token_budget = max_batch, token_budget
        self.pool = pool
        self.waiting: dict[int, Lane] = {}  # in order of arrival
        self.running: dict[int, tuple[Lane, range | None]] = {}  # the longest without a pass first
        self.unstarted: set[int] = set()
        self.totals = Totals()

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, lane: Lane) -> None:
        self.waiting[lane.key] = lane
        self.unstarted.add(lane.key)

    def remove(self, key: int) -> None:
        self.unstarted.discard(key)
        self.waiting.pop(key, None)
        lane, slots = self.running.pop(key, (None, None))
        if lane and slots:
            self.pool.release(slots, lane.history)

    def step(self) -> None:
        self._admit()
        self.batch = len(self.running)
        self.draft_length = self.controller.length(self.batch)
        work = self._plan()
        if starting := tuple(lane.key for lane, _ in work if lane.key in self.unstarted):
            self.unstarted.difference_update(starting)
            self.send(Started(starting))
        events = self._run(work) if work else []
        # Waking the parent costs a small model much of a step, so quiet ticks are summed up.
        if events or self.idle or self.totals.seconds > 0.5:
            self.send(Tick(tuple(events), self.totals, self.pool.used, self.draft_length))
            self.totals = Totals()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            lane = next(iter(self.waiting.values()))
            slots = (
                self.pool.reserve(lane.cache_tokens, lane.history) if lane.cache_tokens else None
            )
            if lane.cache_tokens and slots is None:
                return
            self.running[lane.key] = (self.waiting.pop(lane.key), slots)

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

    def _run(self, work: Work) -> list[Progress | Scored | Failed]:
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
            events: list[Progress | Scored | Failed] = []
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
        drafting = [(lane.accepted, spans) for lane, spans in work if lane.accepted is not None]
        accepted = [count for count, _ in drafting]
        if drafting:
            share = sum(_rows(spans) for _, spans in drafting) / rows
            self.controller.observe(self.batch, self.draft_length, accepted, seconds * share)
        self.totals.passes += 1
        self.totals.lane_passes += len(work)
        self.totals.rows += rows
        self.totals.drafted += sum(len(spans) - 1 for _, spans in drafting)
        self.totals.accepted += sum(accepted)
        self.totals.seconds += seconds

    def _requeue(self, lane: Lane) -> None:
        if lane.finished or lane.at_boundary:
            self.remove(lane.key)
            if not lane.finished:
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
