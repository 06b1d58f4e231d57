"""Responses are kept for a while, so that a later request can name them instead of replaying them.

The store is in memory only, and its keys are random ids of our own.
"""

from __future__ import annotations

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from werkzeug.exceptions import NotFound

Json = dict[str, Any]

MOST_BYTES = 256 * 2**20
_BYTES_FOR_AN_ENTRY = 1024  # beside its JSON


@dataclass(slots=True)
class _Entry:
    # Both are JSON, whose size is known and which no later request can change.
    response: str
    history: str  # the items before its output, those of earlier responses included
    item_ids: Sequence[str]
    expires_at: float

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + _BYTES_FOR_AN_ENTRY


class ResponseStore:
    def __init__(self, ttl: float, most_bytes: int = MOST_BYTES) -> None:
        """An entry lasts `ttl` seconds from its last use, or until its room is needed."""
        self.is_on = ttl > 0
        self._ttl = ttl
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the least recently used first
        self._owners: dict[str, str] = {}  # the response of each output item
        self._bytes = 0

    def add(self, response: Json, history: Sequence[Json]) -> None:
        item_ids = [item["id"] for item in response["output"]]
        entry = _Entry(json.dumps(response), json.dumps(history), item_ids, expires_at=0.0)
        with self._lock:
            if response["id"] in self._entries:
                return
            entry.expires_at = time.monotonic() + self._ttl
            self._entries[response["id"]] = entry
            self._owners |= dict.fromkeys(item_ids, response["id"])
            self._bytes += entry.size
            self._evict()

    def response(self, id_: str) -> Json:
        return json.loads(self._use(id_).response)

    def items_up_to(self, id_: str) -> list[Json]:
        """Return the whole conversation that ends with that response's output."""
        entry = self._use(id_)
        return json.loads(entry.history) + json.loads(entry.response)["output"]

    def item(self, id_: str) -> Json:
        output = json.loads(self._use(id_, is_an_item=True).response)["output"]
        return next(item for item in output if item["id"] == id_)

    def delete(self, id_: str) -> None:
        self._use(id_)
        with self._lock:
            self._remove(id_)

    def _use(self, id_: str, is_an_item: bool = False) -> _Entry:
        with self._lock:
            self._evict()
            key = self._owners.get(id_, "") if is_an_item else id_
            if entry := self._entries.get(key):
                entry.expires_at = time.monotonic() + self._ttl
                self._entries.move_to_end(key)
                return entry
        cause = "it has expired, or the server has restarted since, or it was never stored"
        if not self.is_on:
            cause = "this server stores no responses (--response-ttl 0)"
        raise NotFound(f"{id_[:80]!r} is not found: {cause}")

    def _evict(self) -> None:
        now = time.monotonic()
        while self._entries:
            id_, oldest = next(iter(self._entries.items()))
            if oldest.expires_at > now and self._bytes <= self._most_bytes:
                return
            self._remove(id_)

    def _remove(self, id_: str) -> None:
        if entry := self._entries.pop(id_, None):
            self._bytes -= entry.size
            for item_id in entry.item_ids:
                del self._owners[item_id]
