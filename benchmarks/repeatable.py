"""Count the replies that stay identical with a prefix cache hit, and in a batch."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.checkpoints import SMOL
from benchmarks.harness import Server, machine, post
from benchmarks.prompts import OPEN_ENDED

GREEDY = [{"prompt": prompt, "temperature": 0} for prompt in OPEN_ENDED]
SEEDED = [
    {"prompt": f"{prompt} Be brief.", "temperature": 0.8, "seed": seed}
    for seed, prompt in enumerate(OPEN_ENDED)
]
BODIES = [body | {"max_tokens": 64} for body in GREEDY + SEEDED]
SETTINGS = ("", "--dtype bfloat16", "--quantize int8", "--quantize int4")


def replies(server: Server, clients: int) -> list[list[int]]:
    with ThreadPoolExecutor(clients) as pool:
        return [reply["token_ids"] for reply in pool.map(partial(post, server), BODIES)]


if __name__ == "__main__":
    print(machine())
    for setting in SETTINGS:
        flags = "--model", SMOL, "--device", "cpu", *setting.split()
        with Server(*flags) as server:
            first = replies(server, 1)
            others = {"again": replies(server, 1)}
        with Server(*flags) as server:  # a new one, which has no prefixes
            others["all at once"] = replies(server, len(BODIES))
        with Server(*flags, "--draft", "ngram", "--draft-length", 3) as server:
            others["with drafts"] = replies(server, 4)
        counts = (f"{sum(map(list.__eq__, first, ids))} {name}" for name, ids in others.items())
        print(f"{setting or 'default'}: of {len(BODIES)}, the same are {', '.join(counts)}")
