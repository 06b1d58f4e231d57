"""When a model is in memory: it loads for a request, and leaves if it is idle or in the way."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.errors import QueueFull, RequestAborted, RequestTimeout
from engine.frontend import locks
from engine.frontend.registry import Registry
from engine.frontend.status import STARTING, Status, unavailable
from engine.params.options import EngineOptions

_POLL_SECONDS = 0.2  # how soon a waiting caller notices that it was cancelled


class Machine:
    """The models that share one machine's memory. One lock guards all their residencies."""

    def __init__(self, evict_after: float = 0) -> None:
        self.evict_after = evict_after  # seconds that a load waits for a busy model to fall idle
        self.lock = locks.Condition()
        self.models: list[Residency] = []
        self.departures = 0  # how many workers have exited


class Residency:
    """One model's place in memory. Callers `hold` it, and its supervisor calls the rest.

    `state` is unloaded, loading, loaded, unloading or failed. A failed model is not loaded again
    until its supervisor's backoff has passed.
    """

    def __init__(
        self, options: EngineOptions, status: Status, requests: Registry[Any], machine: Machine
    ) -> None:
        self._options = options
        self._status = status
        self._requests = requests
        self._machine = machine
        self._lock = machine.lock
        self.woken = locks.Event()  # wakes the supervisor
        self.state = "unloaded"
        self.detail = ""  # what a load is doing
        self.memory = ""  # that of a GPU, or the host's
        self.is_leaving = False  # it admits nothing, and unloads once its requests have ended
        self.evicted_by: Residency | None = None
        self.is_asking_for_room = False
        self.used_at = self.loaded_at = time.monotonic()
        self.waiting: set[int] = set()  # the threads that wait for the model
        self._holding: set[int] = set()  # the threads that are submitting requests to it
        self._loads_unasked = False  # at the start, and after a crash
        self._has_left = False
        self._keep_alive = self._default_keep_alive = options.idle_timeout or math.inf
        self._queued_at = math.inf  # since when it has waited for its turn to load
        self._progress_at = 0.0
        machine.models.append(self)

    @property
    def neighbours(self) -> list[Residency]:
        return [model for model in self._machine.models if model is not self]

    @property
    def is_on_demand(self) -> bool:
        """Whether a failed load waits for the next request. Otherwise it is retried unasked."""
        return self._has_left or len(self._machine.models) > 1

    @property
    def is_busy(self) -> bool:
        return bool(self._holding or self._requests.unfinished())

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiting) or self.is_busy

    @property
    def is_taking_memory(self) -> bool:
        """Whether other loads must wait, since they could not tell how much memory is free.

        A download or a load that has frozen does not hold them up.
        """
        if self.state != "loading" or self.detail.startswith("downloading"):
            return False
        is_moving = time.monotonic() < self._progress_at + self._options.stall_timeout
        return is_moving or self.is_asking_for_room

    @property
    def idle_seconds_left(self) -> float:
        idle_since = time.monotonic() if self.is_busy else self.used_at
        return max(0.0, idle_since + self._keep_alive - time.monotonic())

    @contextmanager
    def hold(
        self, keep_alive: float | None = None, is_cancelled: Callable[[], bool] = bool
    ) -> Iterator[None]:
        """Keep the model loaded within the block, after waiting for it if necessary."""
        thread = threading.get_ident()
        if thread in self._holding:  # nested
            yield
            return
        try:
            with self._lock:
                if self.state == "loaded" and not self.is_leaving:
                    self._holding.add(thread)
                else:
                    self._wait(thread, is_cancelled)
                if keep_alive is not None:
                    self._keep_alive = keep_alive
            yield
        finally:
            with self._lock:
                self.waiting.discard(thread)
                self._holding.discard(thread)
                self.used_at = time.monotonic()

    def _wait(self, thread: int, is_cancelled: Callable[[], bool]) -> None:
        status = self._status
        if self.state == "failed" or (status.name != "ok" and not self.is_on_demand):
            status.require_serving()
            if self.state == "loaded" and not self.is_leaving:  # it has only now become ready
                self._holding.add(thread)
                return
        if len(self.waiting) >= self._options.request_limit:
            flag = f"--max-queue {self._options.max_queue}"
            raise QueueFull(f"too many requests wait for the model ({flag}); try again soon")
        self.waiting.add(thread)
        self.woken.set()
        timeout = self._options.timeout
        deadline = time.monotonic() + timeout
        while thread not in self._holding:
            if thread not in self.waiting or status.name == "stopped":
                raise unavailable(status.name, status.cause)
            if is_cancelled():
                raise RequestAborted("the request was aborted while it waited for its model")
            if time.monotonic() > deadline:
                raise RequestTimeout(f"the model did not load within {timeout:g} s (--timeout)")
            self._lock.wait(_POLL_SECONDS)

    def unload(self) -> None:
        """Let the running requests end, and return once the worker has exited."""
        with self._lock:
            self._loads_unasked = False
            self._has_left = True
            if self.state in ("unloaded", "failed"):
                return
            self.leave()
            self._lock.wait_for(lambda: not self.is_leaving)

    def leave(self, evicted_by: Residency | None = None) -> None:
        self.is_leaving = True
        self.evicted_by = evicted_by
        self.woken.set()

    def stay(self) -> None:
        self.is_leaving = False
        self.evicted_by = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        """Admit them all at once, so that the model cannot leave again before they have run."""
        self._holding |= self.waiting
        self.waiting.clear()
        self._lock.notify_all()

    def begin(self, *, loads_now: bool) -> None:
        with self._lock:
            self.state = "unloaded"
            self._has_left = False
            self._loads_unasked = loads_now
            if not loads_now:
                self._status.set("ok")

    def take_turn(self) -> bool:
        """Return whether to start a worker now. Models load one at a time, in the order asked."""
        with self._lock:
            if not (self._loads_unasked or self.is_wanted):
                self._queued_at = math.inf
                if self._status.name in STARTING:  # it was unloaded before it could start
                    self._status.set("ok")
                return False
            self._queued_at = min(self._queued_at, time.monotonic())
            if any(n.is_taking_memory or n._queued_at < self._queued_at for n in self.neighbours):
                return False
            self._queued_at = math.inf
            self.state = "loading"
            self.note_progress("starting the worker")
            return True

    def note_progress(self, detail: str) -> None:
        self.detail = detail
        self._progress_at = time.monotonic()

    def worker_ready(self, memory: str) -> None:
        with self._lock:
            self.state = "loaded"
            self.memory = memory
            self.used_at = self.loaded_at = time.monotonic()
            self._loads_unasked = True
            self._admit_waiting()
            self._wake_neighbours()

    def reason_to_unload(self) -> str | None:
        """Return why the worker must exit now, if it must. From then on nothing is admitted."""
        with self._lock:
            if self.is_busy or (self.waiting and self.state == "loading"):
                self.used_at = time.monotonic()
                return None
            if self.is_leaving:
                reason = "memory is short" if self.evicted_by else "it was asked to"
            elif self.state == "loaded" and not self.idle_seconds_left:
                reason = f"it was idle for {self._keep_alive:g} s"
            else:
                return None
            self.state = "unloading"
            self.is_leaving = True
            self._has_left = True
            self._loads_unasked = False
            self._keep_alive = self._default_keep_alive
            return reason

    def worker_dying(self) -> None:
        with self._lock:
            self.state = "unloading"

    def worker_exited(self, *, has_failed: bool = False) -> None:
        with self._lock:
            self.state = "failed" if has_failed else "unloaded"
            if has_failed:
                self.waiting.clear()
            if self.is_leaving or (has_failed and self.is_on_demand):
                self._loads_unasked = False
            self.is_leaving = False
            self.evicted_by = None
            self._machine.departures += 1
            self._lock.notify_all()
            self._wake_neighbours()

    def end_backoff(self) -> None:
        with self._lock:
            self.state = "unloaded"
            # It has served before, so report it as ready. Otherwise a load balancer would never
            # send the request that loads it.
            if self.memory and self._status.name == "failed" and not self._loads_unasked:
                self._status.set("ok")

    def _wake_neighbours(self) -> None:
        for model in self.neighbours:
            model.woken.set()
