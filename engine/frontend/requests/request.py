"""`Request` is what a caller holds. Its subclasses say where its events come from."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from engine.errors import EngineError
from engine.frontend import locks
from engine.frontend.requests.replies import Reply, Scores, Update

Result = TypeVar("Result", Reply, Scores)


class Request(Generic[Result]):
    """A request comes from `submit_request`, and ends exactly once, in a result or an error."""

    def __init__(self, id_: str, key: int, on_end: Callable[[Any], None]) -> None:
        self.id, self.key, self._on_end = id_, key, on_end
        self._changed = locks.Condition()
        self._listeners: list[threading.Event] = []
        self.outcome: Result | EngineError | None = None
        self.nfe = 0
        self.prompt_tokens = 0
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.first_text_at: float | None = None

    @property
    def status(self) -> str:
        """The status is waiting, running (or a drafter's phase), completed, cancelled or failed."""
        if self.outcome is None:
            return "waiting" if self.started_at is None else self._activity()
        if isinstance(self.outcome, EngineError):
            return "failed"
        return "cancelled" if self.outcome.finish_reason == "abort" else "completed"

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. After `timeout` this raises TimeoutError, and decoding goes on."""
        # A caller with a deadline takes on no work, which might outlast it.
        if timeout is None and not self.outcome:
            woken = self.listen(locks.Event())
            while not self.outcome:
                self._sleep(woken, None)
                woken.clear()
        with self._changed:
            outcome = self._changed.wait_for(lambda: self.outcome, timeout)
        if outcome is None:
            raise TimeoutError(f"request {self.id} is still {self.status}")
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def cancel(self) -> None:
        """End the request now. Its result has what is settled, and `finish_reason` abort."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Update | Result]:
        """Give a stream's updates as they come, and then the result, or raise its error."""
        return (event for _, event in filter(None, merged_events([self])))

    def listen(self, woken: threading.Event) -> threading.Event:
        """Have `woken` set whenever the request has something new to read."""
        self._listeners.append(woken)
        if self.outcome:
            woken.set()
        return woken

    def end(self, outcome: Result | EngineError) -> None:
        with self._changed:
            if self.outcome:
                return
            self.outcome = outcome
            try:  # before the caller wakes, so that it finds the id and its place in the queue free
                self._leave()
            finally:
                self._wake()

    def _leave(self) -> None:
        self._on_end(self)

    def _wake(self) -> None:
        self._changed.notify_all()
        for listener in self._listeners:
            listener.set()

    def _sleep(self, woken: threading.Event, timeout: float | None) -> None:
        """Wait for `woken`. A subclass may use the waiting thread for this request's work."""
        woken.wait(timeout)

    def _activity(self) -> str:
        return "running"

    def _read(self) -> Sequence[Update | Result]:
        """Give the events that are new since the last call."""
        return [self.result()] if self.outcome else []


def merged_events(
    requests: Sequence[Request[Result]], silence: float | None = None
) -> Iterator[tuple[int, Update | Result] | None]:
    """Give each event with its request's index, and None after `silence` seconds without one."""
    woken, unfinished = locks.Event(), dict(enumerate(requests))
    for request in requests:
        request.listen(woken)
    spoke_at = time.monotonic()
    while unfinished:
        woken.clear()
        for index, request in list(unfinished.items()):
            for event in request._read():
                yield index, event
                spoke_at = time.monotonic()
                if not isinstance(event, Update):
                    del unfinished[index]
        if silence is not None and unfinished and time.monotonic() >= spoke_at + silence:
            yield None
            spoke_at = time.monotonic()
        if unfinished:
            timeout = None if silence is None else spoke_at + silence - time.monotonic()
            next(iter(unfinished.values()))._sleep(woken, timeout)


def as_engine_error(request_id: str, error: Exception) -> EngineError:
    """Log an exception that nothing foresaw, and give the error that ends its request."""
    logging.getLogger("unmask.engine").error("request %s failed", request_id, exc_info=error)
    return EngineError(f"{type(error).__name__}: {str(error)[:200]}")
