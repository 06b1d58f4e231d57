"""A pool of threads does the work of the requests that no caller is waiting for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class ThreadPool:
    """The pool always has an idle thread, so a slow task never delays the next one.

    `ThreadPoolExecutor` would start threads from the caller's, and refuses tasks once the main
    thread has ended, although others may still use the engine.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock, self._idle = threading.Lock(), 0
        with self._lock:
            self._add_thread()

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name="unmask-requests", daemon=True).start()
        self._idle += 1

    def _serve(self) -> None:
        while task := self._tasks.get():
            with self._lock, suppress(RuntimeError):  # the system has no more threads to give
                self._idle -= 1
                if not self._idle:
                    self._add_thread()
            task()
            with self._lock:
                self._idle += 1
        self.close()  # for the next thread
