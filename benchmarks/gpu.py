"""On a CUDA card, with LLaDA-8B's shape: a block step against reading the weights once."""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch

from benchmarks.checkpoints import random_8b
from benchmarks.harness import interleaved, workload
from benchmarks.step import block_step
from engine import LLMEngine, SamplingParams
from model.baseline import Baseline
from model.checkpoint.files import Checkpoint
from model.runtime.graphs import capture_on_cuda
from tests.support.models import load_runner


def steps(quantize: str) -> None:
    shape = Checkpoint(random_8b()).architecture
    block = torch.ones(2**29, device="cuda")  # 2 GiB, far more than any cache
    per_byte = interleaved({"read": lambda: block.sum().item()}, 21)["read"] / block.nbytes
    block = block.new_empty(0)
    read = per_byte * 2 * (shape.sizes["matrix"] + shape.vocab_size * shape.width)
    print(f"reading the bfloat16 weights once: {1000 * read:.2f} ms")

    runner = load_runner(
        random_8b(), "cuda", "bfloat16", capture=capture_on_cuda, quantize=quantize
    )
    step = block_step(runner)
    runs = {f"{n} block steps": partial(runner.run, [step] * n) for n in (1, 4, 16)}
    for name, seconds in interleaved(runs, 21).items():
        print(f"{name}: {1000 * seconds:.2f} ms, {seconds / read:.2f}x that")
    print(
        f"{len(runner.graphs.by_shape)} graphs, "
        f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    )

    runner.graphs.by_shape.clear()
    eager = interleaved({"eager": partial(runner.run, [step])}, 21)["eager"]
    print(f"1 block step with no graph: {1000 * eager:.2f} ms")


def requests(quantize: str) -> None:
    with LLMEngine(str(random_8b()), device="cuda", quantize=quantize) as engine:

        def serve(clients: int) -> None:
            params = [SamplingParams(**workload(n), ignore_eos=True) for n in range(clients)]
            for request in [engine.submit_request(None, each) for each in params]:
                request.result()

        seconds = interleaved({"one": partial(serve, 1), "sixteen": partial(serve, 16)}, 3)
    print(f"1 client: {128 / seconds['one']:.0f} tokens/s; 16: {16 * 128 / seconds['sixteen']:.0f}")
    try:
        baseline = Baseline(random_8b(), torch.bfloat16, "cuda")
    except torch.OutOfMemoryError:
        return print("the baseline does not fit on this card")
    plain = interleaved({"baseline": lambda: baseline.generate(**workload())}, 3)["baseline"]
    print(f"baseline: {128 / plain:.0f} tokens/s; ours is {plain / seconds['one']:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    chosen = parser.parse_args().quantize
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(torch.cuda.get_device_name())
    steps(chosen)
    torch.cuda.empty_cache()
    requests(chosen)
