"""File-writing helpers. Files are replaced atomically, so a kill leaves the old or the new one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine import EngineError


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def replacing(path: str) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` on success.

    Its name is fixed, so that the next run cleans up what a killed run left behind.
    """
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.part")
    with writing(path):
        try:
            temporary.unlink(missing_ok=True)
            temporary.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
