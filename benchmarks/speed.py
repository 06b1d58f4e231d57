"""This benchmark times one request over HTTP against the baseline, on smol-llada."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.timing import interleaved, workload
from model.baseline import Baseline

SETTINGS = {
    "float32": [],
    "float32 --eager": ["--eager"],
    "int8": ["--quantize", "int8"],
    "int4": ["--quantize", "int4"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cli", type=Path, help="also time this llama-diffusion-cli")
    options = parser.parse_args()
    folder, request = smol_llada(), workload()
    baseline = Baseline(folder)
    baseline.generate(request["prompt"], 4, 4, 4)
    tokens: dict[str, list[int]] = {}

    def run_baseline() -> None:
        tokens["baseline"] = baseline.generate(**request)[0]

    def run_ours(name: str, server: Server) -> None:
        tokens[name] = post(server, request | {"ignore_eos": True})["token_ids"]

    runs: dict[str, Callable[[], None]] = {"baseline": run_baseline}
    with ExitStack() as servers:
        for name, flags in SETTINGS.items():
            server = servers.enter_context(Server("--model", folder, *FLOAT32, *flags))
            post(server, request | {"max_nfe": 4})
            runs[name] = partial(run_ours, name, server)
            print(f"{name}: {server.health()['kernels']} kernels", flush=True)
        seconds = interleaved(runs, options.rounds)
    for kind in ("f32", "q8_0") if options.llama_cli else ():
        seconds[f"llama.cpp {kind}"] = llama_cpp.seconds(options.llama_cli, folder, kind)

    print(f"{machine()}\nthe baseline's reply has {len(set(tokens['baseline']))} distinct tokens")
    for name, time in seconds.items():
        same = f", same tokens: {tokens[name] == tokens['baseline']}" if name in tokens else ""
        speedup = seconds["baseline"] / time
        print(
            f"{name:16} {time:6.2f} s {128 / time:6.1f} tokens/s {speedup:5.2f}x the baseline{same}"
        )


if __name__ == "__main__":
    main()
