"""Time requests to the mock model while 300 other clients stall, for each kind of stall."""

from __future__ import annotations

import sys
import time
from contextlib import ExitStack

from benchmarks.harness import Client, Server, machine, peak_bytes
from tests.support.stalls import STALLS, allow_many_files, stall

EACH = 300


def slowest(server: Server) -> float:
    seconds = []
    for method, path, body in [
        ("GET", "/health", None),
        ("POST", "/generate", {"prompt": "a"}),
    ] * 5:
        began = time.perf_counter()
        with Client(server.port) as client:
            status, text = client.call(method, path, body)
        seconds.append(time.perf_counter() - began)
        if status != 200:
            sys.exit(f"{path}: {status} {text}")
    return max(seconds)


if __name__ == "__main__":
    print(machine())
    allow_many_files()
    with Server("--mock") as server, ExitStack() as stack:
        worker = server.worker()
        parent = worker.parent()
        print(f"alone: {1000 * slowest(server):.0f} ms, {peak_bytes(parent.pid) / 1e6:.0f} MB")
        for name in sorted(STALLS, key=lambda name: "reading" not in name):  # they last longest
            for _ in range(EACH):
                stack.enter_context(stall(server.port, STALLS[name]))
            at_once = slowest(server)
            time.sleep(1)
            print(
                f"and {EACH} {name}: {1000 * at_once:.0f} ms as they arrive, "
                f"{1000 * slowest(server):.0f} ms a second later, {parent.num_threads()} threads, "
                f"{peak_bytes(parent.pid) / 1e6:.0f} MB",
                flush=True,
            )
        sys.exit(server.worker() != worker)
