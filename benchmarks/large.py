"""This benchmark measures load time, peak memory and speed at LLaDA-8B's shape on the CPU."""

from __future__ import annotations

import sys

from benchmarks.checkpoints import random_weights
from benchmarks.harness import Server, machine, peak_bytes, post
from benchmarks.timing import workload

if __name__ == "__main__":
    folder = random_weights()
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(machine())
    for quantize in sys.argv[1:] or ["none", "int8", "int4"]:
        flags = f"--device cpu --quantize {quantize} --self-speculation off --timeout 3600".split()
        with Server("--model", folder, *flags, load_seconds=3600) as server:
            reply = post(server, workload() | {"max_tokens": 32, "steps": 32, "ignore_eos": True})
            health, peak = server.health(), peak_bytes(server.worker().pid)
            print(
                f"quantize {quantize} ({health['dtype']}, {health['kernels']} kernels): ready in "
                f"{server.start_seconds:.0f} s, {reply['timings']['tokens_per_second']} tokens/s, "
                f"peak {peak / 1e9:.2f} GB, {peak / weights:.2f}x the checkpoint",
                flush=True,
            )
