"""On a CUDA card, this measures LLaDA-8B's shape in each format. It needs no network or Flask.

It gives a step against the time to read the weights, a request against the baseline, and the
throughput of 16 clients.
"""

from __future__ import annotations

import argparse
import time
from functools import partial

from api.cli.bench import describe_step, run_in_child, time_a_step
from benchmarks.checkpoints import random_weights
from benchmarks.timing import interleaved, workload
from engine import EngineUnavailable, LLMEngine, SamplingParams

FORMATS = ("none", "int8", "fp8", "int4")


def measure(engine: LLMEngine, bytes_per_second: float, baseline_seconds: float | None) -> None:
    def serve(clients: int) -> None:
        engine.generate(SamplingParams(**workload(n), ignore_eos=True) for n in range(clients))

    step = time_a_step(engine, list(range(100, 580)))  # 512 keys
    step |= {"weights": engine.options.quantize, "read_seconds": step["bytes"] / bytes_per_second}
    print(*describe_step(step), sep="\n")
    one, sixteen = (interleaved({"": partial(serve, n)}, runs)[""] for n, runs in ((1, 3), (16, 1)))
    speedup = f", {baseline_seconds / one:.2f}x the baseline" if baseline_seconds else ""
    print(f"  1 client: {128 / one:.0f} tokens/s{speedup}; 16 clients: {16 * 128 / sixteen:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["none", "int8", "int4"])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--model", help="another LLaDA checkpoint's folder")
    parser.add_argument("--device", default="cuda")
    options, began = parser.parse_args(), time.monotonic()
    probe = run_in_child("probe", device=options.device)
    print(f"{probe['hardware']}; reads {probe['bytes_per_second'] / 1e9:.0f} GB/s", flush=True)
    folder, seconds = options.model or str(random_weights()), None
    try:
        request = {"prompt": workload()["prompt"], "max_tokens": 128, "runs": 3}
        baseline = {"folder": folder, "dtype": "bfloat16", "device": options.device}
        seconds = run_in_child("baseline", **baseline, **request)["seconds"]
        print(f"baseline: {128 / seconds:.0f} tokens/s")
    except RuntimeError as error:
        print(f"the baseline was left out: {error}")
    shared = {"device": options.device, "kernels": options.kernels, "self_speculation": "off"}
    for quantize in options.formats:
        try:
            with LLMEngine(folder, quantize=quantize, **shared) as engine:
                measure(engine, probe["bytes_per_second"], seconds)
        except EngineUnavailable as error:
            print(f"{quantize} was left out: {error}")
        print(f"{time.monotonic() - began:.0f} s so far", flush=True)


if __name__ == "__main__":
    main()
