"""Time a plugin that restates `threshold` against the built-in rule, on smol-llada over HTTP."""

from __future__ import annotations

from functools import partial

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.timing import Json, interleaved, workload

RULES: dict[str, Json] = {
    "built-in": {"threshold": 0.9},
    "plugin": {"rule": "restated", "rule_params": {"threshold": 0.9}},
}


def main() -> None:
    tokens: dict[str, list[int]] = {}

    def run(name: str) -> None:
        request = workload() | {"max_tokens": 32, "steps": None, "ignore_eos": True}
        tokens[name] = post(server, request | RULES[name])["token_ids"]

    flags = "--plugin", "tests.support.rules", "--self-speculation", "off", *FLOAT32
    with Server("--model", smol_llada(), *flags) as server:
        seconds = interleaved({name: partial(run, name) for name in RULES}, rounds=9)
    verdict = "the same" if tokens["plugin"] == tokens["built-in"] else "DIFFERENT"
    ratio = seconds["plugin"] / seconds["built-in"]
    print(f"{machine()}\nthe plugin takes {ratio:.3f} of the time, and its tokens are {verdict}")


if __name__ == "__main__":
    main()
