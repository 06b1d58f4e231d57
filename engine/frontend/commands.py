"""Write commands to the worker's queue without ever blocking on a frozen worker."""

import pickle
import select
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from engine.frontend import locks
from engine.messages import Command

# The largest message that a writable pipe takes without blocking, after the 4-byte length header.
_MAX_DIRECT_BYTES = select.PIPE_BUF - 4


class CommandWriter:
    """Writes commands to the worker's pipe, in order.

    A small command is written directly if the pipe is writable. Any other goes into a backlog,
    along with all that follow it, and a background thread writes those.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._writable = select.poll()
        self._writable.register(queue._writer, select.POLLOUT)
        self._backlog: deque[bytes] = deque()
        self._changed = locks.Condition()
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._drain_backlog, name="unmask-commands", daemon=True
        )
        self._thread.start()

    def send(self, command: Command) -> None:
        message = pickle.dumps(command)
        with self._changed:
            if not self._backlog and len(message) <= _MAX_DIRECT_BYTES and self._writable.poll(0):
                self._write(message)
            else:
                self._backlog.append(message)
                self._changed.notify()

    def close(self) -> None:
        """Stop the writer thread. The worker must have exited, so that no write can block."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self._queue.close()

    def _drain_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._is_closed)
                if self._is_closed:
                    return
            # The message stays in the backlog during the write, so that `send` cannot overtake it.
            self._write(self._backlog[0])
            self._backlog.popleft()

    def _write(self, message: bytes) -> None:
        with suppress(OSError):  # the worker has died; the supervisor will notice
            self._queue._writer.send_bytes(message)
