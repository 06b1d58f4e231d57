"""This benchmark times one replica against two, each on a one-core node of a local Ray cluster."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.timing import interleaved, workload
from tests.support.cluster import two_nodes

# Sampled, since this model's greedy reply is one token, repeated.
BODIES = [
    workload(n) | {"max_nfe": 8, "steps": 32, "temperature": 1.0, "seed": n, "ignore_eos": True}
    for n in range(16)
]


def main() -> None:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the drivers stay on loopback too
    flags = ("--model", smol_llada(), *FLOAT32, "--self-speculation", "off")
    replies: dict[str, list[list[list[int]]]] = {}

    def serve(name: str, server: Server) -> None:
        with ThreadPoolExecutor(8) as pool:
            replies.setdefault(name, []).append(
                [r["token_ids"] for r in pool.map(partial(post, server), BODIES)]
            )

    with Server(*flags) as single:
        serve("single", single)
    with two_nodes() as first, two_nodes() as second:
        with (
            Server(*flags, "--replicas", 1, "--ray-address", first) as one,
            Server(*flags, "--replicas", 2, "--ray-address", second) as two,
        ):
            seconds = interleaved(
                {"one": partial(serve, "one", one), "two": partial(serve, "two", two)}, 3
            )
            turns = [replica["turns"] for replica in two.health()["replicas"]]
    equal = all(run == replies["single"][0] for runs in replies.values() for run in runs)
    print(f"{machine()}\nevery reply equals a single engine's: {equal}; turns by replica: {turns}")
    alone, both = seconds.values()
    print(f"one replica {alone:.1f} s, two {both:.1f} s: {alone / both:.2f}x")


if __name__ == "__main__":
    main()
