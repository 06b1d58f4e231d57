"""Start child processes that never import from the working folder.

People run unmask inside repositories, where a stranger's `re.py` or `model.py` may lie. By default
Python would put that folder first on a child's import path.
"""

from __future__ import annotations

import multiprocessing.spawn
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE_ROOT = Path(__file__).resolve().parents[1]

_spawning = threading.Lock()


def import_path() -> list[str]:
    """Return `sys.path` without the working folder, unless unmask itself is in that folder."""
    folders = [Path(entry).resolve() for entry in sys.path]
    working_folder = Path.cwd()
    return [str(each) for each in folders if each != working_folder or each == PACKAGE_ROOT]


def command_for(module: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run one of our modules."""
    path = os.pathsep.join([str(PACKAGE_ROOT), *import_path()])
    return [sys.executable, "-P", "-m", module], {**os.environ, "PYTHONPATH": path}


@contextmanager
def isolated_spawn(name: str) -> Iterator[None]:
    """Make multiprocessing start the process `name`, and its resource tracker, in the same way.

    That process does not run the caller's `__main__` again either, so a script needs no guard.
    """
    spawn: Any = multiprocessing.spawn  # which has no setting for either
    with _spawning:
        usual_flags = spawn.util._args_from_interpreter_flags
        usual_preparation = spawn.get_preparation_data

        def preparation(process_name: str) -> dict[str, Any]:
            data = usual_preparation(process_name)
            if process_name == name:
                data.pop("init_main_from_name", None)
                data.pop("init_main_from_path", None)
                data["sys_path"] = import_path()
            return data

        spawn.util._args_from_interpreter_flags = lambda: [*usual_flags(), "-P"]
        spawn.get_preparation_data = preparation
        try:
            yield
        finally:
            spawn.util._args_from_interpreter_flags = usual_flags
            spawn.get_preparation_data = usual_preparation
