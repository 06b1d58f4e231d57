"""An engine's status: whether it is serving and, if not, why."""

from __future__ import annotations

from engine.errors import EngineUnavailable
from engine.frontend import locks

STARTING = ("loading", "restarting")  # transient statuses, which callers may wait out


def unavailable(status: str, cause: str) -> EngineUnavailable:
    state = "failed to load" if status == "failed" else f"is {status}"
    return EngineUnavailable(f"the model {state}: {cause}", code=status)


class Status:
    """One of ok, loading, restarting, failed or stopped. `lock` is the engine-wide lock."""

    def __init__(self) -> None:
        # Lock order: a request's lock comes first, so never end a request while holding this one.
        self.lock = locks.Condition()
        self.ready_event = locks.Event()
        self.name = "stopped"
        self.cause = "the engine has not been started"

    def begin(self, cause: str) -> None:
        """Move from `stopped` to `loading`.

        `set` never leaves `stopped`, so that a late report cannot undo a stop.
        """
        with self.lock:
            self.name = "loading"
            self.cause = cause

    def set(self, name: str, cause: str = "") -> None:
        with self.lock:
            if self.name != "stopped":
                self.name = name
                self.cause = cause
            if self.name == "ok":
                self.ready_event.set()
            else:
                self.ready_event.clear()
            self.lock.notify_all()

    def require_serving(self, timeout: float | None = 0) -> None:
        """Raise `EngineUnavailable` unless the model is ready, or becomes so within `timeout`."""
        if self.name == "ok":
            return
        with self.lock:
            self.lock.wait_for(lambda: self.name not in STARTING, timeout)
            if self.name != "ok":
                raise unavailable(self.name, self.cause)
