"""Profile a step of smol-llada, and measure how time and memory grow with the request."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, peak_bytes, post
from benchmarks.timing import interleaved, workload
from model.backends.native.matmuls import NativeLinear
from model.batch import Description
from model.checkpoint.files import Checkpoint
from model.runtime.runner import DecoderRunner
from model.spans import Span
from tests.support.models import load_runner, pages


def block_step(runner: DecoderRunner) -> Span:
    """The middle step of a block of the standard workload, with its cache filled."""
    tokens = list(range(100, 356))
    runner.run([Span(tokens, 0, [128], pages(256), keep=True)])
    return Span(tokens[128:160], 128, range(128, 144), pages(256))


@torch.inference_mode()
def profile(quantize: str) -> None:
    runner = load_runner(smol_llada(), quantize=quantize)
    step = block_step(runner)
    kind: Any = NativeLinear
    with patch.object(kind, "_multiply", autospec=True, side_effect=kind._multiply) as spy:
        runner.run([step])
        calls = [call.args for call in spy.call_args_list]
    shape = runner.network.architecture
    qkv = torch.randn(32, shape.heads + 2 * shape.kv_heads, shape.head_size)
    description = Description([step], runner.cache.shape)
    batch = description.batch(description.values)
    backend = runner.network.backend
    runs: dict[str, Callable[[], object]] = {
        "step": lambda: runner.run([step]),
        "matmuls": lambda: [kind._multiply(*arguments) for arguments in calls],
        "attention": lambda: [
            backend.attention(qkv, batch, layer) for layer in runner.cache.layers
        ],
    }
    seconds = interleaved(runs, 41)
    parts = ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items())
    print(f"quantize {quantize}: {parts}; {seconds['step'] / seconds['matmuls']:.2f}x its matmuls")


def scaling() -> None:
    folder = smol_llada()
    shape = Checkpoint(folder).architecture
    flags = (
        "--model",
        folder,
        *FLOAT32,
        "--self-speculation",
        "off",
    )
    with Server(*flags) as server:
        first_block = workload() | {"steps": None, "max_nfe": 32, "ignore_eos": True}
        cases = {
            f"max_tokens {length}, suffix_window {window}": first_block
            | {"max_tokens": length, "suffix_window": window}
            for length, window in ((288, 256), (4096, 256), (4096, None))
        }
        seconds = interleaved(
            {name: partial(post, server, body) for name, body in cases.items()}, 3
        )
        for name, value in seconds.items():
            print(f"{name}: {1000 * value / 32:.0f} ms a step, over the first block")

    def multiply_adds(keys: int) -> int:
        rows = 4 * (keys + 31 * 32)
        head = 4 * sum(range(33)) * shape.vocab_size * shape.width
        return rows * (shape.sizes["matrix"] + 2 * shape.layers * keys * shape.width) + head

    with Server(*flags) as server:
        pid = server.worker().pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the load's peak
        idle = peak_bytes(pid)
        for prompt in (128, 1280):
            began = time.perf_counter()
            post(
                server, workload() | {"prompt": list(range(100, 100 + prompt)), "ignore_eos": True}
            )
            print(
                f"prompt of {prompt}: {time.perf_counter() - began:.1f} s, "
                f"{(peak_bytes(pid) - idle) / 1e6:.0f} MB over idle, "
                f"{multiply_adds(prompt + 128) / 1e9:.0f} G multiply-adds"
            )


if __name__ == "__main__":
    print(machine())
    for format_ in ("none", "int8", "int4"):
        profile(format_)
    scaling()
