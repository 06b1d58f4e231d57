"""The registry holds an engine's unfinished requests, and remembers how recent ones ended."""

from __future__ import annotations

import time
from collections import OrderedDict
from itertools import takewhile
from typing import Any, Generic, TypeVar

from engine.errors import InvalidRequest, QueueFull, RequestTimeout
from engine.frontend.requests.request import Request
from engine.frontend.status import Status
from engine.params.options import EngineOptions

_REMEMBERED = 1024  # ended requests whose status can still be asked

Held = TypeVar("Held", bound=Request[Any])


class Registry(Generic[Held]):
    """Callers name a request by its id, which may be used again, and the worker by its key."""

    def __init__(self, status: Status, options: EngineOptions, limit: int) -> None:
        self._status, self._lock, self._options, self._limit = status, status.lock, options, limit
        self._requests: dict[int, Held] = {}  # the oldest first
        self._keys: dict[str, int] = {}
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def unfinished(self) -> list[Held]:
        with self._lock:
            return list(self._requests.values())

    def by_key(self, key: int) -> Held | None:
        return self._requests.get(key)

    def by_id(self, request_id: str) -> Held | None:
        return self.by_key(self._keys.get(request_id, -1))

    def summary(self, request_id: str) -> dict[str, Any] | None:
        with self._lock:
            request = self.by_id(request_id)
            return _summary(request) if request else self._ended.get(request_id)

    def require_room(self) -> None:
        self._status.require_serving()
        if len(self._requests) >= self._limit:
            flag = f"--max-queue {self._options.max_queue}"
            raise QueueFull(f"the queue is full ({flag}); try again soon")

    def add(self, request: Held) -> None:
        with self._lock:
            self.require_room()
            if request.id in self._keys:
                raise InvalidRequest(f"request_id {request.id} is in use", "request_id")
            request.submitted_at = time.monotonic()  # under the lock, so that they are in order
            self._requests[request.key], self._keys[request.id] = request, request.key

    def retire(self, request: Held) -> None:
        with self._lock:
            del self._requests[self._keys.pop(request.id)]
            self._ended.pop(request.id, None)
            self._ended[request.id] = _summary(request)
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def expire(self) -> None:
        """End the requests that are past `--timeout`."""
        limit = self._options.timeout
        with self._lock:
            cutoff = time.monotonic() - limit
            late = list(takewhile(lambda r: r.submitted_at < cutoff, self._requests.values()))
        for request in late:
            request.end(RequestTimeout(f"the request took more than {limit:g} s (--timeout)"))


def _summary(request: Request[Any]) -> dict[str, Any]:
    return {"id": request.id, "status": request.status, "nfe": request.nfe}
