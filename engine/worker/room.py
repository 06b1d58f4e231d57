"""Load a model that may not fit beside the server's others, by asking the parent for room."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from typing import TYPE_CHECKING

from engine.messages import Command, NeedsRoom, Report, Room
from engine.worker.loaded import LoadedModel
from model.errors import NotEnoughMemory

if TYPE_CHECKING:
    from engine.worker.startup import Startup


class RoomRequests:
    def __init__(self, commands: SimpleQueue[Command], send: Callable[[Report], None]) -> None:
        self._commands = commands
        self._send = send

    def ask(self, device: str, *, is_required: bool) -> bool:
        """Wait for another model to leave the device. Return False if none will.

        Unless the room `is_required`, only an idle model leaves.
        """
        self._send(NeedsRoom(device, is_required))
        answer = self._commands.get()
        if not isinstance(answer, Room):  # told to stop
            os._exit(0)
        return answer.was_freed


def load_with_room(plan: Callable[[], Startup], device: str, room: RoomRequests) -> LoadedModel:
    """Try again in this process after each model that leaves, which saves importing torch."""
    from model.runtime import hardware

    while True:
        try:
            if model := _load_unless_cramped(plan(), room):
                return model
        except NotEnoughMemory as error:
            chosen = hardware.choose_device(device)
            could_fit = error.needed_bytes <= hardware.total_bytes(chosen)
            if not could_fit or not room.ask(str(chosen), is_required=True):
                raise
        gc.collect()  # the weights of the failed try
        hardware.return_freed_memory()


def _load_unless_cramped(startup: Startup, room: RoomRequests) -> LoadedModel | None:
    if _is_cramped(startup) and room.ask(str(startup.device), is_required=False):
        return None
    return startup.load()


def _is_cramped(startup: Startup) -> bool:
    """Return whether the plan gives up speed to fit. Idle models leave before it is accepted."""
    loader = startup.loader
    return bool(loader.family.architecture) and loader.plan.lean
