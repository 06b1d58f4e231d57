"""The dispatcher connects requests to the worker that the supervisor is currently running."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from engine.errors import EngineError, EngineUnavailable
from engine.frontend.logs import ModelLog
from engine.frontend.process import WorkerProcess
from engine.frontend.registry import Registry
from engine.frontend.requests.local import LocalRequest
from engine.frontend.served import ServedModel
from engine.frontend.status import STARTING, Status
from engine.messages import Abort, Counters, Failed, Gauges, ModelInfo, Started, Tick
from engine.params.options import EngineOptions

log = logging.getLogger("unmask.engine")
load_log = log.getChild("load")  # disabled by CLI commands that raise the load error themselves


class Dispatcher:
    """Sends jobs to the worker, and routes its reports to their requests.

    The supervisor calls the `worker_*` methods on threads that all requests share, so those methods
    must not do per-request work such as detokenizing.
    """

    def __init__(
        self,
        options: EngineOptions,
        status: Status,
        requests: Registry[LocalRequest[Any, Any]],
        name: str | None,
    ) -> None:
        self._name = name
        self.log = ModelLog(log, name)
        self._options = options
        self._status = status
        self._lock = status.lock
        self.requests = requests
        self.worker: WorkerProcess | None = None
        self.model: ServedModel | None = None  # kept across worker restarts
        self._counters: Counter[str] = Counter(dict.fromkeys([*vars(Counters()), "restarts"], 0))
        self._gauges = Gauges()

    def send(self, request: LocalRequest[Any, Any]) -> None:
        with self._lock:
            self.requests.add(request)
            assert self.worker, "there is one while the status is ok and the model is held"
            self.worker.send(request.job)

    def forget(self, request: LocalRequest[Any, Any]) -> None:
        with self._lock:
            self.requests.retire(request)
            if self.worker and not request.left_worker:
                self.worker.send(Abort(request.key))

    def jobs_in_worker(self) -> list[LocalRequest[Any, Any]]:
        """Return the requests that still need the worker, unlike those building their reply."""
        return [request for request in self.requests.unfinished() if not request.left_worker]

    def is_drafting(self) -> bool:
        worker = self.worker
        return bool(worker and worker.heartbeat.is_drafting)

    def stats(self) -> dict[str, float]:
        with self._lock:
            requests = self.requests.unfinished()
            started = sum(request.started_at is not None for request in requests)
            return {
                **self._counters,
                **vars(self._gauges),
                "running": started,
                "waiting": len(requests) - started,
                "cache_used": self._gauges.cache_used if requests else 0,
                "cache_tokens": self.model.info.cache_tokens if self.model else 0,
            }

    def worker_ready(self, worker: WorkerProcess, info: ModelInfo) -> None:
        model = ServedModel(replace(info, name=self._name or info.name), self._options, self.model)
        model.announce(self.log)
        with self._lock:
            self.worker = worker
            self.model = model
            # Resend the jobs that the last worker never started.
            for request in self.jobs_in_worker():
                worker.send(request.job)
            self._status.set("ok")

    def worker_loading(self, detail: str) -> None:
        """A load on demand leaves the status ok, and "failed" stays until a load succeeds."""
        with self._lock:
            if self._status.name in STARTING:
                self._status.set(self._status.name, detail)

    def worker_absent(self, status: str, cause: str = "") -> None:
        with self._lock:
            self.worker = None
            self._gauges = Gauges()
            self._status.set(status, cause)

    def worker_lost(self, cause: str, *, while_loading: bool) -> None:
        with self._lock:
            is_new_failure = (self._status.name, self._status.cause) != ("failed", cause)
            if not while_loading:
                self._counters["restarts"] += 1
            self._status.set("failed" if while_loading else "restarting", cause)
            lost_requests = [r for r in self.jobs_in_worker() if while_loading or r.started_at]
        if while_loading:
            level = logging.ERROR if is_new_failure else logging.DEBUG
            ModelLog(load_log, self._name).log(level, "cannot load the model: %s", cause)
        else:
            self.log.error("%s; starting another", cause)
        for request in lost_requests:
            request.end(EngineUnavailable(f"{cause}; send the request again", code="worker_lost"))

    def worker_reported(self, report: Started | Tick) -> None:
        if isinstance(report, Started):
            for request in filter(None, map(self.requests.by_key, report.keys)):
                request.started_at = time.monotonic()
            return
        with self._lock:
            self._counters.update(vars(report.counters))
            self._gauges = report.gauges
        for event in report.events:
            if not (target := self.requests.by_key(event.key)):
                continue  # the request was aborted while this event was in flight
            if isinstance(event, Failed):
                target.end(EngineError(event.cause))
            else:
                target.deliver(event)
