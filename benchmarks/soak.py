"""This test sends 20,000 varied requests to the demo, and watches both processes for growth."""

from __future__ import annotations

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import Client, Server
from benchmarks.protocols import PROTOCOLS
from benchmarks.timing import Json
from model.demo import tasks

ROUNDS = 10
REQUESTS = 2000
CLIENTS = 8


def send(port: int, number: int) -> int | str:
    rng = random.Random(number)
    prompt = tasks.draw(rng).prompt
    path = "/generate"
    body: Json = {
        "prompt": prompt,
        "max_tokens": 32,
        "threshold": 0.7,
        "stream": rng.random() < 0.5,
    }
    if number % 5 == 0:
        del body["prompt"]
        path = rng.choice(list(PROTOCOLS))
        body |= PROTOCOLS[path].ask(prompt) | {"suffix_window": 16}
    body |= rng.choice([{}, {}, {"stop": ["5", "tea"]}, {"temperature": 0.5}])
    if number % 50 == 1:
        body["max_tokens"] = 33
    with Client(port) as client:
        client.send("POST", path, body)
        return "dropped" if number % 20 == 2 else client.receive()[0]


if __name__ == "__main__":
    with Server("--model", "demo") as server, ThreadPoolExecutor(CLIENTS) as pool:
        worker = server.worker()
        statuses = Counter[int | str]()
        for done in range(0, ROUNDS * REQUESTS, REQUESTS):
            statuses.update(pool.map(partial(send, server.port), range(done, done + REQUESTS)))
            time.sleep(0.5)
            levels = [
                f"{name} {p.memory_info().rss / 1e6:.1f} MB, "
                f"{p.num_threads()} threads, {p.num_fds()} files"
                for name, p in (("parent", worker.parent()), ("worker", worker))
            ]
            print(f"{done + REQUESTS:6}: {'; '.join(levels)}", flush=True)
        print(dict(statuses))
