"""Chaos test: send 20,000 requests over every protocol from 32 clients, while others stall.

Meanwhile, kill or freeze the worker 20 times.
"""

from __future__ import annotations

import itertools
import json
import random
import signal
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.harness import Client, Server
from benchmarks.protocols import PROTOCOLS, Answer
from benchmarks.timing import Json
from model.demo import tasks
from tests.support.stalls import STALLS, allow_many_files, stall

REQUESTS = 20_000
CLIENTS = 32
BLOWS = 20
STALLED = 200
PATIENCE_SECONDS = 120  # a request that takes longer has hung


def catalogue() -> list[tuple[str, Json]]:
    rng = random.Random(0)
    rules: list[Json] = [{"threshold": 0.9}, {"factor": 1}, {"steps": 8}]
    rules.append({"threshold": 0.8, "temperature": 1, "seed": 3})
    return [
        (
            path,
            PROTOCOLS[path].ask(tasks.draw(rng).prompt)
            | {"max_tokens": 32, "block_length": rng.choice([16, 32]), "suffix_window": 16}
            | {"cache": rng.choice(["dual", "dual", "prefix", "none"])}
            | rng.choice(rules),
        )
        for path in [*PROTOCOLS] * 20
    ]


def judge(path: str, status: int, body: str, expected: Answer, may_abort: bool) -> str:
    """Name the outcome of one response. Names in capitals are faults."""
    if status == 503:
        return "worker lost" if "worker_lost" in body else "refused"
    if status != 200:
        return f"STATUS {status}"
    protocol = PROTOCOLS[path]
    if body.startswith("{"):
        answer = protocol.whole(json.loads(body))
    else:
        lines = [line[6:] for line in body.splitlines() if line.startswith("data: ")]
        if protocol.says_done and lines.pop() != "[DONE]":
            return "NOT ONE END"
        events = list(map(json.loads, lines))
        if failures := [e for e in events if "error" in (e.get("event"), e.get("type"), *e)]:
            return "worker lost" if "worker_lost" in json.dumps(failures) else "ERROR"
        pieces = list(map(protocol.piece, events))
        if len(ends := [piece.ending for piece in pieces if piece.ending]) != 1:
            return "NOT ONE END"
        answer = Answer("".join(piece.text for piece in pieces), ends[0])
    if answer == expected:
        return "right"
    is_cut = may_abort and answer.ending == protocol.aborted
    return (
        "aborted" if is_cut and expected.text.startswith(answer.text.rstrip("\ufffd")) else "WRONG"
    )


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
                verdict = judge(path, *client.receive(), expected, fate == "delete")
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


def main() -> None:
    allow_many_files()
    asked = catalogue()
    seen = set()
    is_over = threading.Event()
    flags = ("--model", "demo", "--dtype", "float32", "--stall-timeout", 3, "--max-batch", 16)
    with Server(*flags) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        solo = [PROTOCOLS[path].whole(server.post(body, path).json()) for path, body in asked]
        stalled = pool.submit(keep_stalling, server.port, is_over)
        picks = random.Random(1).choices(range(len(asked)), k=REQUESTS)
        futures = [pool.submit(attempt, server, n, *asked[k], solo[k]) for n, k in enumerate(picks)]
        try:
            for blow in range(BLOWS):
                futures[(blow + 1) * REQUESTS // (BLOWS + 2)].result()
                seen |= set(server.family()[1:])
                server.worker().send_signal(signal.SIGSTOP if blow % 2 else signal.SIGKILL)
                deadline = time.monotonic() + PATIENCE_SECONDS
                while restarts(server) <= blow and time.monotonic() < deadline:
                    time.sleep(0.1)
            verdicts = Counter(future.result() for future in futures)
        finally:
            is_over.set()
        print(f"{stalled.result()} connections stalled")
        time.sleep(2)
        seen |= set(server.family()[1:])
        count = restarts(server)
        unfinished = sum(server.metric(f"unmask_requests_{n}") for n in ("running", "waiting"))
        # Only the parent is told to stop, since the harness would kill any strays with it.
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        strays = [p for p in psutil.wait_procs(seen, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    print(
        f"{dict(verdicts)}; {count:.0f} restarts, {unfinished:.0f} unfinished, "
        f"{len(strays)} stray processes"
    )
    sys.exit(any(map(str.isupper, verdicts)) or count != BLOWS or bool(unfinished or strays))


def restarts(server: Server) -> float:
    return server.metric("unmask_worker_restarts_total")


if __name__ == "__main__":
    main()
