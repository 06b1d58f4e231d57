"""A thread pool that processes the requests on which no caller is waiting."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class ThreadPool:
    """A pool that always keeps an idle thread, so that a slow task never delays the next one.

    `ThreadPoolExecutor` does not fit: it starts threads from the submitting thread, and it rejects
    tasks once the main thread has exited, although other threads may still use the engine.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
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
            with self._lock, suppress(RuntimeError):  # raised if no thread can be started
                self._idle -= 1
                if not self._idle:
                    self._add_thread()
            task()
            with self._lock:
                self._idle += 1
        self.close()  # pass the shutdown sentinel on to the next thread
