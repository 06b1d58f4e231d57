"""This benchmark times one request over HTTP against the baseline, on smol-llada."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.timing import interleaved, workload
from model.baseline import Baseline

SETTINGS = {
    "auto": ["--device", "cpu"],
    "float32": FLOAT32,
    "bfloat16": ["--device", "cpu", "--dtype", "bfloat16"],
    "float32 --eager": [*FLOAT32, "--eager"],
    "int8": [*FLOAT32, "--quantize", "int8"],
    "int4": [*FLOAT32, "--quantize", "int4"],
}
# llama.cpp has no cache for these models, so ours without one compares the kernels alone.
PEERS = {"float32": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    options = parser.parse_args()
    folder = smol_llada()
    request = workload()
    baseline = Baseline(folder)
    baseline.generate(request["prompt"], 4, 4, 4)
    tokens: dict[str, list[int]] = {}

    def run_baseline() -> None:
        tokens["baseline"] = baseline.generate(**request)[0]

    def run_ours(name: str, server: Server, cache: str = "dual") -> None:
        tokens[name] = post(server, request | {"ignore_eos": True, "cache": cache})["token_ids"]

    runs: dict[str, Callable[[], None]] = {"baseline": run_baseline}
    peers: dict[str, float] = {}
    with ExitStack() as servers:
        for name, flags in SETTINGS.items():
            server = servers.enter_context(Server("--model", folder, *flags))
            post(server, request | {"max_nfe": 4})
            runs[name] = partial(run_ours, name, server)
            print("{}: {dtype}, {kernels}".format(name, **server.health()), flush=True)
            if options.llama_cpp and (kind := PEERS.get(name)):
                uncached = {f"{name}, no cache": partial(run_ours, name, server, "none")}
                peers |= interleaved(uncached, 1)
                peer = LlamaCpp(options.llama_cpp)
                peers[f"llama.cpp {kind}"] = peer.workload_seconds(folder, kind)
        seconds = interleaved(runs, options.rounds) | peers

    print(f"{machine()}\nthe baseline's reply has {len(set(tokens['baseline']))} distinct tokens")
    for name, time in seconds.items():
        same = f", same tokens: {tokens[name] == tokens['baseline']}" if name in tokens else ""
        speedup = seconds["baseline"] / time
        print(
            f"{name:18} {time:6.2f} s {128 / time:6.1f} tokens/s {speedup:5.2f}x the baseline{same}"
        )


if __name__ == "__main__":
    main()
