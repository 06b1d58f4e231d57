"""Groups the engine requests of a multi-choice HTTP request under that request's id."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from engine import InvalidRequest, Request
from engine.frontend.pool import ModelPool

_MAX_ENDED_GROUPS = 1024  # finished groups whose status can still be queried
# A group reports the lowest-ranked status among its choices. Any running status has rank 0.
_RANKS = {"waiting": 1, "failed": 2, "cancelled": 3, "completed": 4}


@dataclass
class RequestGroup:
    """The engine requests of one HTTP request, one per choice."""

    id: str | None
    is_admitting: bool = True  # more requests may still be added
    awaits_model: bool = True
    is_cancelled: bool = False
    requests: list[Request[Any]] = field(default_factory=list)

    @property
    def is_in_flight(self) -> bool:
        return self.is_admitting or any(request.outcome is None for request in self.requests)

    def cancel(self) -> None:
        self.is_cancelled = True
        for request in self.requests:
            request.cancel()

    def status(self) -> dict[str, Any]:
        statuses = ["waiting"] if self.is_admitting else []
        if self.awaits_model and self.is_cancelled:
            statuses = ["cancelled"]
        statuses += [request.status for request in self.requests]
        status = min(statuses, key=lambda status: _RANKS.get(status, 0))
        return {"id": self.id, "status": status, "nfe": sum(r.nfe for r in self.requests)}


class Groups:
    """Looks up and aborts groups by id. An id with no group is passed on to the engines."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._open: dict[str, RequestGroup] = {}
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def open(self, request_id: str | None) -> RequestGroup:
        group = RequestGroup(request_id)
        if request_id:
            with self._lock:
                # The engine frees the id when the first choice ends, which is too early.
                if (other := self._open.get(request_id)) and other.is_in_flight:
                    raise InvalidRequest(f"request_id {request_id} is in use", "request_id")
                self._open[request_id] = group
        return group

    def close(self, group: RequestGroup) -> None:
        with self._lock:
            if not group.id or self._open.get(group.id) is not group:
                return
            del self._open[group.id]
            if group.requests:
                self._ended.pop(group.id, None)
            # The engine remembers a single request by itself.
            if len(group.requests) > 1 or (group.awaits_model and group.is_cancelled):
                self._ended[group.id] = group.status()
            if len(self._ended) > _MAX_ENDED_GROUPS:
                self._ended.popitem(last=False)

    def status(self, request_id: str) -> dict[str, Any] | None:
        with self._lock:
            group = self._open.get(request_id)
            ended = self._ended.get(request_id)
        if group and (group.requests or group.awaits_model):
            return group.status()
        return ended or self._pool.request_status(request_id)

    def cancel(self, request_id: str) -> None:
        if group := self._open.get(request_id):
            group.cancel()
        self._pool.cancel_request(request_id)
