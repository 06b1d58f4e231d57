"""The feeder keeps an engine busy from a long list of requests, for `generate` and for `batch`."""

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

WINDOW = 2048  # requests that may finish behind a slow one, and wait in memory
_TRIES = 3  # beside others, before a request is suspected of killing the worker
_RETRY_SECONDS = 0.05  # how often to look for room in a queue that other callers have filled


class FedEngine(Protocol):
    batch_limit: int

    def wait_until_ready(self) -> None: ...
    def submit_request(self, request_id: None, params: SamplingParams) -> Request[Reply]: ...


@dataclass(eq=False)
class _Item:
    params: SamplingParams
    outcome: Reply | EngineError | None = None
    depth: int = WINDOW  # the most requests that may be submitted at once while this one is
    tries: int = 0


class Feeder:
    """A feeder submits two batches' worth at a time, so that the worker never waits for it.

    The rest wait here, where `--timeout` does not count. A request that may have failed through
    its neighbours' fault is sent again with fewer of them.
    """

    def __init__(self, engine: FedEngine) -> None:
        self._engine, self._depth = engine, 2 * engine.batch_limit
        self._pending: deque[_Item] = deque()  # all that have not been given back, in order
        self._unsent: deque[_Item] = deque()
        self._submitted: dict[_Item, Request[Reply]] = {}
        self._has_queued = False  # whether more were ever submitted than one batch holds
        self._woken = locks.Event()

    def outcomes(
        self, batch: Iterable[SamplingParams | EngineError]
    ) -> Generator[Reply | EngineError, None, None]:
        """Give each item's reply or error, in order. An error in `batch` is passed through."""
        source = iter(batch)
        try:
            while True:
                self._woken.clear()
                self._collect()
                while self._send() and len(self._pending) < WINDOW and self._draw(source):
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

    def _draw(self, source: Iterator[SamplingParams | EngineError]) -> bool:
        for item in source:
            if isinstance(item, EngineError):
                self._pending.append(_Item(SamplingParams(), item))
            else:
                self._pending.append(_Item(item))
                self._unsent.append(self._pending[-1])
            return True
        return False

    def _send(self) -> bool:
        """Submit what there is room for, and say whether that was everything."""
        while self._unsent:
            item = self._unsent[0]
            oldest = next(iter(self._submitted), item)  # one that must run alone is the only one
            depth = min(self._depth, item.depth, oldest.depth)
            if len(self._submitted) >= depth or not self._submit(item):
                return False
            item.depth, item.tries = depth, item.tries + 1
            self._has_queued |= len(self._submitted) > self._engine.batch_limit
            self._unsent.popleft()
        return True

    def _submit(self, item: _Item) -> bool:
        try:
            self._engine.wait_until_ready()  # which raises if the model is gone for good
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
        """Say whether the error may be its neighbours' fault, and leave it fewer of them if so."""
        width = self._engine.batch_limit
        if isinstance(error, RequestTimeout) and self._has_queued and item.depth > width:
            self._depth = width  # some of its time may have gone on waiting for a place
            return True
        if not isinstance(error, EngineUnavailable) or (item.tries > _TRIES and item.depth == 1):
            return False
        if item.tries >= _TRIES:  # alone, only the one that kills the worker fails
            item.depth = 1
        return True
