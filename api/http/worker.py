"""A gunicorn worker with one thread per connection, and timeouts for slow clients.

gunicorn's gthread worker has a fixed pool that slow clients can exhaust, and its main loop blocks
on closing connections. Here each thread blocks only on its own client. A watchdog thread shuts
down sockets that have timed out, which unblocks their threads.
"""

from __future__ import annotations

import resource
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from gunicorn.workers.gthread import ThreadWorker
from werkzeug.wsgi import ClosingIterator

# Each timeout covers a whole phase, so trickling bytes does not reset it.
HEADER_SECONDS = 10
BODY_SECONDS = 60
WRITE_SECONDS = 60
CLOSE_SECONDS = 10
_POLL_SECONDS = 0.2
_HIGH_WATERMARK = 0.75  # above this share of the connection limit, the slowest clients are dropped
_GRACE_SECONDS = 0.5  # a client gets at least this long before it is dropped early
_RESERVED_FILES = 128  # file descriptors for everything except connections


class _Wait(NamedTuple):
    since: float
    deadline: float
    is_idle: bool  # between requests, or after the last


class ConnectionWorker(ThreadWorker):
    worker_connections: int

    def init_process(self) -> None:
        # A connection may need a second file descriptor, to spool a large body.
        files = _raise_file_limit(2 * self.worker_connections + _RESERVED_FILES)
        max_connections = max(8, (files - _RESERVED_FILES) // 2)
        self.worker_connections = min(self.worker_connections, max_connections)
        self._waits: dict[Any, _Wait] = {}  # by connection, longest-waiting first
        self._lock = threading.Lock()
        self._thread_local = threading.local()
        threading.Thread(
            target=self._enforce_timeouts, name="unmask-deadlines", daemon=True
        ).start()
        super().init_process()

    def load_wsgi(self) -> None:
        super().load_wsgi()
        self.wsgi: Any = partial(self._call, self.wsgi)

    def enqueue_req(self, connection: Any) -> None:
        try:
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()
        except RuntimeError:  # the system allows no more threads
            self._count_closed()
            connection.sock.close()

    def _serve(self, connection: Any) -> None:
        self._thread_local.connection = connection
        try:
            is_open = True
            while is_open:
                self._await_request(connection)
                is_open = self.handle(connection)
            self._set_timeout(CLOSE_SECONDS, is_idle=True)
            _drain(connection.sock)
        finally:
            self._set_timeout(None)
            connection.sock.close()
            self.method_queue.defer(self._count_closed)

    def _await_request(self, connection: Any) -> None:
        is_pipelined = connection.parser and connection.parser.unreader.buf.getvalue()
        if not is_pipelined:
            self._set_timeout(self.cfg.keepalive or HEADER_SECONDS, is_idle=True)
            readable = select.poll()
            readable.register(connection.sock, select.POLLIN)
            readable.poll()
        self._set_timeout(HEADER_SECONDS)
        connection.data_ready = True

    def _call(self, app: Any, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        self._set_timeout(None)
        environ["unmask.awaiting_body"] = partial(self._timeout, BODY_SECONDS)
        chunks = app(environ, start_response)

        def written() -> Iterator[bytes]:
            for chunk in chunks:
                with self._timeout(WRITE_SECONDS):
                    yield chunk
            self._set_timeout(BODY_SECONDS)  # for draining any body that the app left unread

        closers: list[Callable[[], None]] = [chunks.close] if hasattr(chunks, "close") else []
        return ClosingIterator(written(), closers)

    def _set_timeout(self, seconds: float | None, is_idle: bool = False) -> None:
        """Set the timeout of this thread's connection. Pass None while the client waits for us."""
        connection = self._thread_local.connection
        now = time.monotonic()
        with self._lock:
            self._waits.pop(connection, None)
            if seconds is not None:
                self._waits[connection] = _Wait(now, now + seconds, is_idle)

    @contextmanager
    def _timeout(self, seconds: float) -> Iterator[None]:
        self._set_timeout(seconds)
        try:
            yield
        finally:
            self._set_timeout(None)

    def _enforce_timeouts(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            excess = self.nr_conns - _HIGH_WATERMARK * self.worker_connections
            with self._lock:  # so that no socket is closed meanwhile and its descriptor reused
                for rank, (connection, wait) in enumerate(list(self._waits.items())):
                    should_evict = rank < excess or (wait.is_idle and not self.alive)
                    deadline = wait.since + _GRACE_SECONDS if should_evict else wait.deadline
                    if now > deadline:
                        del self._waits[connection]
                        with suppress(OSError):  # on the raw socket, bypassing any TLS layer
                            socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)

    def _count_closed(self) -> None:
        self.nr_conns -= 1


def _drain(connection: socket.socket) -> None:
    """Discard unread input, or closing would reset the connection and could lose the reply."""
    with suppress(OSError):
        connection.setblocking(True)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(2**16):
            pass


def _raise_file_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        soft = wanted
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS enforces a cap below the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit
    return soft
