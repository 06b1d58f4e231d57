"""This benchmark measures throughput with 1 and 16 clients, with and without self-speculation."""

from __future__ import annotations

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.timing import Json, interleaved, workload
from model.demo import tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["demo", "smol-llada"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    bodies: list[Json]
    if options.model == "demo":
        rng = random.Random(0)
        model = "demo"
        bodies = [{"prompt": tasks.draw(rng).prompt} for _ in range(160)]
        loads = {1: range(160), 16: range(160)}
    else:  # the first block; all are the same work, so one client need not send all sixteen
        model = str(smol_llada())
        bodies = [workload(n) | {"ignore_eos": True, "max_nfe": 32} for n in range(16)]
        loads = {1: range(3), 16: range(16)}

    flags = ("--model", model, *FLOAT32, "--self-speculation")
    with Server(*flags, "off") as off, Server(*flags, "auto") as auto:
        solo = [post(off, body)["token_ids"] for body in bodies]
        batches: dict[str, float] = {}
        differing = 0

        def serve(name: str, server: Server, clients: int) -> None:
            nonlocal differing
            before = (
                server.metric("unmask_batch_size_sum"),
                server.metric("unmask_batch_size_count"),
            )
            with ThreadPoolExecutor(clients) as pool:
                replies: list[Json] = list(
                    pool.map(partial(post, server), [bodies[n] for n in loads[clients]])
                )
            differing += sum(r["token_ids"] != ids for r, ids in zip(replies, solo, strict=False))
            passes = server.metric("unmask_batch_size_count") - before[1]
            batches[name] = (server.metric("unmask_batch_size_sum") - before[0]) / passes

        cases = {
            f"{mode}, {n} clients": (s, n)
            for n in loads
            for mode, s in (("off", off), ("auto", auto))
        }
        seconds = interleaved(
            {name: partial(serve, name, *case) for name, case in cases.items()}, options.rounds
        )

    print(f"{machine()}\n{options.model}: {differing} replies differed from their solo run")
    rates = {
        name: sum(len(solo[n]) for n in loads[cases[name][1]]) / s for name, s in seconds.items()
    }
    for name, rate in rates.items():
        ratio = rate / rates["off, 1 clients"]
        print(f"{name:17} {rate:7.1f} tokens/s {ratio:5.2f}x, mean batch {batches[name]:.1f}")


if __name__ == "__main__":
    main()
