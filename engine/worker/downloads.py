"""The program that `unmask pull` and `unmask list` exec, with their name and options as JSON."""

from __future__ import annotations

import json
import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from engine.errors import EngineError
from engine.text.tokenizer import Tokenizer
from model.checkpoint.listing import cached_models
from model.checkpoint.locate import Locator
from model.errors import LoadError
from model.sizes import as_size

_LOG_SECONDS = 10  # between lines of progress, without a terminal


def pull(model: str, revision: str | None) -> None:
    before: list[Path] = []
    with suppress(LoadError):
        cached = Locator(asks_hub="never").checkpoint(model, revision)
        before = [path.resolve() for path in cached.paths]
    with _progress() as report:
        checkpoint = Locator(report, asks_hub="always").checkpoint(model, revision)
        if not checkpoint.repo:
            raise LoadError(f"{model} is on this machine, not on the hub. Serve it as it is")
        # What cannot be served is not downloaded, and does not replace what is cached.
        checkpoint.preview()
        if not checkpoint.architecture.drafts:  # a DFlash drafter uses its target's tokenizer
            Tokenizer(checkpoint.tokenizer, mask=checkpoint.family.mask)
        checkpoint.download(report)
    files = [path.resolve() for path in checkpoint.paths]
    state = "has the same weights as before" if files == before else "is downloaded"
    size = as_size(sum(file.stat().st_size for file in files))
    command = ["unmask", "serve", "--model", model, *(["--revision", revision] if revision else [])]
    _note(
        f"{model} {state} ({size}, commit {checkpoint.repo.commit[:7]}). "
        f"To serve it, run: {shlex.join(command)}"
    )


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("asking the hub") as status:
            yield lambda detail: status.update(Text(detail))
        return
    due = time.monotonic() + _LOG_SECONDS

    def report(detail: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_SECONDS
            _note(detail)

    yield report


def list_models(as_json: bool) -> None:
    models = list(cached_models())
    if as_json:
        print(json.dumps([model._asdict() for model in models], indent=2))
    elif not models:
        _note("no model that unmask can run is cached. To get one, run: unmask pull MODEL")
    else:
        rows = [(*model[:-1], as_size(model.bytes)) for model in models]
        rows.insert(0, ("MODEL", "REVISION", "FAMILY", "FORMAT", "SIZE"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def _note(message: str) -> None:
    print(f"unmask: {message}", file=sys.stderr, flush=True)


def main(command: str, arguments: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL if command == "list" else signal.SIG_IGN)
    logging.basicConfig(format="unmask: %(message)s")
    logging.getLogger("huggingface_hub").handlers.clear()  # or each line is logged twice
    commands: dict[str, Callable[..., None]] = {"pull": pull, "list": list_models}
    # A plain exit would wait for the threads of a download. The next run resumes it.
    try:
        commands[command](**json.loads(arguments))
    except (LoadError, EngineError) as error:
        _note(str(error))
        os._exit(1)
    except KeyboardInterrupt:
        os._exit(130)


if __name__ == "__main__":
    main(*sys.argv[1:])
