"""A request with several choices is several engine requests, which answer to its one id."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from engine import InvalidRequest, Request
from engine.frontend.base import Engine

_REMEMBERED = 1024  # ended groups whose status can still be asked
# A group has the status of its choice that is furthest from completed. Running ranks 0.
_RANKS = {"waiting": 1, "failed": 2, "cancelled": 3, "completed": 4}


@dataclass
class Group:
    """A group holds the engine requests of one HTTP request, one for each choice."""

    id: str | None
    is_admitting: bool = True  # more requests may yet be added
    is_cancelled: bool = False
    requests: list[Request[Any]] = field(default_factory=list)

    @property
    def is_under_way(self) -> bool:
        return self.is_admitting or any(request.outcome is None for request in self.requests)

    def cancel(self) -> None:
        self.is_cancelled = True
        for request in self.requests:
            request.cancel()

    def status(self) -> dict[str, Any]:
        statuses = ["waiting"] * self.is_admitting + [request.status for request in self.requests]
        status = min(statuses, key=lambda status: _RANKS.get(status, 0))
        return {"id": self.id, "status": status, "nfe": sum(r.nfe for r in self.requests)}


class Groups:
    """The groups are looked up and aborted by id. Any other id is passed on to the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._open: dict[str, Group] = {}
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def open(self, request_id: str | None) -> Group:
        group = Group(request_id)
        if request_id:
            with self._lock:
                # The engine frees the id when the first choice ends, which is too early.
                if (other := self._open.get(request_id)) and other.is_under_way:
                    raise InvalidRequest(f"request_id {request_id} is in use", "request_id")
                self._open[request_id] = group
        return group

    def close(self, group: Group) -> None:
        with self._lock:
            if not group.id or self._open.get(group.id) is not group:
                return
            del self._open[group.id]
            if group.requests:
                self._ended.pop(group.id, None)
            if len(group.requests) > 1:  # the engine remembers a single request by itself
                self._ended[group.id] = group.status()
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def status(self, request_id: str) -> dict[str, Any] | None:
        with self._lock:
            group, ended = self._open.get(request_id), self._ended.get(request_id)
        if group and group.requests:
            return group.status()
        return ended or self._engine.request_status(request_id)

    def cancel(self, request_id: str) -> None:
        if group := self._open.get(request_id):
            group.cancel()
        self._engine.cancel_request(request_id)
