"""This test sends 2,000 requests from 32 clients, and kills or freezes the worker ten times."""

from __future__ import annotations

import json
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.harness import Client, Server, post
from benchmarks.timing import Json
from model.demo import tasks

REQUESTS, CLIENTS, BLOWS = 2000, 32, 10
PATIENCE_SECONDS = 120  # a request that takes longer has hung


def catalogue() -> list[Json]:
    rng = random.Random(0)
    rules: list[Json] = [{}, {"threshold": 0.9}, {"steps": 16}, {"temperature": 1, "seed": 3}]
    return [
        {
            "prompt": tasks.draw(rng).prompt,
            "max_tokens": 64,
            "block_length": rng.choice([8, 16, 32]),
        }
        | {"cache": rng.choice(["dual", "dual", "prefix", "none"])}
        | rng.choice(rules)
        for _ in range(60)
    ]


def judge(status: int, body: str, expected: str) -> str:
    """Name the outcome of one response. Names in capitals are faults."""
    if status == 503:
        return "worker lost" if "worker_lost" in body else "refused"
    if status != 200:
        return f"STATUS {status}"
    if body.startswith("{"):
        reply = json.loads(body)
    else:
        *lines, last = [line[6:] for line in body.splitlines() if line.startswith("data: ")]
        events = list(map(json.loads, lines))
        ends = [event for event in events if event["event"] in ("final", "error")]
        if last != "[DONE]" or ends != events[-1:] or not ends:
            return "NOT ONE END"
        if (reply := ends[0])["event"] == "error":
            return "worker lost" if reply["code"] == "worker_lost" else "ERROR"
        appended = [event["text"] for event in events if event["event"] == "append"]
        if appended and "".join(appended) != reply["text"]:
            return "WRONG PIECES"
    if reply["finish_reason"] == "abort":
        return "aborted" if expected.startswith(reply["text"].rstrip("\ufffd")) else "WRONG TEXT"
    return "right" if reply["text"] == expected else "WRONG TEXT"


def attempt(server: Server, number: int, body: Json, expected: str) -> str:
    rng, name = random.Random(number), f"chaos-{number}"
    body = body | {"request_id": name, "stream": rng.random() < 0.5}
    body["stream_mode"] = rng.choice(["denoise", "block_append"])
    fate = rng.choices(["wait", "drop", "delete"], [8, 1, 1])[0]
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with Client(server.port) as client, Client(server.port) as other:
            client.connection.timeout = PATIENCE_SECONDS
            client.send("POST", "/generate", body)
            time.sleep(rng.random() * 0.1 * (fate != "wait"))
            if fate == "drop":
                return "dropped"
            if fate == "delete":
                other.call("DELETE", f"/requests/{name}")
            try:
                verdict = judge(*client.receive(), expected)
            except TimeoutError:
                break
        if verdict != "refused":
            return verdict
        time.sleep(0.5)  # no worker yet, so it was never admitted
    return "HUNG"


def main() -> None:
    bodies, seen = catalogue(), set()
    flags = ("--model", "demo", "--dtype", "float32", "--stall-timeout", 3, "--max-batch", 16)
    with Server(*flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        solo = [post(server, body)["text"] for body in bodies]
        picks = random.Random(1).choices(range(len(bodies)), k=REQUESTS)
        futures = [pool.submit(attempt, server, n, bodies[k], solo[k]) for n, k in enumerate(picks)]
        for blow in range(BLOWS):
            futures[(blow + 1) * REQUESTS // (BLOWS + 2)].result()
            seen |= set(psutil.Process(server.process.pid).children(recursive=True))
            server.worker().send_signal(signal.SIGSTOP if blow % 2 else signal.SIGKILL)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while (
                server.metric("unmask_worker_restarts_total") <= blow
                and time.monotonic() < deadline
            ):
                time.sleep(0.1)
        verdicts = Counter(future.result() for future in futures)
        time.sleep(1)
        seen |= set(psutil.Process(server.process.pid).children(recursive=True))
        restarts = server.metric("unmask_worker_restarts_total")
        unfinished = server.metric("unmask_requests_running") + server.metric(
            "unmask_requests_waiting"
        )
        # Only the parent is told to stop, since the harness would kill any strays with it.
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        strays = [p for p in psutil.wait_procs(seen, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    print(
        f"{dict(verdicts)}; {restarts:.0f} restarts, {unfinished:.0f} unfinished, "
        f"{len(strays)} stray processes"
    )
    sys.exit(any(map(str.isupper, verdicts)) or restarts != BLOWS or bool(unfinished or strays))


if __name__ == "__main__":
    main()
