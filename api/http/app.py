"""This module builds the Flask app, and starts the engine that it serves."""

from __future__ import annotations

import inspect
import os
import socket
import sys
from importlib.util import find_spec

from flask import Flask
from gunicorn.workers.gthread import ThreadWorker

from api.http import bodies, errors, guards
from api.http.disconnects import DisconnectWatcher
from api.http.groups import Groups
from api.http.metrics import Metrics
from api.http.response_store import ResponseStore
from api.http.routes import native, playground, protocols
from api.http.state import State
from api.settings import ServerOptions, read_options, start_logging
from engine import InvalidRequest, LLMEngine
from engine.frontend.base import Engine
from engine.params.options import EngineOptions


def build_app(engine: Engine, options: ServerOptions) -> Flask:
    app = Flask("unmask", root_path=os.path.dirname(__file__), static_folder=None)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    app.extensions["unmask"] = State(
        engine=engine,
        options=options,
        metrics=Metrics(engine),
        disconnects=DisconnectWatcher(),
        groups=Groups(engine),
        responses=ResponseStore(options.response_ttl),
    )
    app.before_request(guards.check_request)
    app.after_request(guards.add_headers)
    app.teardown_request(bodies.end_turn)
    app.register_error_handler(Exception, errors.respond)
    app.register_blueprint(playground.routes)
    app.register_blueprint(native.routes)
    app.register_blueprint(protocols.routes)
    return app


def app_from_environment(engine: Engine | None) -> Flask:
    options = read_options(ServerOptions)
    if engine is None:
        _refuse_unfit_gunicorn()
        engine = start_engine(read_options(EngineOptions), options)
    return build_app(engine, options)


def start_engine(engine_options: EngineOptions, options: ServerOptions) -> Engine:
    start_logging(options.log_level)
    require_ray(options)
    engine: Engine
    if options.replicas:
        from engine.frontend.replicas.engine import ReplicatedEngine

        # A server that was killed leaves its replicas, and the next on its port replaces them.
        name = f"unmask-{socket.gethostname()}-{options.port or os.getpid()}"
        engine = ReplicatedEngine(engine_options, options.replicas, options.ray_address, name)
    else:
        engine = LLMEngine(**vars(engine_options))
    engine.start()
    return engine


def require_ray(options: ServerOptions) -> None:
    if options.ray_address and not options.replicas:
        raise InvalidRequest("--ray-address needs --replicas")
    if options.replicas and not find_spec("ray"):
        raise InvalidRequest("--replicas needs Ray Serve. In a clone, run: pip install -e '.[ray]'")


def _refuse_unfit_gunicorn() -> None:
    """Exit if gunicorn's settings cannot serve this app.

    They are read from the stack, since a check in our config would miss those who do not use it.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("gunicorn.app"):
        frame = frame.f_back
    config = frame and getattr(frame.f_back and frame.f_back.f_locals.get("self"), "cfg", None)
    if not config:
        return
    faults = {
        "--preload would start the engine before the fork": config.preload_app,
        "several --workers would each load the model": config.workers > 1,
        "a sync or async worker cannot serve it, only gthread": not issubclass(
            config.worker_class, ThreadWorker
        ),
    }
    for fault in (fault for fault, present in faults.items() if present):
        print(
            f"unmask: {fault}. Run: gunicorn -c python:api.gunicorn_config 'api:create_app()'",
            file=sys.stderr,
        )
        sys.exit(3)  # gunicorn's status for a worker that cannot boot, so it is not tried again
