"""Spawn one worker process, with its own queues and the threads that read them."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from engine.children import isolated_spawn
from engine.frontend.commands import CommandWriter
from engine.messages import Command, Heartbeat, ModelInfo, Report, Stop
from engine.params.options import EngineOptions
from engine.worker import entry

log = logging.getLogger("unmask.engine")

_NAME = "unmask-worker"
_logged_notices: set[str] = set()


class WorkerProcess:
    """A handle to one worker process.

    On Linux the worker dies with the thread that created it, so that thread must outlive it.
    """

    def __init__(
        self,
        options: EngineOptions,
        previous: ModelInfo | None,
        excluded: frozenset[str],
        on_report: Callable[[Report], None],
        on_exit: Callable[[], None],
        log_prefix: str,
    ) -> None:
        # Typed as Any, since we use the private ends of its queues.
        context: Any = multiprocessing.get_context("spawn")
        with isolated_spawn(_NAME):
            commands, reports, logs = (context.SimpleQueue() for _ in range(3))
            self.heartbeat: Heartbeat = context.RawValue(Heartbeat)
            self._process = context.Process(
                target=entry.main,
                args=(options, previous, excluded, commands, reports, logs, self.heartbeat),
                name=_NAME,
            )
            with _signals_blocked():
                self._process.start()
        self.pid = self._process.pid
        # Close our copies of the worker's pipe ends, so that its death is an EOF, even mid-message.
        for end in (commands._reader, reports._writer, logs._writer):
            end.close()
        self._commands = CommandWriter(commands)
        self._readers = [
            _start_reader("unmask-reports", reports, on_report, on_exit),
            _start_reader(
                "unmask-logs", logs, partial(_handle_log_record, log_prefix), lambda: None
            ),
        ]

    @property
    def is_alive(self) -> bool:
        return self._readers[0].is_alive() and self._process.is_alive()

    @property
    def is_suspended(self) -> bool:
        try:
            import psutil
        except ImportError:  # --mock runs without it
            return False
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def send(self, command: Command) -> None:
        self._commands.send(command)

    def close(self, grace: float) -> str:
        """Ask the worker to stop, kill it after `grace` seconds, and return how it exited."""
        self.send(Stop())
        self._process.join(grace)
        # Killed from outside, so no kernel is to blame.
        if self._process.exitcode == -signal.SIGKILL:
            self.heartbeat.set_suspect("")
        self._process.kill()
        self._process.join()
        for reader in self._readers:
            reader.join(5)  # with a timeout, since the application's log handler may block
        self._commands.close()
        code = self._process.exitcode or 0
        self._process.close()
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL, which the system also sends when memory runs out)"
        return f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _start_reader(
    name: str, queue: Any, handle: Callable[[Any], None], on_end: Callable[[], None]
) -> threading.Thread:
    def read() -> None:
        while True:
            try:
                message = queue.get()
            except (EOFError, OSError):
                break
            try:
                handle(message)
            except Exception:
                log.exception("a message from the worker could not be handled")
        queue.close()
        on_end()

    thread = threading.Thread(target=read, name=name, daemon=True)
    thread.start()
    return thread


def _handle_log_record(prefix: str, record: logging.LogRecord) -> None:
    record.msg = prefix + record.msg  # the worker has formatted it
    logger = logging.getLogger(record.name)
    if not logger.isEnabledFor(record.levelno) or record.getMessage() in _logged_notices:
        return
    if record.name == "unmask.notices":  # log each once, since every restart repeats them
        _logged_notices.add(record.getMessage())
    logger.handle(record)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals while spawning, so that an early Ctrl-C waits until the child ignores it."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, entry.GROUP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
