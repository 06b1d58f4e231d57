"""A request as its caller holds it. Subclasses say where its events come from."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from engine.errors import EngineError
from engine.frontend.requests.replies import Reply, Scores, Update

Result = TypeVar("Result", Reply, Scores)


class Request(Generic[Result]):
    """Made by `LLMEngine.submit_request`. It ends exactly once: in a result or in an error."""

    def __init__(self, id_: str, on_end: Callable[[Any], None]) -> None:
        self.id, self._on_end = id_, on_end
        self._changed = threading.Condition()
        self._listeners: list[threading.Event] = []
        self.outcome: Result | EngineError | None = None
        self.nfe = 0
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.first_text_at: float | None = None

    @property
    def status(self) -> str:
        """waiting, running (or its phase, with a drafter), completed, cancelled or failed."""
        if self.outcome is None:
            return "waiting" if self.started_at is None else self._activity()
        if isinstance(self.outcome, EngineError):
            return "failed"
        return "cancelled" if self.outcome.finish_reason == "abort" else "completed"

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. After `timeout` this raises TimeoutError, and decoding goes on."""
        with self._changed:
            outcome = self._changed.wait_for(lambda: self.outcome, timeout)
        if outcome is None:
            raise TimeoutError(f"request {self.id} is still {self.status}")
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def cancel(self) -> None:
        """End it now. Its result has what there is so far, and `finish_reason` abort."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Update | Result]:
        """With `stream`, updates as they come. Then the result, or its error is raised."""
        return (event for _, event in filter(None, merged_events([self])))

    def end(self, outcome: Result | EngineError) -> None:
        with self._changed:
            if self.outcome:
                return
            self.outcome = outcome
            # Before the caller wakes, so that it finds the id and the place in the queue free.
            self._on_end(self)
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        for listener in self._listeners:
            listener.set()

    def _activity(self) -> str:
        return "running"

    def _read(self) -> Sequence[Update | Result]:
        """What is new since the last call."""
        return [self.result()] if self.outcome else []


def merged_events(
    requests: Sequence[Request[Result]], silence: float | None = None
) -> Iterator[tuple[int, Update | Result] | None]:
    """Each event with its request's index, and None after each `silence` seconds without one."""
    woken, unfinished = threading.Event(), dict(enumerate(requests))
    for request in requests:
        request._listeners.append(woken)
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
            woken.wait(None if silence is None else spoke_at + silence - time.monotonic())
