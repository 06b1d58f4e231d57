"""An engine as its callers see it: submit, events, cancel and health."""

from __future__ import annotations

import threading
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Self, overload

from engine.errors import EngineUnavailable, InvalidRequest, QueueFull, RequestTimeout
from engine.frontend.requests.replies import Reply, Scores
from engine.frontend.requests.request import Request
from engine.params.fields import REQUEST_ID, SamplingParams, ScoreParams
from engine.params.options import EngineOptions

_REMEMBERED = 1024  # ended requests whose status can still be asked


class Engine:
    """Keeps the status and the requests. A subclass runs them: in a worker, or on replicas."""

    def __init__(self, options: EngineOptions, request_limit: int) -> None:
        self.options, self.request_limit = options, request_limit
        self.ready_event = threading.Event()
        # A request's own lock is always taken before this one, so nothing here ends a request
        # while holding it.
        self._lock = threading.Condition()
        self._status, self._cause = "stopped", "the engine has not been started"
        self._by_id: dict[str, Request[Any]] = {}  # the oldest first
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def start(self) -> None:
        """Begin to load the model, and return at once. `ready_event` is set while it serves."""
        raise NotImplementedError

    def stop(self) -> None:
        """End all requests, and let go of the model."""
        with self._lock:
            self._set_status("stopped", "the engine was shut down")
            unfinished = list(self._by_id.values())
        for request in unfinished:
            request.end(EngineUnavailable("the engine was shut down before the request ended"))

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Raises `EngineUnavailable`, with the cause, if the load fails or `timeout` passes."""
        with self._lock:
            self._lock.wait_for(lambda: self._status not in ("loading", "restarting"), timeout)
            self._require_serving()

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @overload
    def submit_request(self, request_id: str | None, params: SamplingParams) -> Request[Reply]: ...
    @overload
    def submit_request(self, request_id: str | None, params: ScoreParams) -> Request[Scores]: ...

    def submit_request(
        self, request_id: str | None, params: SamplingParams | ScoreParams
    ) -> Request[Any]:
        """Admit a request. With no id here or in `params`, one is made up."""
        with self._lock:
            self._require_room()
        if request_id is None:
            request_id = params.request_id or f"req-{uuid.uuid4().hex}"
        return self._submit(REQUEST_ID.check("request_id", request_id), params)

    def generate(self, batch: Iterable[SamplingParams]) -> list[Reply]:
        """Any number of requests, run together. The replies are in the same order."""
        replies: list[Reply] = []
        pending: deque[Request[Reply]] = deque()
        try:
            for params in batch:
                while pending and len(self._by_id) >= self.request_limit:
                    replies.append(pending[0].result())
                    pending.popleft()
                pending.append(self.submit_request(None, params))
            return [*replies, *(request.result() for request in pending)]
        finally:
            for request in pending:
                request.cancel()

    def request_status(self, request_id: str) -> dict[str, Any] | None:
        """For a request that is under way or ended lately; else None."""
        with self._lock:
            request = self._by_id.get(request_id)
            return _summary(request) if request else self._ended.get(request_id)

    def cancel_request(self, request_id: str) -> None:
        """Abort the request with this id, if it is under way."""
        if request := self._by_id.get(request_id):
            request.cancel()

    def health(self) -> dict[str, Any]:
        with self._lock:
            serving = self._status == "ok"
            report = {"status": self._status, "model_loaded": serving, "model": self.options.model}
            return report | self._describe() | ({} if serving else {"error": self._cause})

    def stats(self) -> dict[str, float]:
        """Counters since the engine was made, and present levels."""
        raise NotImplementedError

    def has_requests(self) -> bool:
        return bool(self._by_id)

    def expire_requests(self) -> None:
        limit = self.options.timeout
        with self._lock:
            cutoff = time.monotonic() - limit
            late = list(takewhile(lambda r: r.submitted_at < cutoff, self._by_id.values()))
        for request in late:
            request.end(RequestTimeout(f"the request took more than {limit:g} s (--timeout)"))

    def _submit(self, request_id: str, params: SamplingParams | ScoreParams) -> Request[Any]:
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """What `health` says of the model, once that is known."""
        raise NotImplementedError

    # ---- With the lock held

    def _register(self, request: Request[Any]) -> None:
        self._require_room()
        if request.id in self._by_id:
            raise InvalidRequest(f"request_id {request.id} is in use", "request_id")
        request.submitted_at = time.monotonic()  # so that they are in order
        self._by_id[request.id] = request

    def _retire(self, request: Request[Any]) -> None:
        del self._by_id[request.id]
        self._ended.pop(request.id, None)
        self._ended[request.id] = _summary(request)
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def _require_serving(self) -> None:
        if self._status != "ok":
            state = "failed to load" if self._status == "failed" else f"is {self._status}"
            raise EngineUnavailable(f"the model {state}: {self._cause}", code=self._status)

    def _require_room(self) -> None:
        self._require_serving()
        if len(self._by_id) >= self.request_limit:
            raise QueueFull(
                f"the queue is full (--max-queue {self.options.max_queue}); try again soon"
            )

    def _set_status(self, status: str, cause: str = "") -> None:
        if self._status != "stopped":
            self._status, self._cause = status, cause
        if self._status == "ok":
            self.ready_event.set()
        else:
            self.ready_event.clear()
        self._lock.notify_all()


def _summary(request: Request[Any]) -> dict[str, Any]:
    return {"id": request.id, "status": request.status, "nfe": request.nfe}
