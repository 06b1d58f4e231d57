"""This benchmark measures load time, peak memory and speed at LLaDA-8B's shape on the CPU.

Its arguments are values of --quantize, or `saved` for int4 from `unmask quantize`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoints import HOME, random_weights
from benchmarks.harness import Server, machine, peak_bytes, post
from benchmarks.timing import workload
from tests.support.server import RUN


def measure(folder: Path, quantize: str) -> list[int]:
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    flags = f"--device cpu --quantize {quantize} --self-speculation off --timeout 3600".split()
    with Server("--model", folder, *flags, load_seconds=3600) as server:
        reply = post(server, workload() | {"max_tokens": 32, "steps": 32, "ignore_eos": True})
        health = server.health()
        peak = peak_bytes(server.worker().pid)
        print(
            f"{folder.name} ({health['dtype']}, {health['kernels']} kernels): ready in "
            f"{server.start_seconds:.0f} s, {reply['timings']['tokens_per_second']} tokens/s, "
            f"peak {peak / 1e9:.2f} GB, {peak / weights:.2f}x the checkpoint",
            flush=True,
        )
    return reply["token_ids"]


def measure_saved(folder: Path) -> list[int]:
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        saved = Path(scratch, "saved")
        began = time.perf_counter()
        subprocess.run(
            [*RUN, "quantize", "--device=cpu", "--model", folder, "-o", saved], check=True
        )
        print(f"saved in {time.perf_counter() - began:.0f} s")
        return measure(saved, "none")


if __name__ == "__main__":
    print(machine())
    model = random_weights()
    tokens = {}
    for how in sys.argv[1:] or ["none", "int8", "int4", "saved"]:
        tokens[how] = measure_saved(model) if how == "saved" else measure(model, how)
    if {"int4", "saved"} <= tokens.keys():
        print(f"the saved model gives the tokens of the flag: {tokens['saved'] == tokens['int4']}")
