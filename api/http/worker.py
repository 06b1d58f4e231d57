"""This gunicorn worker keeps each connection on one thread, from its accept to its close.

gthread passes a connection back through its main loop after every request. That is two more
switches of thread for each one, and the loop also waits there for a closing client.
"""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gunicorn.workers.gthread import ThreadWorker

_POLL_MILLISECONDS = 500
_LINGER_SECONDS = 2
_CROWDED = 0.75  # of the connections, beyond which idle ones make room


class ConnectionWorker(ThreadWorker):
    def get_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.worker_connections)  # whose threads are made on demand

    def enqueue_req(self, connection: Any) -> None:
        self.tpool.submit(self._serve, connection)

    def _serve(self, connection: Any) -> None:
        try:
            while self._await_request(connection) and self.handle(connection):
                pass
        finally:
            _close(connection.sock)
            self.method_queue.defer(self._count_closed)

    def _await_request(self, connection: Any) -> bool:
        if connection.parser and connection.parser.unreader.buf.getvalue():
            return True  # the client has sent several at once
        readable, deadline = select.poll(), time.monotonic() + self.cfg.keepalive
        readable.register(connection.sock, select.POLLIN)
        while not readable.poll(_POLL_MILLISECONDS):
            is_crowded = self.nr_conns > _CROWDED * self.worker_connections
            if not self.alive or is_crowded or time.monotonic() > deadline:
                return False
        connection.data_ready = True
        return True

    def _count_closed(self) -> None:
        self.nr_conns -= 1


def _close(connection: socket.socket) -> None:
    """Read what the client still sends, or closing would reset the connection under our reply."""
    deadline = time.monotonic() + _LINGER_SECONDS
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(_LINGER_SECONDS)
        while connection.recv(2**16) and time.monotonic() < deadline:
            pass
