"""`Request` is the caller's handle to a request. Subclasses supply its events."""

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
    """The handle that `submit_request` returns. It ends exactly once, in a result or an error."""

    def __init__(self, id_: str, key: int, on_end: Callable[[Any], None]) -> None:
        self.id = id_
        self.key = key
        self._on_end = on_end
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
        """One of waiting, running (or a speculation phase), completed, cancelled or failed."""
        if self.outcome is None:
            return "waiting" if self.started_at is None else self._running_status()
        if isinstance(self.outcome, EngineError):
            return "failed"
        return "cancelled" if self.outcome.finish_reason == "abort" else "completed"

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the result. After `timeout`, raise TimeoutError; the request keeps running."""
        # A caller with a timeout does not process reports, since that could overrun it.
        if timeout is None and not self.outcome:
            woken = self.listen(locks.Event())
            while not self.outcome:
                self._wait(woken, None)
                woken.clear()
        with self._changed:
            outcome = self._changed.wait_for(lambda: self.outcome, timeout)
        if outcome is None:
            raise TimeoutError(f"request {self.id} is still {self.status}")
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def cancel(self) -> None:
        """End the request now. Its result has the settled text, and `finish_reason` "abort"."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Update | Result]:
        """Yield a stream's updates as they come and then the result, or raise its error."""
        return (event for _, event in filter(None, merged_events([self])))

    def listen(self, woken: threading.Event) -> threading.Event:
        """Register `woken` to be set whenever the request has something new to read."""
        self._listeners.append(woken)
        if self.outcome:
            woken.set()
        return woken

    def end(self, outcome: Result | EngineError) -> None:
        with self._changed:
            if self.outcome:
                return
            self.outcome = outcome
            try:  # free the id and the queue slot before the caller wakes
                self._finalize()
            finally:
                self._wake()

    def _finalize(self) -> None:
        self._on_end(self)

    def _wake(self) -> None:
        self._changed.notify_all()
        for listener in self._listeners:
            listener.set()

    def _wait(self, woken: threading.Event, timeout: float | None) -> None:
        """Wait for `woken`. A subclass may use the waiting thread to process this request."""
        woken.wait(timeout)

    def _running_status(self) -> str:
        return "running"

    def _read(self) -> Sequence[Update | Result]:
        """Return the events that are new since the last call."""
        return [self.result()] if self.outcome else []


def merged_events(
    requests: Sequence[Request[Result]], silence: float | None = None
) -> Iterator[tuple[int, Update | Result] | None]:
    """Yield (request index, event) pairs, and None after `silence` seconds with no event."""
    woken = locks.Event()
    unfinished = dict(enumerate(requests))
    for request in requests:
        request.listen(woken)
    last_yield_at = time.monotonic()
    while unfinished:
        woken.clear()
        for index, request in list(unfinished.items()):
            for event in request._read():
                yield index, event
                last_yield_at = time.monotonic()
                if not isinstance(event, Update):
                    del unfinished[index]
        if silence is not None and unfinished and time.monotonic() >= last_yield_at + silence:
            yield None
            last_yield_at = time.monotonic()
        if unfinished:
            timeout = None if silence is None else last_yield_at + silence - time.monotonic()
            next(iter(unfinished.values()))._wait(woken, timeout)


def as_engine_error(request_id: str, error: Exception) -> EngineError:
    """Return the error that ends a request. An unexpected exception is logged and wrapped."""
    if isinstance(error, EngineError):
        return error
    logging.getLogger("unmask.engine").error("request %s failed", request_id, exc_info=error)
    return EngineError(f"{type(error).__name__}: {str(error)[:200]}")
