"""Chaos test: send 20,000 requests over every protocol from 32 clients, while others stall.

They name three models, of which two fit. Meanwhile models are unloaded, and their workers are
killed or frozen, also while they load. Each model answers differently, so a reply from the wrong
one is a wrong reply.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import Client, Server
from benchmarks.protocols import PROTOCOLS, Answer
from benchmarks.timing import Json
from model.demo import tasks
from tests.support.fixtures import FIXTURES
from tests.support.stalls import STALLS, allow_many_files, stall

MODELS = ["demo", str(FIXTURES / "random-llada"), str(FIXTURES / "random-dream")]
FLAGS = "--dtype float32 --mock-size 40 --evict-after 1 --stall-timeout 3 --max-batch 16".split()
CLIENTS = 32
BLOWS = ("kill", "freeze", "unload", "kill while loading", "unload", "freeze while loading")
PHASE = 1000  # requests, after which another model is the one that is seldom asked for
SELDOM = 0.004  # its weight beside the others' 1
MAX_GROWTH_BYTES = 100e6  # the parent keeps recent responses, and its allocator some free memory
STALLED = 200
PATIENCE_SECONDS = 180  # a request that takes longer has hung


def catalogue() -> list[tuple[str, Json]]:
    rng = random.Random(0)
    rules: list[Json] = [{"threshold": 0.9}, {"factor": 1}, {"steps": 8}]
    rules.append({"threshold": 0.8, "temperature": 1})
    return [
        (
            path,
            PROTOCOLS[path].ask(tasks.draw(rng).prompt)
            | {"seed": 3}
            | {"max_tokens": 32, "block_length": rng.choice([16, 32]), "suffix_window": 16}
            | {"cache": rng.choice(["dual", "dual", "prefix", "none"])}
            | rng.choice(rules),
        )
        for path in [*PROTOCOLS] * 8
    ]


def judge(path: str, status: int, body: str, model: str, expected: Answer, may_abort: bool) -> str:
    """Name the outcome of one response. Names in capitals are faults."""
    if status == 503:
        return "worker lost" if is_lost(body) else "refused"
    if status == 499 and may_abort:
        return "aborted"
    if status != 200:
        return f"STATUS {status}"
    protocol = PROTOCOLS[path]
    if set(re.findall(r'"model": ?"([^"]*)"', body)) - {model}:
        return "ANOTHER MODEL"
    if body.startswith("{") and not path.startswith("/api/"):
        answer = protocol.whole(json.loads(body))
    else:
        payloads = (line.removeprefix("data: ") for line in body.splitlines())
        lines = [line for line in payloads if line.startswith(("{", "["))]
        if protocol.says_done and lines.pop() != "[DONE]":
            return "NOT ONE END"
        events = list(map(json.loads, lines))
        if failures := [e for e in events if "error" in (e.get("event"), e.get("type"), *e)]:
            return "worker lost" if is_lost(json.dumps(failures)) else "ERROR"
        pieces = list(map(protocol.piece, events))
        if len(ends := [piece.ending for piece in pieces if piece.ending]) != 1:
            return "NOT ONE END"
        answer = Answer("".join(piece.text for piece in pieces), ends[0])
    if answer == expected:
        return "right"
    is_cut = may_abort and answer.ending == protocol.aborted
    if is_cut and expected.text.startswith(answer.text.rstrip("\ufffd")):
        return "aborted"
    print(f"{model} on {path} gave {answer}, and alone {expected}")
    return "WRONG"


def is_lost(error: str) -> bool:
    return "send the request again" in error  # Ollama's errors have no code


def attempt(server: Server, number: int, path: str, body: Json, expected: Answer) -> str:
    rng = random.Random(number)
    name = f"chaos-{number}"
    body = body | {"request_id": name, "stream": rng.random() < 0.5}
    fate = rng.choices(["wait", "drop", "delete"], [8, 1, 1])[0]
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with Client(server.port) as client, Client(server.port) as other:
            client.connection.timeout = PATIENCE_SECONDS
            client.send("POST", path, body)
            delay = rng.random() * 0.1
            if fate != "wait":
                time.sleep(delay)
            if fate == "drop":
                return "dropped"
            if fate == "delete":
                other.call("DELETE", f"/requests/{name}")
            try:
                verdict = judge(path, *client.receive(), body["model"], expected, fate == "delete")
            except TimeoutError:
                break
        if verdict != "refused":
            return verdict
        time.sleep(0.5)  # no worker yet, so it was never admitted
    return "HUNG"


def keep_stalling(port: int, is_over: threading.Event) -> int:
    held: deque[Any] = deque()
    count = 0
    ways = itertools.cycle(STALLS.values())
    while not is_over.wait(0.25):
        held.append(stall(port, next(ways)))
        count += 1
        if len(held) > STALLED:
            held.popleft().close()
    for connection in held:
        connection.close()
    return count


class Holdings(NamedTuple):
    """What the parent holds while no model is loaded."""

    workers: int
    files: int
    shared_memory: int  # mappings, which include semaphores
    resident_bytes: int


def workers_of(server: Server) -> list[psutil.Process]:
    found = []
    for process in server.family()[2:]:
        with suppress(psutil.NoSuchProcess):
            if "--multiprocessing-fork" in process.cmdline():
                found.append(process)
    return found


def wait_for_last_requests(server: Server) -> int:
    """Return how many never end. A stalled client's request would load its model again."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        time.sleep(1)
        unfinished = sum(model["requests"] for model in server.health()["models"])
        if not unfinished or time.monotonic() > deadline:
            return unfinished


def unload_all(server: Server) -> Holdings:
    for model in MODELS:
        server.post({"model": model}, "/models/unload").raise_for_status()
    time.sleep(2)  # for the last connections to close
    parent = server.family()[1]
    shared = [area for area in parent.memory_maps(grouped=False) if "/dev/shm" in area.path]
    return Holdings(
        len(workers_of(server)), parent.num_fds(), len(shared), parent.memory_info().rss
    )


def strike(server: Server, blow: str, rng: random.Random, is_done: Callable[[], bool]) -> bool:
    """Wait for a worker in the state that the blow needs. Return False if none came."""
    while not is_done():
        loaded = {m["worker_pid"]: m["model"] for m in server.health()["models"]}
        is_for_loading = blow.endswith("loading")
        targets = [w for w in workers_of(server) if (w.pid not in loaded) == is_for_loading]
        if targets:
            worker = rng.choice(targets)
            if blow == "unload":
                server.post({"model": loaded[worker.pid]}, "/models/unload").raise_for_status()
                return True
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGKILL if blow.startswith("kill") else signal.SIGSTOP)
                return True
        time.sleep(0.2)
    return False


def schedule(count: int, kinds: int) -> list[tuple[str, int]]:
    """Return each request's model, and its place in the catalogue."""
    rng = random.Random(1)
    picks = []
    for number in range(count):
        seldom = MODELS[number // PHASE % len(MODELS)]
        [model] = rng.choices(MODELS, [SELDOM if name == seldom else 1 for name in MODELS])
        picks.append((model, rng.randrange(kinds)))
    return picks


def solo_answers(server: Server, asked: list[tuple[str, Json]], model: str) -> list[Answer]:
    alone = {"model": model, "stream": False}
    return [PROTOCOLS[path].whole(server.post(body | alone, path).json()) for path, body in asked]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--blows", type=int, default=60)
    options = parser.parse_args()
    allow_many_files()
    asked = catalogue()
    seen = set()
    struck: Counter[str] = Counter()
    is_over = threading.Event()
    rng = random.Random(2)
    flags = [*FLAGS, *(word for model in MODELS for word in ("--model", model))]
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(*flags, env={"TMPDIR": scratch}) as server,
        ThreadPoolExecutor(CLIENTS + 1) as pool,
    ):
        solo = {model: solo_answers(server, asked, model) for model in MODELS}
        # A request that two models answer alike could not show which of them did.
        telling = [
            k for k in range(len(asked)) if len({solo[m][k].text for m in MODELS}) == len(MODELS)
        ]
        before = unload_all(server)
        stalled = pool.submit(keep_stalling, server.port, is_over)
        futures = []
        for number, (model, pick) in enumerate(schedule(options.requests, len(telling))):
            path, body = asked[telling[pick]]
            expected = solo[model][telling[pick]]
            named = body | {"model": model}
            futures.append(pool.submit(attempt, server, number, path, named, expected))
        try:
            for number, blow in zip(range(options.blows), itertools.cycle(BLOWS)):
                futures[(number + 1) * options.requests // (options.blows + 2)].result()
                seen |= set(server.family()[1:])
                if strike(server, blow, rng, futures[-1].done):
                    struck[blow] += 1
            verdicts = Counter(future.result() for future in futures)
        finally:
            is_over.set()
        print(f"{len(telling)} kinds of request; {stalled.result()} connections stalled")
        seen |= set(server.family()[1:])
        unfinished = wait_for_last_requests(server)
        after = unload_all(server)
        if after.workers:
            print(f"still loaded: {server.health()['models']}\n{server.log[-4000:]}")
        loads = server.log.count(" is ready (")
        evictions = server.log.count("unloaded: memory is short")
        tracebacks = server.log.count("Traceback")
        # Only the parent is told to stop, since the harness would kill any strays with it.
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        psutil.wait_procs(seen, 10)
        # Unlike the wait, `is_running` notices that another program has got a dead worker's pid.
        strays = [p for p in seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        for stray in strays:
            print(f"left behind: {stray}, {stray.cmdline()}")
        files = list(Path(scratch).rglob("*"))
    print(f"{dict(verdicts)}\n{dict(struck)}; {loads} loads, {evictions} evictions")
    print(f"with no model loaded, before: {before}\nand after: {after}")
    faults = {
        "bad replies": sum(count for verdict, count in verdicts.items() if verdict.isupper()),
        "unfinished requests": unfinished,
        "tracebacks": tracebacks,
        "stray processes": after.workers + len(strays),
        "stray files": len(files) + max(0, after.files - before.files),
        "leaked shared memory": max(0, after.shared_memory - before.shared_memory),
        "leaked memory": after.resident_bytes > before.resident_bytes + MAX_GROWTH_BYTES,
    }
    print(faults)
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
