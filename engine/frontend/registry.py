"""The registry holds an engine's unfinished requests, and remembers how recent ones ended."""

from __future__ import annotations

import time
from collections import OrderedDict
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar

from engine.errors import InvalidRequest, QueueFull, RequestTimeout
from engine.frontend.requests.request import Request
from engine.frontend.status import Status
from engine.params.options import EngineOptions

_MAX_ENDED = 1024  # finished requests whose status can still be queried

RequestT = TypeVar("RequestT", bound=Request[Any])


class _Ended(NamedTuple):
    summary: dict[str, Any]
    submitted_at: float


class Registry(Generic[RequestT]):
    """Indexes requests by id, which callers use and may reuse, and by the worker's unique key."""

    def __init__(self, status: Status, options: EngineOptions, limit: int) -> None:
        self._status = status
        self._lock = status.lock
        self._options = options
        self._limit = limit
        self._requests: dict[int, RequestT] = {}  # the oldest first
        self._keys: dict[str, int] = {}
        self._ended: OrderedDict[str, _Ended] = OrderedDict()

    def unfinished(self) -> list[RequestT]:
        with self._lock:
            return list(self._requests.values())

    def by_key(self, key: int) -> RequestT | None:
        return self._requests.get(key)

    def by_id(self, request_id: str) -> RequestT | None:
        return self.by_key(self._keys.get(request_id, -1))

    def summary(self, request_id: str) -> dict[str, Any] | None:
        with self._lock:
            if request := self.by_id(request_id):
                return _summary(request)
            ended = self._ended.get(request_id)
            return ended.summary if ended else None

    def submitted_at(self, request_id: str) -> float:
        with self._lock:
            known = self.by_id(request_id) or self._ended.get(request_id)
            return known.submitted_at if known else 0.0

    def require_capacity(self) -> None:
        self._status.require_serving()
        if len(self._requests) >= self._limit:
            flag = f"--max-queue {self._options.max_queue}"
            raise QueueFull(f"the queue is full ({flag}); try again soon")

    def add(self, request: RequestT) -> None:
        with self._lock:
            self.require_capacity()
            if request.id in self._keys:
                raise InvalidRequest(f"request_id {request.id} is in use", "request_id")
            request.submitted_at = time.monotonic()  # set under the lock, so times are in order
            self._requests[request.key] = request
            self._keys[request.id] = request.key

    def retire(self, request: RequestT) -> None:
        with self._lock:
            del self._requests[self._keys.pop(request.id)]
            self._ended.pop(request.id, None)
            self._ended[request.id] = _Ended(_summary(request), request.submitted_at)
            if len(self._ended) > _MAX_ENDED:
                self._ended.popitem(last=False)

    def expire(self) -> None:
        """Fail the requests that have exceeded `--timeout`."""
        limit = self._options.timeout
        with self._lock:
            cutoff = time.monotonic() - limit
            expired = list(takewhile(lambda r: r.submitted_at < cutoff, self._requests.values()))
        for request in expired:
            request.end(RequestTimeout(f"the request took more than {limit:g} s (--timeout)"))


def _summary(request: Request[Any]) -> dict[str, Any]:
    return {"id": request.id, "status": request.status, "nfe": request.nfe}
