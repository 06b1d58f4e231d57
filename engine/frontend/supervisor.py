"""The supervisor runs a worker while its model is wanted, and replaces one that dies or freezes."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from engine.errors import EngineError
from engine.frontend.dispatcher import Dispatcher
from engine.frontend.eviction import Evictor, memory_of
from engine.frontend.process import WorkerProcess
from engine.frontend.residency import Machine, Residency
from engine.messages import LoadFailed, Loading, ModelInfo, NeedsRoom, Ready, Report, Room, Tick
from engine.params.options import EngineOptions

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
    def __init__(
        self, options: EngineOptions, dispatcher: Dispatcher, residency: Residency, machine: Machine
    ) -> None:
        super().__init__(name="unmask-supervisor", daemon=True)
        self._options = options
        self._dispatcher = dispatcher
        self._stopping = False
        self._residency = residency
        self._machine = machine
        self._log = dispatcher.log
        self._woken = residency.woken
        self._info: ModelInfo | None = None
        self._excluded: frozenset[str] = frozenset()  # kernels suspected of killing a worker
        # State reported by the current worker.
        self._load_result: Ready | LoadFailed | None = None
        self._need: NeedsRoom | None = None
        self._unload_reason: str | None = None
        self._has_served = False
        self._logged_topic = ""  # the last loading stage that was logged
        self._logged_at = 0.0

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()
        self.join()

    def run(self) -> None:
        residency = self._residency
        delay = 0.0
        while self._await_turn():
            self._load_result = None
            self._need = None
            self._unload_reason = None
            self._has_served = False
            try:
                seconds_ready = self._run_worker()
            except Exception as error:  # most likely out of processes, files or shared memory
                self._dispatcher.worker_lost(
                    f"cannot start the worker: {error}", while_loading=True
                )
                seconds_ready = None
            residency.worker_exited(has_failed=seconds_ready is None)
            if self._unload_reason:
                delay = 0.0
                continue
            if seconds_ready is None:
                longest = MAX_RESTART_SECONDS if residency.is_on_demand else MAX_RETRY_SECONDS
                delay = min(max(2 * delay, FIRST_RETRY_SECONDS), longest)
            elif self._has_served or seconds_ready > HEALTHY_SECONDS:
                delay = FIRST_RESTART_SECONDS
            else:
                delay = min(max(2 * delay, FIRST_RESTART_SECONDS), MAX_RESTART_SECONDS)
            resume_at = time.monotonic() + delay
            while not self._stopping and time.monotonic() < resume_at:
                self._pause()
            residency.end_backoff()

    def _await_turn(self) -> bool:
        """Wait until the model is to be loaded. Return False if the engine stops first."""
        while not self._stopping:
            if self._residency.take_turn():
                return True
            self._pause()
        return False

    def _run_worker(self) -> float | None:
        """Run one worker until it exits. Return the seconds it was ready, or None if it failed."""
        previous = self._info
        if previous and self._residency.is_on_demand and not self._residency.is_busy:
            # No job was sized for the old cache, so the new one can suit the memory that is free.
            previous = replace(previous, cache_tokens=0)
        evictor = Evictor(self._residency, self._machine)
        worker = WorkerProcess(
            self._options,
            previous,
            self._excluded,
            on_report=self._receive,
            on_exit=self._woken.set,
            log_prefix=self._log.prefix,
        )
        try:
            cause = self._watch(worker, evictor)
        except Exception:
            worker.close(0)
            raise
        finally:
            evictor.close()
        ready_at = None
        if isinstance(self._load_result, Ready) and not (self._stopping or self._unload_reason):
            info = self._load_result.info
            try:
                self._dispatcher.worker_ready(worker, info)
            except EngineError as error:
                cause = str(error)
            else:
                self._residency.worker_ready(memory_of(info.device))
                self._info = info
                ready_at = time.monotonic()
                cause = self._watch(worker)

        if self._unload_reason:
            self._dispatcher.worker_absent("ok")
            worker.close(STOP_GRACE_SECONDS if ready_at else 0)
            self._log.info("the model is unloaded: %s", self._unload_reason)
            return 0.0
        if ready_at:  # update the status before `close`: a large process can take seconds to exit
            self._residency.worker_dying()
            self._dispatcher.worker_absent("restarting", cause or "the worker has died")
        grace = 0 if cause or (self._stopping and not ready_at) else STOP_GRACE_SECONDS
        how_it_exited = worker.close(grace)
        if isinstance(self._load_result, LoadFailed):
            cause = self._load_result.cause
        cause = cause or f"the worker {how_it_exited}"
        suspect = worker.heartbeat.suspect.decode()
        if suspect and suspect not in self._excluded and not self._stopping:
            self._excluded |= {suspect}
            self._log.error(
                "%s while it ran the kernels for %s; the next goes without", cause, suspect
            )
            if not ready_at:  # not a failed load: retry without that kernel
                return 0.0
        if not self._stopping:
            self._dispatcher.worker_lost(cause, while_loading=not ready_at)
        return ready_at and time.monotonic() - ready_at

    def _watch(self, worker: WorkerProcess, evictor: Evictor | None = None) -> str | None:
        """Watch the heartbeat until loading ends or the worker exits. Return the cause of a stall.

        A worker that is loading has an `evictor`. It only counts as stalled while it is suspended
        or runs a suspect kernel, which it may have to compile first.
        """
        is_loading = evictor is not None
        heartbeat = worker.heartbeat
        stalled = 0.0
        progress = heartbeat.beats, heartbeat.suspect
        while worker.is_alive and not self._stopping and not (is_loading and self._load_result):
            # Cap each interval, so that a suspended machine does not look like a stall.
            waited = min(self._pause(), 4 * POLL_SECONDS)
            self._unload_reason = self._residency.reason_to_unload()
            if self._unload_reason:
                break
            if evictor and self._need:
                self._answer_need(worker, evictor.answer(self._need))
                continue
            limit = self._options.stall_timeout
            if not is_loading:
                has_work = bool(self._dispatcher.jobs_in_worker())
            elif worker.is_suspended:
                has_work = True
            else:
                has_work = bool(heartbeat.suspect)
                limit += COMPILE_SECONDS
            if (now := (heartbeat.beats, heartbeat.suspect)) != progress:
                progress = now
                stalled = 0.0
            elif has_work:
                stalled += waited  # accumulates even if each client gives up before the limit
            if stalled > limit:
                return f"the worker made no progress for {limit:g} s"
        return None

    def _answer_need(self, worker: WorkerProcess, was_freed: bool | None) -> None:
        if was_freed is not None:
            self._need = None
            worker.send(Room(was_freed))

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
                self._log.info("%s", report.detail)
            self._residency.note_progress(report.detail)
            self._dispatcher.worker_loading(report.detail)
        elif isinstance(report, NeedsRoom):
            self._residency.note_progress("waiting for another model to leave")
            self._need = report
            self._woken.set()
        elif isinstance(report, Ready | LoadFailed):
            self._load_result = report
            self._woken.set()
        else:
            if isinstance(report, Tick) and report.counters.passes > 0:
                self._has_served = True
            self._dispatcher.worker_reported(report)
