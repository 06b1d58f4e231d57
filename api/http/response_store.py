"""An LRU store of responses, so that a later request can refer to one instead of resending it.

The store is in memory only, and its keys are random ids that the server generates.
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

MAX_BYTES = 256 * 2**20
_ENTRY_OVERHEAD_BYTES = 1024  # in addition to its JSON


@dataclass(slots=True)
class _Entry:
    # Both are serialized JSON, so their size is known and a later request cannot mutate them.
    response: str
    history: str  # all items before this response's output, including earlier responses'
    item_ids: Sequence[str]
    expires_at: float

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + _ENTRY_OVERHEAD_BYTES


class ResponseStore:
    def __init__(self, ttl: float, max_bytes: int = MAX_BYTES) -> None:
        """An entry expires `ttl` seconds after its last use, or is evicted when over capacity."""
        self.is_enabled = ttl > 0
        self._ttl = ttl
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._response_of_item: dict[str, str] = {}  # output item id -> response id
        self._bytes = 0

    def add(self, response: Json, history: Sequence[Json]) -> None:
        item_ids = [item["id"] for item in response["output"]]
        entry = _Entry(json.dumps(response), json.dumps(history), item_ids, expires_at=0.0)
        with self._lock:
            if response["id"] in self._entries:
                return
            entry.expires_at = time.monotonic() + self._ttl
            self._entries[response["id"]] = entry
            self._response_of_item |= dict.fromkeys(item_ids, response["id"])
            self._bytes += entry.size
            self._evict()

    def response(self, id_: str) -> Json:
        return json.loads(self._touch(id_).response)

    def items_up_to(self, id_: str) -> list[Json]:
        """Return the whole conversation that ends with that response's output."""
        entry = self._touch(id_)
        return json.loads(entry.history) + json.loads(entry.response)["output"]

    def item(self, id_: str) -> Json:
        output = json.loads(self._touch(id_, is_item_id=True).response)["output"]
        return next(item for item in output if item["id"] == id_)

    def delete(self, id_: str) -> None:
        self._touch(id_)
        with self._lock:
            self._remove(id_)

    def _touch(self, id_: str, is_item_id: bool = False) -> _Entry:
        with self._lock:
            self._evict()
            key = self._response_of_item.get(id_, "") if is_item_id else id_
            if entry := self._entries.get(key):
                entry.expires_at = time.monotonic() + self._ttl
                self._entries.move_to_end(key)
                return entry
        cause = "it has expired, or the server has restarted since, or it was never stored"
        if not self.is_enabled:
            cause = "this server stores no responses (--response-ttl 0)"
        raise NotFound(f"{id_[:80]!r} is not found: {cause}")

    def _evict(self) -> None:
        now = time.monotonic()
        while self._entries:
            id_, oldest = next(iter(self._entries.items()))
            if oldest.expires_at > now and self._bytes <= self._max_bytes:
                return
            self._remove(id_)

    def _remove(self, id_: str) -> None:
        if entry := self._entries.pop(id_, None):
            self._bytes -= entry.size
            for item_id in entry.item_ids:
                del self._response_of_item[item_id]
