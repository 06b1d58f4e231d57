"""`unmask serve` runs the app under gunicorn, whose one worker is the engine's parent process."""

from __future__ import annotations

import errno
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication

from api.http.app import build_app, require_ray, start_models
from api.http.guards import is_loopback
from api.http.state import state_of
from api.models_file import Models, served_models
from api.settings import ServedOptions, ServerOptions
from engine.frontend.pool import ModelPool

log = logging.getLogger("unmask.api")

_POLL_SECONDS = 0.1
_SPARE_CONNECTIONS = 2048  # in addition to one per admitted request


def main(flags: ServedOptions, options: ServerOptions) -> None:
    models = served_models(flags, options)
    require_ray(options)
    listener = _listen(options.host, options.port)
    settings = gunicorn_settings(models, options) | {"bind": f"fd://{listener.detach()}"}

    class Application(BaseApplication):
        def load_config(self) -> None:
            for name, value in settings.items():
                self.cfg.set(name, value)

        def load(self) -> Flask:
            return build_app(start_models(models, options), options)

    Application().run()


def gunicorn_settings(models: Models, options: ServerOptions) -> dict[str, Any]:
    admitted = sum(model.request_limit for model in models.values()) * (options.replicas or 1)
    host = f"[{options.host}]" if ":" in options.host else options.host
    return {
        "bind": f"{host}:{options.port}",
        "workers": 1,
        "worker_class": "api.http.worker.ConnectionWorker",
        "worker_connections": admitted + _SPARE_CONNECTIONS,
        "keepalive": 75,  # longer than clients and proxies keep an idle connection
        "graceful_timeout": int(options.drain_timeout) + 10,
        "control_socket_disable": True,  # one user's servers would all use the same path
        "loglevel": "debug" if options.log_level == "debug" else "warning",
        "post_worker_init": _after_start,
    }


def _listen(host: str, port: int) -> socket.socket:
    """Bind the port before anything loads. On a busy port, gunicorn would retry noisily."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            sys.exit(f"unmask: port {port} on {host} is already in use. Choose another with --port")
        sys.exit(f"unmask: cannot listen on {host}, port {port}: {error}. Check --host and --port")


def _after_start(worker: Any) -> None:
    state = state_of(worker.app.wsgi())
    for listener in worker.sockets:
        if isinstance(address := listener.getsockname(), tuple):
            host = f"[{address[0]}]" if ":" in address[0] else address[0]
            print(f"unmask is listening on http://{host}:{address[1]}", flush=True)
            if not is_loopback(address[0]) and not state.options.api_key:
                log.warning("anyone who can reach %s can use this server; set --api-key", host)
    _stop_models_with(worker, state.pool, state.options.drain_timeout)


def _stop_models_with(worker: Any, pool: ModelPool, drain: float) -> None:
    """Stop the models with gunicorn: up to `drain` seconds after SIGTERM, or at once on Ctrl-C."""

    def skip_drain(*_: object) -> None:
        # Only set flags here. Ctrl-C arrives twice (directly, and forwarded by the master), and
        # gunicorn's default handler takes locks and exits.
        nonlocal drain
        drain = 0
        worker.cfg.set("graceful_timeout", 1)
        worker.handle_exit(signal.SIGTERM, None)

    def watch() -> None:
        drain_elapsed = 0.0
        while worker.alive or (pool.has_requests() and drain_elapsed < drain):
            if os.getppid() != worker.ppid:  # the master died, so nothing could cut a drain short
                skip_drain()
            time.sleep(_POLL_SECONDS)
            if not worker.alive:
                drain_elapsed += _POLL_SECONDS
        pool.stop()
        if os.getppid() != worker.ppid:  # gunicorn may have noticed first, and begun a long wait
            time.sleep(2)
            os._exit(1)

    signal.signal(signal.SIGINT, skip_drain)
    signal.signal(signal.SIGQUIT, skip_drain)
    threading.Thread(target=watch, name="unmask-shutdown", daemon=True).start()
