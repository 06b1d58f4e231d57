"""The parent writes commands to the worker's queue, and never waits for a worker that is frozen."""

import pickle
import select
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from engine.frontend import locks
from engine.messages import Command

_SURELY_FITS = select.PIPE_BUF - 4  # in a pipe that has room, beside the message's length


class CommandWriter:
    """A small command is written at once. A thread writes the others, and all that follow them."""

    def __init__(self, queue: Any) -> None:
        self._queue, self._room = queue, select.poll()
        self._room.register(queue._writer, select.POLLOUT)
        self._backlog: deque[bytes] = deque()
        self._changed, self._is_closed = locks.Condition(), False
        self._thread = threading.Thread(target=self._catch_up, name="unmask-commands", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        message = pickle.dumps(command)
        with self._changed:
            if not self._backlog and len(message) <= _SURELY_FITS and self._room.poll(0):
                self._write(message)
            else:
                self._backlog.append(message)
                self._changed.notify()

    def close(self) -> None:
        """The worker must be gone, so that no write can block."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self._queue.close()

    def _catch_up(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._is_closed)
                if self._is_closed:
                    return
            self._write(self._backlog[0])  # which stays there meanwhile, to keep the order
            self._backlog.popleft()

    def _write(self, message: bytes) -> None:
        with suppress(OSError):  # the worker has died, which the supervisor will see
            self._queue._writer.send_bytes(message)
