"""Who holds which slots of the K/V pool. Free of torch."""

from __future__ import annotations

import bisect


class SlotAllocator:
    """Hands out contiguous ranges, so that attention reads a request's cache in place.

    The lowest gap wins: on a CPU, pages that no request has reached are never committed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: list[range] = []  # by start

    @property
    def used(self) -> int:
        return sum(map(len, self._held))

    def reserve(self, count: int) -> range | None:
        start = 0
        for held in self._held:
            if held.start - start >= count:
                break
            start = held.stop
        if start + count > self.capacity:
            return None
        slots = range(start, start + count)
        bisect.insort(self._held, slots, key=lambda held: held.start)
        return slots

    def release(self, slots: range, keeping: int = 0) -> None:
        """All but the first `keeping`."""
        index = self._held.index(slots)
        self._held[index : index + 1] = [slots[:keeping]] if keeping else []
