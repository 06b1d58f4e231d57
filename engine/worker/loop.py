"""The worker loads its model, and then ticks until it is told to stop."""

from __future__ import annotations

import logging
import os
import select
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

from engine.messages import (
    Abort,
    Command,
    Heartbeat,
    Job,
    LoadFailed,
    Loading,
    ModelInfo,
    Ready,
    Report,
    ScoreJob,
)
from engine.params.adaptive_config import BUILT_IN, FOR_SELF
from engine.params.options import EngineOptions
from engine.worker.loaded import LoadedModel
from engine.worker.mock import load_mock
from engine.worker.scheduler import Scheduler
from engine.worker.speculation.controller import AdaptiveController, Controller, FixedController
from model.errors import LoadError

log = logging.getLogger("unmask.worker")

# On a CPU a page takes memory once it is used, so by default only this many outlive their requests.
_MOST_IDLE = 16384
_AWAKE_SECONDS = 0.003


def serve(
    options: EngineOptions,
    previous: ModelInfo | None,
    excluded: frozenset[str],
    commands: SimpleQueue[Command],
    send: Callable[[Report], None],
    heartbeat: Heartbeat,
) -> None:
    try:
        model = _load(options, previous, excluded, lambda detail: send(Loading(detail)), heartbeat)
    except LoadError as error:
        heartbeat.set_suspect("")  # the cause is known
        return send(LoadFailed(str(error)))
    except Exception as error:
        log.exception("the load failed unexpectedly")
        return send(LoadFailed(f"{type(error).__name__}: {error}"))
    is_frugal = model.info.device == "cpu" and not options.cache_tokens
    scheduler = Scheduler(
        model.runner,
        model.make_lane,
        send,
        pages=model.page_manager(_MOST_IDLE if is_frugal else None),
        max_batch=options.batch_limit,
        token_budget=model.token_budget,
        controller=_controller(options),
        proposer=model.proposer,
        heartbeat=heartbeat,
    )
    send(Ready(model.info))

    arrived = select.poll()  # the queue's own `empty` would build one of these at every tick
    arrived.register(commands._reader, select.POLLIN)  # type: ignore[attr-defined]
    while True:
        if scheduler.idle:
            _wait_for(arrived)
        while arrived.poll(0):
            if isinstance(command := commands.get(), Job | ScoreJob):
                scheduler.add(command)
            elif isinstance(command, Abort):
                scheduler.remove(command.key)
            else:
                return
        scheduler.step()
        heartbeat.beat()


def _wait_for(arrived: select.poll) -> None:
    """Stay awake for a moment first, since a core that has slept is slow for the next request."""
    deadline = time.monotonic() + _AWAKE_SECONDS
    while not arrived.poll(0 if time.monotonic() < deadline else None):
        os.sched_yield()


def _controller(options: EngineOptions) -> Controller:
    choice = options.draft_length if options.draft else options.self_speculation
    if choice == "auto" and not options.mock:
        return AdaptiveController(
            options.adaptive_config or (FOR_SELF if options.draft == "self" else BUILT_IN)
        )
    if not choice.isdigit() or (options.draft and options.mock):
        return FixedController(0)
    return FixedController(int(choice) - (not options.draft))  # a depth counts the ordinary step


def _load(
    options: EngineOptions,
    previous: ModelInfo | None,
    excluded: frozenset[str],
    report: Callable[[str], None],
    heartbeat: Heartbeat,
) -> LoadedModel:
    if options.mock:
        if options.draft:
            log.warning("--mock has no model to draft for, so --draft is not used")
        return load_mock(options, heartbeat.beat)
    try:
        from engine.worker.startup import Startup  # the first import of torch
    except ModuleNotFoundError as error:
        raise LoadError(
            f"{error.name} is not installed. Install unmask with its dependencies, or use --mock"
        ) from error
    # These print their records themselves, and the host is to get each line once.
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    return Startup(options, previous, report, heartbeat, excluded).load()
