"""A request that runs in this engine's own worker, and the choice of thread to process it."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from engine.errors import EngineError
from engine.frontend.logs import ModelLog
from engine.frontend.requests.replies import Reply, Scores
from engine.frontend.requests.request import Request, Result, as_engine_error
from engine.messages import Job, Progress, Scored, ScoreJob

request_log = logging.getLogger("unmask.requests")

Report = TypeVar("Report", Progress, Scored)


class Host(NamedTuple):
    """The callbacks that a request needs from its engine."""

    on_end: Callable[[Any], None]
    run_in_pool: Callable[[Callable[[], None]], None]
    is_drafting: Callable[[], bool]
    log: ModelLog = ModelLog(request_log)


class LocalRequest(Request[Result], Generic[Result, Report]):
    """Queues the worker's reports in an inbox, and builds its result from them.

    One thread reads the reports of all requests, so it only delivers them. They are processed by a
    caller that is waiting on this request or, if there is none, by a pool thread. Reports are
    applied one at a time, so the result does not depend on how late that happens.
    """

    job: Job | ScoreJob

    def __init__(self, id_: str, key: int, host: Host) -> None:
        super().__init__(id_, key, host.on_end)
        self.left_worker = False  # whether the worker is known to be done with it
        self._host = host
        self._inbox: deque[Report] = deque()
        self._waiters: list[threading.Event] = []  # callers that will drain the inbox on waking
        self._is_in_pool = False  # ensures that the request uses at most one pool thread
        self._state_lock = threading.Lock()  # guards subclass state; `deliver` never takes it
        self._is_over = False  # whether the final report has been applied
        self._result_lock = threading.Lock()  # held by the thread that builds the result

    def deliver(self, report: Report) -> None:
        with self._changed:
            if self.outcome:
                return
            self._inbox.append(report)
            self.nfe = report.nfe
            if not self._on_arrival(report):
                return
            if self._waiters:
                self._waiters[0].set()
            elif not self._is_in_pool:
                self._is_in_pool = True
                self._host.run_in_pool(self._process_in_pool)

    def cancel(self) -> None:
        self._process_inbox(abort=True)

    def _finalize(self) -> None:
        outcome = self.outcome
        seconds = time.monotonic() - self.submitted_at
        if isinstance(outcome, Reply | Scores):
            self.nfe = outcome.nfe  # ignore any reports that arrived after the final one
            result = f"{outcome.finish_reason}, {outcome.usage['completion_tokens']} tokens"
        else:
            result = f"failed ({outcome})"
        super()._finalize()
        self._host.log.info(
            "request %s: %s from a prompt of %d, %d %s, %.3f s",
            self.id,
            result,
            len(self.job.prompt),
            self.nfe,
            "pass" if self.nfe == 1 else "passes",
            seconds,
        )

    def _wait(self, woken: threading.Event, timeout: float | None) -> None:
        try:
            with self._changed:
                self._waiters.append(woken)
            try:
                woken.wait(timeout)
            finally:
                with self._changed:
                    self._waiters.remove(woken)
            self._process_inbox()
        except BaseException:  # Ctrl-C interrupts the caller's wait, but the request continues
            self._host.run_in_pool(self._process_inbox)
            raise

    def _process_in_pool(self) -> None:
        while True:
            self._process_inbox()
            with self._changed:
                if self._is_over or self.outcome or not self._inbox:
                    self._is_in_pool = False
                    return

    def _process_inbox(self, abort: bool = False) -> None:
        """Apply the queued reports, and end the request if it is finished or aborted."""
        if self.outcome:
            return
        try:
            with self._state_lock:
                while self._inbox and not self._is_over and not self.outcome:
                    self._is_over = self._apply(self._inbox.popleft())
                if abort:  # under the lock, so that nothing is streamed beyond the result
                    self.end(self._result(aborted=True))
            # Validating the result can be slow, so do it outside the lock that aborts and readers
            # need.
            if self._is_over and not self.outcome and self._result_lock.acquire(blocking=False):
                try:
                    self.end(self._result(aborted=False))
                finally:
                    self._result_lock.release()
        except Exception as error:
            self.end(as_engine_error(self.id, error))

    def _on_arrival(self, report: Report) -> bool:
        """Record what cannot wait for `_apply`. Return whether the report must be applied now."""
        raise NotImplementedError

    def _apply(self, report: Report) -> bool:
        """Apply a report, and return whether the request is finished."""
        raise NotImplementedError

    def _result(self, aborted: bool) -> Result | EngineError:
        raise NotImplementedError
