"""Time how long a model takes to come back from idle, up to the first token of a request.

It is compared with a whole start of this checkout, of another, and of llama.cpp's server. The files
are in the page cache for all of them, since a first round is not counted.
"""

from __future__ import annotations

import argparse
import socket
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import Client, Server, machine, post
from tests.support.fixtures import ROOT

ONE_TOKEN = {"prompt": "Hello", "max_tokens": 1}
ROUTE = "/v1/completions"
POLL_SECONDS = 0.02
LOAD_SECONDS = 600


def start(root: Path, flags: list[str]) -> float:
    began = time.perf_counter()
    with Server(*flags, root=root, load_seconds=LOAD_SECONDS) as server:
        post(server, ONE_TOKEN, ROUTE)
        return time.perf_counter() - began


def wake(server: Server) -> float:
    began = time.perf_counter()
    post(server, ONE_TOKEN, ROUTE)
    seconds = time.perf_counter() - began
    post(server, {}, "/models/unload")
    return seconds


def start_llama_server(program: Path, model: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(program), "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and time.perf_counter() < began + LOAD_SECONDS:
                with suppress(ConnectionError), Client(port) as client:
                    if client.call("POST", ROUTE, ONE_TOKEN)[0] == 200:
                        return time.perf_counter() - began
                time.sleep(POLL_SECONDS)
        finally:
            process.kill()
    raise RuntimeError(f"{' '.join(command)} did not answer")


def profile(server: Server) -> dict[str, float]:
    """Return the seconds that a wake spends in each stage that its worker reports."""
    stages: dict[str, float] = defaultdict(float)
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(post, server, ONE_TOKEN, ROUTE)
        while not asked.done():
            began = time.perf_counter()
            [model] = server.call("GET", "/models").json()["data"]
            stage = "the request" if model["state"] == "loaded" else model["detail"]
            time.sleep(POLL_SECONDS)
            stages[(stage or "starting the worker").partition(":")[0]] += (
                time.perf_counter() - began
            )
        asked.result()
    return stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to unmask serve.")
    parser.add_argument("model", help="a GGUF file, or any --model without --llama-server")
    parser.add_argument("--checkout", type=Path, help="the root of another checkout")
    parser.add_argument("--llama-server", type=Path, help="that program")
    parser.add_argument("--rounds", type=int, default=5)
    options, more_flags = parser.parse_known_args()
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    flags = ["--model", model, *more_flags]
    print(machine())
    with Server(*flags, load_seconds=LOAD_SECONDS) as server:
        post(server, {}, "/models/unload")
        runs = {"back from idle": partial(wake, server), "a start": partial(start, ROOT, flags)}
        if options.checkout:
            runs["the other checkout's start"] = partial(start, options.checkout, flags)
        if options.llama_server:
            runs["llama-server's start"] = partial(start_llama_server, options.llama_server, model)
        rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds + 1)]
        stages = profile(server)
    seconds = {name: [times[name] for times in rounds[1:]] for name in runs}
    woken = statistics.median(seconds["back from idle"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(
            f"{name:28} {median:6.2f} s ({min(times):.2f} to {max(times):.2f}); "
            f"a wake takes {woken / median:.2f} of it"
        )
    print("One more wake, by stage:")
    for stage, spent in stages.items():
        print(f"{spent:6.2f} s  {stage}")


if __name__ == "__main__":
    main()
