"""Hand a command over to a module that may import torch."""

from __future__ import annotations

import os
from typing import NoReturn

from engine.children import command_for


def become(module: str, *arguments: str) -> NoReturn:
    """Replace this process with the module, so that Ctrl-C reaches it."""
    command, environment = command_for(module)
    os.execve(command[0], [*command, *arguments], environment)
