"""Helpers shared by the commands: terminal escaping, notes on stderr, and waiting for a model."""

from __future__ import annotations

import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.text import Text

from engine import LLMEngine
from engine.frontend.dispatcher import load_log
from engine.frontend.status import STARTING, unavailable
from engine.params.options import EngineOptions

stderr = Console(stderr=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot inject terminal escape sequences."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def note(message: str) -> None:
    print(f"unmask: {printable(message)}", file=sys.stderr, flush=True)


def wait_for_model(health: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    report = health()
    if report["status"] in STARTING:
        with stderr.status("") as status:
            while report["status"] in STARTING:
                status.update(Text(printable(f"{report['status']}: {report.get('error')}")))
                time.sleep(0.05)
                report = health()
    if report["status"] != "ok":
        raise unavailable(report["status"], str(report.get("error")))
    return report


@contextmanager
def local_engine(options: EngineOptions) -> Iterator[LLMEngine]:
    load_log.disabled = True  # a failed load is raised below, and need not be logged too
    # Unwind on SIGTERM as on Ctrl-C, so that the worker is stopped and its queues are freed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    engine = LLMEngine(**vars(options))
    try:
        engine.start()
        wait_for_model(engine.health)
        yield engine
    finally:
        engine.stop()
