"""Builds the Flask app, and starts the models that it serves."""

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
from api.http.routes import models, native, ollama, playground, protocols
from api.http.state import State
from api.models_file import Models, served_models
from api.settings import ServedOptions, ServerOptions, read_options, start_logging
from engine import InvalidRequest
from engine.frontend.base import Engine
from engine.frontend.pool import ModelPool


def build_app(pool: ModelPool, options: ServerOptions) -> Flask:
    app = Flask("unmask", root_path=os.path.dirname(__file__), static_folder=None)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    app.extensions["unmask"] = State(
        pool=pool,
        options=options,
        metrics=Metrics(pool),
        disconnects=DisconnectWatcher(),
        groups=Groups(pool),
        responses=ResponseStore(options.response_ttl),
    )
    app.before_request(guards.check_request)
    app.after_request(guards.add_headers)
    app.teardown_request(bodies.release_slot)
    app.register_error_handler(Exception, errors.respond)
    app.register_blueprint(playground.routes)
    app.register_blueprint(native.routes)
    app.register_blueprint(models.routes)
    app.register_blueprint(protocols.routes)
    app.register_blueprint(ollama.routes)
    return app


def app_from_environment(engine: Engine | None) -> Flask:
    options = read_options(ServerOptions)
    if engine is not None:
        return build_app(ModelPool([engine]), options)
    _check_gunicorn_settings()
    served = served_models(read_options(ServedOptions), options)
    return build_app(start_models(served, options), options)


def start_models(served: Models, options: ServerOptions) -> ModelPool:
    start_logging(options.log_level)
    require_ray(options)
    if options.replicas:
        from engine.frontend.replicas.engine import ReplicatedEngine

        [(model_name, engine_options)] = served.items()
        # A killed server leaves its replicas running. The next server on the same port gets the
        # same name, and so replaces them.
        name = f"unmask-{socket.gethostname()}-{options.port or os.getpid()}"
        engine = ReplicatedEngine(
            engine_options, options.replicas, options.ray_address, name, model_name
        )
        pool = ModelPool([engine])
    else:
        pool = ModelPool.local(served, options.evict_after)
    pool.start()
    return pool


def require_ray(options: ServerOptions) -> None:
    if options.ray_address and not options.replicas:
        raise InvalidRequest("--ray-address needs --replicas")
    if options.replicas and not find_spec("ray"):
        raise InvalidRequest("--replicas needs Ray Serve. In a clone, run: pip install -e '.[ray]'")


def _check_gunicorn_settings() -> None:
    """Exit if gunicorn's settings cannot serve this app.

    The settings are found on the call stack, because a check in `api.gunicorn_config` would not run
    for users who have their own config.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("gunicorn.app"):
        frame = frame.f_back
    caller = frame.f_back if frame else None
    config = getattr(caller.f_locals.get("self"), "cfg", None) if caller else None
    if not config:
        return
    is_threaded = issubclass(config.worker_class, ThreadWorker)
    problems = {
        "--preload would start the engine before the fork": config.preload_app,
        "several --workers would each load the model": config.workers > 1,
        "a sync or async worker cannot serve it, only gthread": not is_threaded,
    }
    for problem, is_present in problems.items():
        if not is_present:
            continue
        print(
            f"unmask: {problem}. Run: gunicorn -c python:api.gunicorn_config 'api:create_app()'",
            file=sys.stderr,
        )
        sys.exit(3)  # gunicorn's WORKER_BOOT_ERROR, after which it does not respawn the worker
