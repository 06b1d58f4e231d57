"""Find memory for a worker that is loading, by unloading other models."""

from __future__ import annotations

import time
from operator import attrgetter

from engine.frontend.residency import Machine, Residency
from engine.messages import NeedsRoom


def memory_of(device: str) -> str:
    """Name the memory that a device uses. Apple's GPU shares the host's."""
    return device if device.startswith("cuda") else "host"


class Evictor:
    """Answers one worker's requests for room. Only a worker can tell whether its model fits, so
    models leave one at a time, and it tries again after each.
    """

    def __init__(self, model: Residency, machine: Machine) -> None:
        self._model = model
        self._machine = machine
        self._began_at = time.monotonic()
        self._departures = machine.departures  # as of the worker's last try

    def answer(self, need: NeedsRoom) -> bool | None:
        """Return whether memory was freed, or None if that is not decided yet."""
        with self._machine.lock:
            was_freed = self._decide(need)
            self._model.is_asking_for_room = was_freed is None
            if was_freed is not None:
                self._departures = self._machine.departures
                self._model.note_progress("planning again")
                self.close()
            return was_freed

    def close(self) -> None:
        """Let the models that are still draining for this one stay after all."""
        with self._machine.lock:
            self._model.is_asking_for_room = False
            for model in self._model.neighbours:
                if model.evicted_by is self._model and model.state == "loaded":
                    model.stay()

    def _decide(self, need: NeedsRoom) -> bool | None:
        if self._machine.departures > self._departures:
            return True
        neighbours = self._model.neighbours
        on_device = [model for model in neighbours if model.memory == memory_of(need.device)]
        loaded = [model for model in on_device if model.state == "loaded"]
        idle = [model for model in loaded if not model.is_busy]
        if any(m.state == "unloading" for m in on_device) or any(m.is_leaving for m in idle):
            return None
        if not loaded:
            is_unsettled = any(n.is_taking_memory and not n.is_asking_for_room for n in neighbours)
            return None if is_unsettled else False
        if not need.is_required and not (idle and self._model.is_wanted):
            return False
        if not self._model.is_wanted:
            # A load that nobody waits for gives way, and does not disturb the others.
            self._model.leave(evicted_by=self._model)
        elif idle:
            min(idle, key=attrgetter("used_at")).leave(evicted_by=self._model)
        elif self._has_waited() and not any(model.is_leaving for model in loaded):
            min(loaded, key=attrgetter("loaded_at")).leave(evicted_by=self._model)
        return None

    def _has_waited(self) -> bool:
        return time.monotonic() >= self._began_at + self._machine.evict_after
