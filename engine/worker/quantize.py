"""The program that `unmask quantize` execs. Its only argument is the options, as JSON."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from engine.messages import Heartbeat
from engine.params.options import EngineOptions
from engine.worker.startup import Startup, enough_memory
from model.errors import LoadError
from model.runtime.footprint import Footprint
from model.runtime.kernels import torch_or_native
from model.runtime.loader import WeightReader
from model.runtime.saver import new_folder, save

log = logging.getLogger("unmask.worker")


def quantize(output: Path, options: EngineOptions, bar: progress.Progress) -> str:
    task = bar.add_task("", total=1)

    def report(detail: str) -> None:
        bar.update(task, description=detail)

    def advance(done: float) -> None:
        is_new_tenth = int(10 * done) > int(10 * bar.tasks[task].completed)
        if bar.disable and is_new_tenth and is_large:
            log.warning("%.0f%% done", 100 * done)  # there is no progress bar without a terminal
        bar.update(task, completed=done)

    loader = Startup(options, None, report, Heartbeat(), is_serving=False).loader
    if not loader.family.architecture:
        raise LoadError(f"--quantize does not apply to {loader.family.name}. Serve it as it is")
    if loader.checkpoint.files.saved_format:
        raise LoadError(f"{loader.name} is quantized already. Serve it as it is")
    plan = loader.plan
    is_large = Footprint(plan).weight_bytes > 10**8
    with new_folder(output, Footprint(plan).weight_bytes) as folder, enough_memory(plan.device):
        report(f"quantizing to {plan.quantize}")
        loader.tokenizer.save(folder)
        reader = WeightReader(loader.checkpoint, plan, torch_or_native(plan), loader.calibration)
        name = " ".join(dict.fromkeys(loader.checkpoint.config.names))
        save(reader, name, folder, advance)
    size = sum(file.stat().st_size for file in output.iterdir())
    return f"saved {size / 1e6:,.1f} MB. To serve it, run: unmask serve --model {output}"


def main(output: str, **options: Any) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)
    label = progress.TextColumn("{task.description}", markup=False)
    columns = (
        label,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    try:
        with progress.Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as bar:
            logging.basicConfig(format="unmask: %(message)s")
            outcome = quantize(Path(output), EngineOptions(**options), bar)
    except LoadError as error:
        sys.exit(f"unmask: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # do not wait for a download; the next run resumes it
    print(f"unmask: {outcome}", file=sys.stderr)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
