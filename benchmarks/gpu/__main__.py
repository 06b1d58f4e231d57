"""Benchmark LLaDA-8B, DiffusionGemma and LLaDA2-mini on a CUDA GPU, with random weights.

For each model and format, measure a step against the time to read its weights, the same step by
kernel, a whole request against the published algorithm, and throughput with 16 clients. The weights
are generated on the GPU. This needs no network and no Flask.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time

from api.cli.bench import run_in_child
from benchmarks.gpu.models import FORMATS, MODELS

RUNS = [
    *["LLaDA-8B:published", "LLaDA-8B:bfloat16", "LLaDA-8B:int4"],
    *["DiffusionGemma:published", "DiffusionGemma:fp8", "DiffusionGemma:Q4_K_M"],
    *["LLaDA2-mini:published", "LLaDA2-mini:int4"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"MODEL is one of {', '.join(MODELS)}. FORMAT is published, {', '.join(FORMATS)}"
    parser.add_argument("runs", nargs="*", default=RUNS, metavar="MODEL:FORMAT", help=choices)
    runs = [run.partition(":")[::2] for run in parser.parse_args().runs]
    if any(model not in MODELS or how not in (*FORMATS, "published") for model, how in runs):
        parser.error(choices)
    began = time.monotonic()
    try:
        probe = run_in_child("probe", device="cuda")
    except RuntimeError as error:
        sys.exit(f"this benchmark needs a CUDA card: {error}")
    print(f"{probe['hardware']}; reads {probe['bytes_per_second'] / 1e9:.0f} GB/s", flush=True)
    for model, how in runs:
        print(f"\n{model}, {how} ({time.monotonic() - began:.0f} s so far)", flush=True)
        # Each run has a process of its own, since graphs keep their memory until it ends.
        if how == "published":
            arguments = ["benchmarks.gpu.published", model]
        else:
            arguments = ["benchmarks.gpu.ours", model, how, str(probe["bytes_per_second"])]
        if subprocess.run([sys.executable, "-u", "-m", *arguments]).returncode:
            print("  it was left out", flush=True)
    print(f"\nin all {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
