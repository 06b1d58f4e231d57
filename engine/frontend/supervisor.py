"""The supervisor starts a worker, notices when it dies or freezes, and starts another."""

from __future__ import annotations

import logging
import threading
import time

from engine.errors import EngineError
from engine.frontend import locks
from engine.frontend.dispatcher import Dispatcher
from engine.frontend.process import WorkerProcess
from engine.messages import LoadFailed, Loading, ModelInfo, Ready, Report, Tick
from engine.params.options import EngineOptions

log = logging.getLogger("unmask.engine")

POLL_SECONDS = 0.05
STOP_GRACE_SECONDS = 2.0
# Exponential backoff after a failed load.
FIRST_RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 300.0
# Exponential backoff after a crash.
FIRST_RESTART_SECONDS = 0.1
MAX_RESTART_SECONDS = 30.0
HEALTHY_SECONDS = 60.0  # a worker that stays up this long resets the backoff
COMPILE_SECONDS = 300.0  # added to the stall timeout while loading
LOG_SECONDS = 3.0  # between log lines about the same loading stage


class Supervisor(threading.Thread):
    def __init__(self, options: EngineOptions, dispatcher: Dispatcher) -> None:
        super().__init__(name="unmask-supervisor", daemon=True)
        self._options = options
        self._dispatcher = dispatcher
        self._stopping = False
        self._woken = locks.Event()
        self._info: ModelInfo | None = None
        self._excluded: frozenset[str] = frozenset()  # kernels suspected of killing a worker
        # State reported by the current worker.
        self._load_result: Ready | LoadFailed | None = None
        self._has_served = False
        self._logged_topic = ""  # the last loading stage that was logged
        self._logged_at = 0.0

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()
        self.join()

    def run(self) -> None:
        delay = 0.0
        while not self._stopping:
            self._load_result = None
            self._has_served = False
            try:
                seconds_ready = self._run_worker()
            except OSError as error:  # out of processes, files or shared memory
                self._dispatcher.worker_lost(
                    f"cannot start the worker: {error}", while_loading=True
                )
                seconds_ready = None
            if seconds_ready is None:
                delay = min(max(2 * delay, FIRST_RETRY_SECONDS), MAX_RETRY_SECONDS)
            elif self._has_served or seconds_ready > HEALTHY_SECONDS:
                delay = FIRST_RESTART_SECONDS
            else:
                delay = min(max(2 * delay, FIRST_RESTART_SECONDS), MAX_RESTART_SECONDS)
            resume_at = time.monotonic() + delay
            while not self._stopping and time.monotonic() < resume_at:
                self._pause()

    def _run_worker(self) -> float | None:
        """Run one worker until it exits. Return the seconds it was ready, or None if never."""
        worker = WorkerProcess(
            self._options, self._info, self._excluded, self._receive, self._woken.set
        )
        cause = self._watch(worker, is_loading=True)
        ready_at = None
        if isinstance(self._load_result, Ready) and not self._stopping:
            try:
                self._dispatcher.worker_ready(worker, self._load_result.info)
            except EngineError as error:
                cause = str(error)
            else:
                self._info = self._load_result.info
                ready_at = time.monotonic()
                cause = self._watch(worker)

        if ready_at:  # update the status before `close`: a large process can take seconds to exit
            self._dispatcher.worker_absent(cause or "the worker has died")
        grace = 0 if cause or (self._stopping and not ready_at) else STOP_GRACE_SECONDS
        how_it_exited = worker.close(grace)
        if isinstance(self._load_result, LoadFailed):
            cause = self._load_result.cause
        cause = cause or f"the worker {how_it_exited}"
        suspect = worker.heartbeat.suspect.decode()
        if suspect and suspect not in self._excluded and not self._stopping:
            self._excluded |= {suspect}
            log.error("%s while it ran the kernels for %s; the next goes without", cause, suspect)
            if not ready_at:  # not a failed load: retry without that kernel
                return 0.0
        if not self._stopping:
            self._dispatcher.worker_lost(cause, while_loading=not ready_at)
        return ready_at and time.monotonic() - ready_at

    def _watch(self, worker: WorkerProcess, is_loading: bool = False) -> str | None:
        """Watch the heartbeat until loading ends or the worker exits. Return the cause of a stall.

        Loading only counts as stalled while it runs a suspect kernel, which it may have to compile
        first.
        """
        heartbeat = worker.heartbeat
        stalled = 0.0
        progress = heartbeat.beats, heartbeat.suspect
        limit = self._options.stall_timeout
        if is_loading:
            limit += COMPILE_SECONDS
        while worker.is_alive and not self._stopping and not (is_loading and self._load_result):
            # Cap each interval, so that a suspended machine does not look like a stall.
            waited = min(self._pause(), 4 * POLL_SECONDS)
            if (now := (heartbeat.beats, heartbeat.suspect)) != progress:
                progress = now
                stalled = 0.0
            elif heartbeat.suspect if is_loading else self._dispatcher.jobs_in_worker():
                stalled += waited  # accumulates even if each client gives up before the limit
            if stalled > limit:
                return f"the worker made no progress for {limit:g} s"
        return None

    def _pause(self) -> float:
        """Sleep for one poll interval, expire timed-out requests, and return the time taken."""
        began = time.monotonic()
        self._woken.wait(POLL_SECONDS)
        self._woken.clear()
        self._dispatcher.requests.expire()
        return time.monotonic() - began

    def _receive(self, report: Report) -> None:
        if isinstance(report, Loading):
            # A download reports twice a second, which suits /health but would flood the log.
            topic = report.detail.partition(":")[0]
            now = time.monotonic()
            if topic != self._logged_topic or now > self._logged_at + LOG_SECONDS:
                self._logged_topic = topic
                self._logged_at = now
                log.info("%s", report.detail)
            self._dispatcher.worker_absent(report.detail)
        elif isinstance(report, Ready | LoadFailed):
            self._load_result = report
            self._woken.set()
        else:
            if isinstance(report, Tick) and report.counters.passes > 0:
                self._has_served = True
            self._dispatcher.worker_reported(report)
