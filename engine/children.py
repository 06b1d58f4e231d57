"""Start child processes that never import from the working directory.

Users run unmask inside repositories, which may contain an untrusted `re.py` or `model.py`. By
default Python would put that directory first on a child's import path.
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

_spawn_lock = threading.Lock()


def import_path() -> list[str]:
    """Return `sys.path` without the working directory, unless unmask itself lives there."""
    folders = [Path(entry).resolve() for entry in sys.path]
    working_folder = Path.cwd()
    return [str(path) for path in folders if path != working_folder or path == PACKAGE_ROOT]


def command_for(module: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run one of our modules."""
    path = os.pathsep.join([str(PACKAGE_ROOT), *import_path()])
    return [sys.executable, "-P", "-m", module], {**os.environ, "PYTHONPATH": path}


@contextmanager
def isolated_spawn(name: str) -> Iterator[None]:
    """Keep the working directory off the import path of the process `name` and its tracker.

    This patches multiprocessing's spawn, which also starts the resource tracker. The process does
    not re-run the caller's `__main__` either, so a script needs no `__main__` guard.
    """
    spawn: Any = multiprocessing.spawn  # multiprocessing has no option for either behaviour
    with _spawn_lock:
        original_flags = spawn.util._args_from_interpreter_flags
        original_preparation = spawn.get_preparation_data

        def preparation(process_name: str) -> dict[str, Any]:
            data = original_preparation(process_name)
            if process_name == name:
                data.pop("init_main_from_name", None)
                data.pop("init_main_from_path", None)
                data["sys_path"] = import_path()
            return data

        spawn.util._args_from_interpreter_flags = lambda: [*original_flags(), "-P"]
        spawn.get_preparation_data = preparation
        try:
            yield
        finally:
            spawn.util._args_from_interpreter_flags = original_flags
            spawn.get_preparation_data = original_preparation
