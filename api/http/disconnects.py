"""The watcher notices that a client has gone while its request's thread waits for the engine."""

from __future__ import annotations

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class DisconnectWatcher:
    """A watcher has one thread for all connections, so a full queue costs no polling."""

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
                    # Ask again: by now the descriptor may belong to another request.
                    if all(key is not ready for ready, _ in self._selector.select(0)):
                        continue
                    self._selector.unregister(key.fd)
                    closed = _is_closed(key.fileobj)  # type: ignore[arg-type]
                if closed:
                    key.data()


def _is_closed(connection: socket.socket) -> bool:
    """Tell whether a readable socket holds an end of file, and not the client's next request."""
    try:
        return not socket.socket.recv(connection, 1, socket.MSG_PEEK)  # beneath TLS, if any
    except OSError:
        return True
