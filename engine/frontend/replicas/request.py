"""A remote request runs on a replica, and its events arrive over a streaming handle."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from engine.errors import EngineError, EngineUnavailable, QueueFull
from engine.frontend.replicas.replica import RequestStatus
from engine.frontend.requests.replies import Snapshot, Update
from engine.frontend.requests.request import Request
from engine.params.fields import SamplingParams, ScoreParams

# Retries, with linear backoff, of a request that no replica has started.
_MAX_ATTEMPTS = 8
_BACKOFF_SECONDS = 0.1
_CANCEL_SECONDS = 5.0


class RemoteRequest(Request[Any]):
    def __init__(
        self,
        id_: str,
        key: int,
        on_end: Callable[[Any], None],
        handle: Any,
        params: SamplingParams | ScoreParams,
    ) -> None:
        super().__init__(id_, key, on_end)
        self._handle = handle
        self._params = params
        self._ticket = uuid.uuid4().hex  # unique among all of a cluster's callers
        self._updates: list[Update] = []
        self._remote_status = "running"
        self._is_admitted = False
        self._is_cancelled = False
        self._stream: Any = None

    def send(self) -> None:
        """Block until a replica has admitted the request. Raise if it was rejected."""
        threading.Thread(target=self._relay_with_retries, name="unmask-relay", daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: self._is_admitted or self.outcome)
        if not self._is_admitted:
            self.result()

    def cancel(self) -> None:
        """Ask the replica for the aborted reply, since only the replica has the text so far."""
        if self.outcome:
            return
        self._is_cancelled = True
        self._broadcast_cancel()
        with self._changed:
            if not self._changed.wait_for(lambda: self.outcome, _CANCEL_SECONDS):
                self.end(
                    EngineUnavailable("its replica did not answer an abort", code="worker_lost")
                )

    def end(self, outcome: Any) -> None:
        super().end(outcome)
        if isinstance(outcome, EngineError) and self._stream:
            self._stream.cancel()

    def _broadcast_cancel(self) -> None:
        """Broadcast the abort in the background, since a handle cannot address one replica."""

        def broadcast() -> None:
            with suppress(Exception):  # if this fails, so does the request's stream
                self._handle.broadcast("cancel", self._ticket).results(timeout_s=_CANCEL_SECONDS)

        threading.Thread(target=broadcast, name="unmask-abort", daemon=True).start()

    def _relay_with_retries(self) -> None:
        for attempt in range(_MAX_ATTEMPTS):
            try:
                outcome = self._relay()
                can_retry = isinstance(outcome, EngineUnavailable | QueueFull)
                can_retry &= not self._is_admitted
            except Exception as error:  # Ray raises many exception types for a lost replica
                cause = f"its replica was lost ({type(error).__name__}); send the request again"
                outcome = EngineUnavailable(cause, code="worker_lost")
                can_retry = True
            if self.outcome or self.started_at or not can_retry:
                break
            time.sleep(_BACKOFF_SECONDS * attempt)
        self._stream = None
        self.end(outcome)

    def _relay(self) -> Any:
        self._stream = self._handle.options(stream=True).submit.remote(
            self._ticket, self.id, self._params
        )
        for item in self._stream:
            if not isinstance(item, RequestStatus | Update):
                if timings := getattr(item, "timings", None):
                    self.started_at = time.monotonic() - timings["generate_s"]
                    self.first_text_at = self.first_text_at or time.monotonic()
                self.nfe = getattr(item, "nfe", self.nfe)
                return item
            self._apply(item)
        raise EOFError

    def _apply(self, item: RequestStatus | Update) -> None:
        # The abort may have reached the replica before the request did, so send it again.
        if self._is_cancelled and isinstance(item, RequestStatus):
            self._broadcast_cancel()
        with self._changed:
            self._is_admitted = True
            self.nfe = item.nfe
            if isinstance(item, Update):
                self.first_text_at = self.first_text_at or time.monotonic()
                self._updates = [item] if isinstance(item, Snapshot) else [*self._updates, item]
            elif item.status != "waiting":
                self._remote_status = item.status
            if isinstance(item, RequestStatus):
                self.prompt_tokens = item.prompt_tokens
            if item != RequestStatus("waiting", 0, self.prompt_tokens):
                self.started_at = self.started_at or time.monotonic()
            self._wake()

    def _running_status(self) -> str:
        return self._remote_status

    def _read(self) -> Sequence[Any]:
        with self._changed:
            updates = self._updates
            self._updates = []
            return [*updates, *super()._read()]
