"""The worker's main loop: load the model, then run ticks until told to stop."""

from __future__ import annotations

import gc
import logging
import os
import select
import time
from collections.abc import Callable
from dataclasses import replace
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
from engine.params.adaptive_config import DEFAULT_ADAPTIVE_CONFIG, SELF_DRAFT_CONFIG
from engine.params.options import EngineOptions
from engine.worker.loaded import LoadedModel
from engine.worker.mock import load_mock, take_mock_memory
from engine.worker.plugins import load_plugins
from engine.worker.room import RoomRequests, load_with_room
from engine.worker.scheduler import Scheduler
from engine.worker.speculation.controller import AdaptiveController, Controller, FixedController
from model.errors import LoadError

log = logging.getLogger("unmask.worker")

# On a CPU, a page takes up memory only once it has been used. So by default the prefix cache keeps
# only this many pages from finished requests.
_MAX_IDLE_PAGES = 16384
_SPIN_SECONDS = 0.003


def serve(
    options: EngineOptions,
    previous: ModelInfo | None,
    excluded: frozenset[str],
    commands: SimpleQueue[Command],
    send: Callable[[Report], None],
    heartbeat: Heartbeat,
) -> None:
    try:
        rules = load_plugins(options.plugin)  # first, so that a typo fails before any download
        room = RoomRequests(commands, send)
        take_mock_memory(options.mock_size, room)
        model = _load(
            options, previous, excluded, lambda detail: send(Loading(detail)), heartbeat, room
        )
    except LoadError as error:
        heartbeat.set_suspect("")  # the cause is known, so do not blame a kernel
        return send(LoadFailed(str(error)))
    except Exception as error:
        log.exception("the load failed unexpectedly")
        return send(LoadFailed(f"{type(error).__name__}: {error}"))
    limits_idle_pages = model.info.device == "cpu" and not options.cache_tokens
    scheduler = Scheduler(
        model.runner,
        model.make_lane,
        send,
        pages=model.page_manager(_MAX_IDLE_PAGES if limits_idle_pages else None),
        max_batch=options.batch_limit,
        token_budget=model.token_budget,
        controller=_controller(options),
        proposer=model.proposer,
        heartbeat=heartbeat,
    )
    send(Ready(replace(model.info, rules=rules)))

    poller = select.poll()  # the queue's `empty()` would build a new selector on every tick
    poller.register(commands._reader, select.POLLIN)  # type: ignore[attr-defined]
    while True:
        if scheduler.idle:
            _wait_for(poller)
        while poller.poll(0):
            command = commands.get()
            if isinstance(command, Job | ScoreJob):
                scheduler.add(command)
            elif isinstance(command, Abort):
                scheduler.remove(command.key)
            else:
                return
        scheduler.step()
        heartbeat.beat()


def _wait_for(poller: select.poll) -> None:
    """Wait for a command. Spin briefly first, because a core that has slept is slow to respond."""
    deadline = time.monotonic() + _SPIN_SECONDS
    while not poller.poll(0 if time.monotonic() < deadline else None):
        os.sched_yield()


def _controller(options: EngineOptions) -> Controller:
    choice = options.draft_length if options.draft else options.self_speculation
    if choice == "auto" and not options.mock:
        default_config = SELF_DRAFT_CONFIG if options.draft == "self" else DEFAULT_ADAPTIVE_CONFIG
        return AdaptiveController(options.adaptive_config or default_config)
    if not choice.isdigit() or (options.draft and options.mock):
        return FixedController(0)
    if options.draft:
        return FixedController(int(choice))
    return FixedController(int(choice) - 1)  # the depth includes the ordinary step


def _load(
    options: EngineOptions,
    previous: ModelInfo | None,
    excluded: frozenset[str],
    report: Callable[[str], None],
    heartbeat: Heartbeat,
    room: RoomRequests,
) -> LoadedModel:
    if options.mock:
        if options.draft:
            log.warning("--mock has no model to draft for, so --draft is not used")
        return load_mock(options, heartbeat.beat)
    gc.disable()  # the imports make many objects, and none of them is garbage
    try:
        from engine.worker.startup import Startup  # the first import of torch
    except ModuleNotFoundError as error:
        raise LoadError(
            f"{error.name} is not installed. Install unmask with its dependencies, or use --mock"
        ) from error
    gc.freeze()
    gc.enable()
    # These libraries install their own handlers. Remove them so that each line is logged once.
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    return load_with_room(
        lambda: Startup(options, previous, report, heartbeat, excluded),
        device=previous.device if previous else options.device,
        room=room,
    )
