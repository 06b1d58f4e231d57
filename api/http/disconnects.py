"""Detects that a client has disconnected while its request's thread waits for the engine."""

from __future__ import annotations

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class DisconnectWatcher:
    """Watches all connections from one thread, so queued requests need no polling."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, connection: socket.socket, on_close: Callable[[], None]) -> None:
        with self._lock:
            self._selector.register(connection, selectors.EVENT_READ, on_close)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="unmask-peers", daemon=True)
                self._thread.start()

    def forget(self, connection: socket.socket) -> None:
        with self._lock, suppress(KeyError, ValueError):
            self._selector.unregister(connection)

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select(1.0):
                with self._lock:
                    # Check again under the lock: the descriptor may now belong to another request.
                    if all(key is not ready for ready, _ in self._selector.select(0)):
                        continue
                    self._selector.unregister(key.fd)
                    closed = _is_closed(key.fileobj)  # type: ignore[arg-type]
                if closed:
                    key.data()


def _is_closed(connection: socket.socket) -> bool:
    """Return whether a readable socket is at EOF, as opposed to holding the next request."""
    try:
        # Peek at the raw socket, bypassing any TLS layer.
        return not socket.socket.recv(connection, 1, socket.MSG_PEEK)
    except OSError:
        return True
