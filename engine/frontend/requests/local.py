"""A local request runs in this engine's worker, and this module decides who does its work here."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from engine.errors import EngineError
from engine.frontend.requests.replies import Reply, Scores
from engine.frontend.requests.request import Request, Result, as_engine_error
from engine.messages import Job, Progress, Scored, ScoreJob

log = logging.getLogger("unmask.requests")

Report = TypeVar("Report", Progress, Scored)


class Host(NamedTuple):
    """A host is all that a request needs of its engine."""

    on_end: Callable[[Any], None]
    run_in_pool: Callable[[Callable[[], None]], None]
    is_drafting: Callable[[], bool]


class LocalRequest(Request[Result], Generic[Result, Report]):
    """A local request keeps the worker's reports in an inbox, and makes its result from them.

    One thread reads the reports of all requests, so it only delivers them. A caller who is waiting
    for this request does the rest, and when there is none, a thread of the pool does. Reports are
    taken one by one, so the result does not depend on how late that happens.
    """

    job: Job | ScoreJob

    def __init__(self, id_: str, key: int, host: Host) -> None:
        super().__init__(id_, key, host.on_end)
        self.left_worker = False  # whether the worker is known to be done with it
        self._host = host
        self._inbox: deque[Report] = deque()
        self._sleepers: list[threading.Event] = []  # callers who will empty the inbox on waking
        self._is_in_pool = False  # so that it takes one of the pool's threads at most
        self._working = threading.Lock()  # guards the subclass's state; `deliver` never takes it
        self._is_over = False  # whether the last report that counts has been taken
        self._finishing = threading.Lock()  # held by the thread that makes the result

    def deliver(self, report: Report) -> None:
        with self._changed:
            if self.outcome:
                return
            self._inbox.append(report)
            self.nfe = report.nfe
            if not self._note(report):
                return
            if self._sleepers:
                self._sleepers[0].set()
            elif not self._is_in_pool:
                self._is_in_pool = True
                self._host.run_in_pool(self._work_in_pool)

    def cancel(self) -> None:
        self._work(abort=True)

    def _leave(self) -> None:
        outcome, seconds = self.outcome, time.monotonic() - self.submitted_at
        if isinstance(outcome, Reply | Scores):
            self.nfe = outcome.nfe  # later reports may have come meanwhile
            result = f"{outcome.finish_reason}, {outcome.usage['completion_tokens']} tokens"
        else:
            result = f"failed ({outcome})"
        super()._leave()
        log.info(
            "request %s: %s from a prompt of %d, %d passes, %.3f s",
            *(self.id, result, len(self.job.prompt), self.nfe, seconds),
        )

    def _sleep(self, woken: threading.Event, timeout: float | None) -> None:
        try:
            with self._changed:
                self._sleepers.append(woken)
            try:
                woken.wait(timeout)
            finally:
                with self._changed:
                    self._sleepers.remove(woken)
            self._work()
        except BaseException:  # Ctrl-C ends the caller's wait, and not the request
            self._host.run_in_pool(self._work)
            raise

    def _work_in_pool(self) -> None:
        while True:
            self._work()
            with self._changed:
                if self._is_over or self.outcome or not self._inbox:
                    self._is_in_pool = False
                    return

    def _work(self, abort: bool = False) -> None:
        """Take the reports that have come, and end the request if it is over or aborted."""
        if self.outcome:
            return
        try:
            with self._working:
                while self._inbox and not self._is_over and not self.outcome:
                    self._is_over = self._take(self._inbox.popleft())
                if abort:  # under the lock, so that no more is streamed than the result holds
                    self.end(self._result(aborted=True))
            # The result's checks can be slow, so neither an abort nor a reader waits for them.
            if self._is_over and not self.outcome and self._finishing.acquire(blocking=False):
                try:
                    self.end(self._result(aborted=False))
                finally:
                    self._finishing.release()
        except Exception as error:
            self.end(as_engine_error(self.id, error))

    def _note(self, report: Report) -> bool:
        """Note what must be known as the report arrives, and say whether it needs work at once."""
        raise NotImplementedError

    def _take(self, report: Report) -> bool:
        """Apply a report, and say whether the request is over."""
        raise NotImplementedError

    def _result(self, aborted: bool) -> Result | EngineError:
        raise NotImplementedError
