"""Measure how often constrained replies are valid, and how well /score ranks answers.

With files of collected schemas as arguments, measure those schemas instead.
"""

from __future__ import annotations

import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks.checkpoints import smol, smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.timing import Json
from model.demo import tasks
from tests.support.instances import validator_of
from tests.support.schemas import SCHEMAS


def validity(name: str, server: Server, rules: list[Json]) -> None:
    rng = random.Random(0)
    requests = [
        {"prompt": tasks.to_json(rng)[0], "json_schema": schema, "max_tokens": 64, "seed": seed}
        | {"temperature": rng.choice([0, 1]), **rng.choice(rules)}
        for seed, schema in enumerate(islice(cycle(SCHEMAS.values()), 9 * len(SCHEMAS)))
    ]
    with ThreadPoolExecutor(8) as pool:
        texts = [reply["text"] for reply in pool.map(partial(post, server), requests)]
    valid = sum(
        validator_of(body["json_schema"]).is_valid(json.loads(text))
        for body, text in zip(requests, texts, strict=True)
    )
    print(
        f"{name}: {valid} of {len(texts)} replies on {len(SCHEMAS)} schemas are valid", flush=True
    )


def collected(server: Server, path: Path) -> None:
    """`path` is a JSON object of schemas by name. Each is answered once."""
    schemas = json.loads(path.read_text())
    admitting = []
    valid = 0
    for name, schema in schemas.items():
        body = {"prompt": "Give an example.", "json_schema": schema, "open_ended": True}
        for room in (96, 1024):
            began = time.perf_counter()
            response = server.post(body | {"max_tokens": room})
            if response.ok or response.json()["error"]["param"] != "max_tokens":
                break
        if not response.ok:
            print(f"{name}: {response.json()['error']['message']}")
            continue
        reply = response.json()
        admitting.append(time.perf_counter() - began - reply["timings"]["generate_s"])
        errors = validator_of(schema).iter_errors(json.loads(reply["text"]))
        if faults := [error.message[:100] for error in errors]:
            print(f"{name}: {faults}")
        else:
            valid += 1
    print(
        f"{path.name}: {len(admitting)} of {len(schemas)} accepted, {valid} replies valid; "
        f"admitted in {statistics.median(admitting):.3f} s (median), "
        f"{max(admitting):.2f} s at most",
        flush=True,
    )


def ranking(server: Server) -> None:
    """The wrong answer is the right one with one word replaced by one from another task's."""
    rng = random.Random(0)
    wins = 0
    for _ in range(100):
        example = tasks.draw(rng)
        wrong = example.answer
        while tasks.is_correct(example, wrong):
            words = example.answer.split()
            other = tasks.draw(rng)
            while other.task != example.task:
                other = tasks.draw(rng)
            words[rng.randrange(len(words))] = rng.choice(other.answer.split())
            wrong = " ".join(words)
        body = {"prompt": example.prompt, "continuations": [example.answer, wrong], "seed": 0}
        right, worse = (each["log_likelihood"] for each in post(server, body, "/score")["scores"])
        if right > worse:
            wins += 1
    print(f"demo: /score ranks the right answer first in {wins} of 100 tasks", flush=True)


if __name__ == "__main__":
    print(machine())
    if paths := sys.argv[1:]:
        with Server("--model", smol("135M")) as server:
            for path in paths:
                collected(server, Path(path))
        sys.exit()
    with Server("--model", "demo", *FLOAT32) as server:
        ranking(server)
        validity("demo", server, [{}, {"threshold": 0.9}, {"steps": 8}])
    with Server("--model", smol_llada(), *FLOAT32, "--self-speculation", "off") as server:
        validity("smol-llada", server, [{"steps": 2}, {"steps": 4}, {"steps": 8}])
