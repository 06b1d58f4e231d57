"""An engine's status says whether it serves, and if it does not, why."""

from __future__ import annotations

from engine.errors import EngineUnavailable
from engine.frontend import locks

STARTING = ("loading", "restarting")  # the statuses that are worth waiting out


def unavailable(status: str, cause: str) -> EngineUnavailable:
    state = "failed to load" if status == "failed" else f"is {status}"
    return EngineUnavailable(f"the model {state}: {cause}", code=status)


class Status:
    """The status is ok, loading, restarting, failed or stopped. Its lock is the engine's."""

    def __init__(self) -> None:
        # A request's own lock is always taken first, so nothing ends a request while holding this.
        self.lock = locks.Condition()
        self.ready_event = locks.Event()
        self.name, self.cause = "stopped", "the engine has not been started"

    def begin(self, cause: str) -> None:
        """Leave `stopped`, which `set` never does, so that a late report cannot undo a stop."""
        with self.lock:
            self.name, self.cause = "loading", cause

    def set(self, name: str, cause: str = "") -> None:
        with self.lock:
            if self.name != "stopped":
                self.name, self.cause = name, cause
            if self.name == "ok":
                self.ready_event.set()
            else:
                self.ready_event.clear()
            self.lock.notify_all()

    def require_serving(self, timeout: float | None = 0) -> None:
        """Raise `EngineUnavailable` unless the model serves, or starts to within `timeout`."""
        if self.name == "ok":
            return
        with self.lock:
            self.lock.wait_for(lambda: self.name not in STARTING, timeout)
            if self.name != "ok":
                raise unavailable(self.name, self.cause)
