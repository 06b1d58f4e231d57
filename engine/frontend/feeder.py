"""Keep an engine busy from a long list of requests, for `generate` and the `batch` command."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from engine.errors import EngineError, EngineUnavailable, QueueFull, RequestTimeout
from engine.frontend import locks
from engine.frontend.requests.replies import Reply
from engine.frontend.requests.request import Request
from engine.params.fields import SamplingParams

WINDOW = 2048  # the most results buffered in memory behind a slow request
_TRIES = 3  # attempts alongside other requests, before it is suspected of killing the worker
_RETRY_SECONDS = 0.05  # poll interval while other callers keep the engine's queue full


class FedEngine(Protocol):
    batch_limit: int

    def wait_until_ready(self) -> None: ...
    def submit_request(self, request_id: None, params: SamplingParams) -> Request[Reply]: ...


@dataclass(eq=False)
class _Item:
    params: SamplingParams
    outcome: Reply | EngineError | None = None
    concurrency: int = WINDOW  # the concurrency limit while this item is in flight
    tries: int = 0


class Feeder:
    """Keeps two batches' worth of requests in flight, so that the worker is never idle.

    The other requests wait here, where `--timeout` does not apply. A request whose failure may have
    been caused by concurrent requests is retried at a lower concurrency.
    """

    def __init__(self, engine: FedEngine) -> None:
        self._engine = engine
        self._concurrency = 2 * engine.batch_limit
        self._pending: deque[_Item] = deque()  # items not yet yielded, in order
        self._unsent: deque[_Item] = deque()
        self._submitted: dict[_Item, Request[Reply]] = {}
        self._has_queued = False  # whether more than one batch was ever in flight
        self._woken = locks.Event()

    def outcomes(
        self, batch: Iterable[SamplingParams | EngineError]
    ) -> Generator[Reply | EngineError, None, None]:
        """Yield each item's reply or error, in order. An error in `batch` is passed through."""
        source = iter(batch)
        try:
            while True:
                self._woken.clear()
                self._collect()
                while self._send() and len(self._pending) < WINDOW and self._pull_next(source):
                    pass
                if not self._pending:
                    return
                if not self._pending[0].outcome:
                    self._woken.wait(_RETRY_SECONDS)
                while self._pending and (outcome := self._pending[0].outcome):
                    self._pending.popleft()
                    yield outcome
        finally:
            for request in self._submitted.values():
                request.cancel()

    def _pull_next(self, source: Iterator[SamplingParams | EngineError]) -> bool:
        """Move the next item of `source` to the queue. Return False if there is none."""
        for item in source:
            if isinstance(item, EngineError):
                self._pending.append(_Item(SamplingParams(), item))
            else:
                self._pending.append(_Item(item))
                self._unsent.append(self._pending[-1])
            return True
        return False

    def _send(self) -> bool:
        """Submit as many unsent items as the limits allow. Return whether all were submitted."""
        while self._unsent:
            item = self._unsent[0]
            # An item that must run alone is the only one in flight, so checking the oldest is
            # enough.
            oldest = next(iter(self._submitted), item)
            concurrency = min(self._concurrency, item.concurrency, oldest.concurrency)
            if len(self._submitted) >= concurrency or not self._submit(item):
                return False
            item.concurrency = concurrency
            item.tries += 1
            if len(self._submitted) > self._engine.batch_limit:
                self._has_queued = True
            self._unsent.popleft()
        return True

    def _submit(self, item: _Item) -> bool:
        """Submit an item, or record its error. Return False if it must be tried again later."""
        try:
            self._engine.wait_until_ready()  # raises if the model has failed or stopped
            try:
                request = self._engine.submit_request(None, item.params)
            except (QueueFull, EngineUnavailable):
                return False
        except EngineError as error:
            item.outcome = error
        else:
            self._submitted[item] = request
            request.listen(self._woken)
        return True

    def _collect(self) -> None:
        ended = [item for item, request in self._submitted.items() if request.outcome]
        for item in reversed(ended):
            try:
                item.outcome = self._submitted.pop(item).result()
            except EngineError as error:
                if self._plan_retry(item, error):
                    self._unsent.appendleft(item)
                else:
                    item.outcome = error

    def _plan_retry(self, item: _Item, error: EngineError) -> bool:
        """Return whether to retry, lowering the concurrency if other requests may be to blame."""
        batch_limit = self._engine.batch_limit
        if (
            isinstance(error, RequestTimeout)
            and self._has_queued
            and item.concurrency > batch_limit
        ):
            self._concurrency = batch_limit  # it may have timed out in the engine's queue
            return True
        if not isinstance(error, EngineUnavailable) or (
            item.tries > _TRIES and item.concurrency == 1
        ):
            return False
        if item.tries >= _TRIES:  # run it alone, so that only the culprit fails
            item.concurrency = 1
        return True
