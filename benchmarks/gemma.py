"""Compare our DiffusionGemma, over HTTP, with transformers' `generate`.

`accuracy` uses the tests' tiny trained model. `speed` times one canvas on random weights of the
real width, with one repeat of the real layer pattern: five sliding-window layers and a full one.
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.checkpoints import random_weights
from benchmarks.harness import Server, machine, peak_bytes, post
from benchmarks.train_gemma import draw
from model.demo import tasks
from tests.support.fixtures import GEMMA

SETTINGS = {
    "bfloat16": ["--dtype", "bfloat16"],
    "int8": ["--quantize", "int8"],
    "int4": ["--quantize", "int4"],
}
STEPS = 6  # random weights never settle, so every canvas takes all its steps


def load(folder: Path, dtype: torch.dtype) -> Any:
    return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder, dtype=dtype).eval()


def accuracy(count: int = 200) -> None:
    rng = random.Random(2)
    model = load(GEMMA, torch.float32)
    examples = [draw(rng) for _ in range(count)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(GEMMA)
    torch.manual_seed(0)

    def theirs(example: tasks.Example) -> str:
        chat = [{"role": "user", "content": example.prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(ids["input_ids"]).sequences[0, ids["input_ids"].shape[1] :]
        return tokenizer.decode(reply).rpartition("<channel|>")[2].partition("<turn|>")[0]

    def report(name: str, answer: Any) -> None:
        began = time.perf_counter()
        right = sum(tasks.is_correct(example, answer(example)) for example in examples)
        seconds = (time.perf_counter() - began) / count
        print(f"{name:10} {right} of {count} right, {1000 * seconds:.1f} ms a task", flush=True)

    report("generate", theirs)
    for name, flags in ({"float32": ["--dtype", "float32"]} | SETTINGS).items():
        with Server("--model", GEMMA, "--device", "cpu", *flags) as server:
            request = {"max_tokens": 64, "seed": 0}
            report(name, lambda e, s=server, r=request: post(s, r | {"prompt": e.prompt})["text"])


def speed(rounds: int = 2) -> None:
    """The two do not fit the memory together, so they run one after the other."""
    folder = random_weights("DiffusionGemma", layers=6)
    prompts = [list(range(100 + n, 228 + n)) for n in range(1 + rounds)]  # so that none is cached

    def median(run: Any) -> float:
        seconds = []
        for prompt, steps in zip(prompts, [1] + [STEPS] * rounds, strict=True):
            began = time.perf_counter()
            run(prompt, steps)
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds[1:])  # the first is a warm-up

    model = load(folder, torch.bfloat16)
    reference = median(
        lambda prompt, steps, model=model: model.generate(
            torch.tensor([prompt]), max_new_tokens=256, max_denoising_steps=steps
        )
    )
    print(f"generate, bfloat16 {reference:6.1f} s", flush=True)
    del model
    gc.collect()
    for name, flags in SETTINGS.items():
        with Server("--model", folder, "--device", "cpu", *flags, load_seconds=1800) as server:

            def run(prompt: list[int], steps: int, server: Server = server) -> None:
                request = {"prompt": prompt, "max_denoising_steps": steps, "ignore_eos": True}
                assert post(server, request)["nfe"] == 1 + steps

            seconds = median(run)
            peak = peak_bytes(server.worker().pid) / 1e9
            print(
                f"{name:18} {seconds:6.1f} s, {reference / seconds:.2f}x generate; "
                f"ready in {server.start_seconds:.0f} s, peak {peak:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed"])
    part = parser.parse_args().part
    print(machine())
    accuracy() if part == "accuracy" else speed()
