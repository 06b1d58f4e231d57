"""The worker's entry point: tie the process's lifetime to its parent, then start the loop."""

from __future__ import annotations

import ctypes
import importlib
import logging
import logging.handlers
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.queues import SimpleQueue

from engine.children import PACKAGE_ROOT
from engine.messages import Command, Heartbeat, ModelInfo, Report
from engine.params.options import EngineOptions

# A terminal and systemd signal the whole process group, but only the parent decides when we stop.
GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1


def main(
    options: EngineOptions,
    previous: ModelInfo | None,
    excluded: frozenset[str],
    commands: SimpleQueue[Command],
    reports: SimpleQueue[Report],
    logs: SimpleQueue[logging.LogRecord],
    heartbeat: Heartbeat,
) -> None:
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    _die_with_parent()
    spin_briefly()
    _avoid_gpu_fragmentation()
    logging.basicConfig(handlers=[_LogSender(logs)], format="%(message)s", force=True)
    logging.getLogger("unmask").setLevel(logging.DEBUG)  # the host's levels do the filtering
    logging.captureWarnings(True)

    try:
        _import_own_model_package()
        if not options.mock:
            _choose_threads()
        from engine.worker.loop import serve

        serve(options, previous, excluded, commands, reports.put, heartbeat)
    except (BrokenPipeError, EOFError):  # the parent is gone
        os._exit(1)
    except Exception:
        logging.getLogger("unmask.worker").exception("the worker cannot go on")
        os._exit(1)
    os._exit(0)  # tearing down torch takes a second, and can hang on a lost device


def spin_briefly() -> None:
    """Shorten OpenMP's spin wait. This must be called before torch is imported.

    By default, OpenMP's threads spin for milliseconds at each barrier. When other programs compete
    for the cores, that makes a step several times slower. The shorter spin is still long enough to
    cover the Python code between two kernels.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def _choose_threads() -> None:
    """Set the OpenMP thread count for torch and the native kernels. Its default ignores quotas."""
    from model.runtime.quotas import usable_cores

    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())


def _avoid_gpu_fragmentation() -> None:
    """Enable expandable segments to avoid GPU memory fragmentation.

    Otherwise weights are allocated inside blocks that quantization has freed, and the rest of each
    block is wasted.
    """
    is_set = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if not is_set and os.path.exists("/dev/nvidiactl"):  # absent on WSL, whose driver differs
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


class _LogSender(logging.handlers.QueueHandler):
    def __init__(self, logs: SimpleQueue[logging.LogRecord]) -> None:
        logging.Handler.__init__(self)
        self.logs = logs

    def enqueue(self, record: logging.LogRecord) -> None:
        self.logs.put(record)  # unbuffered, so a crash loses nothing


def _die_with_parent() -> None:
    if sys.platform == "linux":  # works even if this process hangs
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _import_own_model_package() -> None:
    """Import our `model` package, which a model.py next to the user's script would shadow."""
    sys.path.insert(0, str(PACKAGE_ROOT))
    importlib.import_module("model")
    del sys.path[0]
