"""Measure the trade-off of speed and accuracy on seeded demo tasks, one request at a time."""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import Client, Server, machine
from benchmarks.timing import Json
from engine.text.tokenizer import Tokenizer
from model.baseline import Baseline
from model.checkpoint.locate import BUNDLED
from model.demo import tasks
from tests.support.fixtures import ROOT

Answer = Callable[[str], tuple[str, int]]  # prompt -> (text, passes)

SERVERS = {
    "float32": ["--self-speculation", "off", "--plugin", str(ROOT / "docs" / "localleap.py")],
    "depth 4": ["--self-speculation", "4"],
    "default": [],
    "bfloat16": ["--dtype", "bfloat16"],
    "int8": ["--quantize", "int8"],
    "int4": ["--quantize", "int4"],
}
# Name: (server, fields). None is /v1/chat/completions. The first three each add one cause.
SETTINGS: dict[str, tuple[str, Json | None]] = {
    "kernels": ("float32", {"ignore_eos": True}),
    "+ early stop": ("float32", {}),
    "+ threshold 0.9": ("float32", {"threshold": 0.9}),
    "/v1 defaults": ("default", None),
    "/v1 bfloat16": ("bfloat16", None),
    "/v1 int8": ("int8", None),
    "/v1 int4": ("int4", None),
    "speculation depth 4": ("depth 4", {}),
    "threshold 0.7": ("float32", {"threshold": 0.7}),
    "LocalLeap": ("float32", {"rule": "localleap"}),
    "factor 1": ("float32", {"factor": 1}),
    "entropy_bound 0.1": ("float32", {"entropy_bound": 0.1}),
    "32 steps": ("float32", {"steps": 32}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=300)
    parser.add_argument("--plot", type=Path, help="write the plot to this file")
    options = parser.parse_args()
    rng = random.Random(0)
    examples = [tasks.draw(rng) for _ in range(options.tasks)]
    tokenizer = Tokenizer(BUNDLED["demo"])
    baseline = Baseline(BUNDLED["demo"])

    def text_of(canvas: list[int]) -> str:
        end = next((n for n, token in enumerate(canvas) if token in (1, 4)), None)
        return tokenizer.decode(canvas[:end])

    def published(threshold: float | None, prompt: str) -> tuple[str, int]:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        canvas, passes = baseline.generate(list(ids), threshold=threshold)
        return text_of(canvas), passes

    def ours(client: Client, fields: Json | None, prompt: str) -> tuple[str, int]:
        if fields is None:
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 128}
            return client.post(body, "/v1/chat/completions")["choices"][0]["message"]["content"], 0
        reply = client.post({"prompt": prompt} | fields)
        return text_of(reply["token_ids"]), reply["nfe"]

    seconds = Counter[str]()
    passes = Counter[str]()
    right = Counter[str]()
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server("--model", "demo", "--device", "cpu", *flags))
            for name, flags in SERVERS.items()
        }
        # In turns of 25 tasks, so that the machine's noise falls on all alike.
        for first in range(0, len(examples), 25):
            answers: dict[str, Answer] = {"baseline": partial(published, None)}
            answers["baseline, threshold 0.9"] = partial(published, 0.9)
            for name, (server, fields) in SETTINGS.items():
                answers[name] = partial(
                    ours, stack.enter_context(Client(servers[server].port)), fields
                )
            for name, answer in answers.items():
                began = time.perf_counter_ns()
                for example in examples[first : first + 25]:
                    text, count = answer(example.prompt)
                    passes[name] += count
                    right[name] += tasks.is_correct(example, text)
                seconds[name] += time.perf_counter_ns() - began

    points = {
        n: (seconds["baseline"] / seconds[n], 100 * right[n] / len(examples)) for n in seconds
    }
    print(machine())
    for name, (speedup, accuracy) in points.items():
        each = f"{passes[name] / len(examples):5.1f} passes" if passes[name] else ""
        print(
            f"{name:24} {seconds[name] / len(examples) / 1e6:6.1f} ms {speedup:5.1f}x "
            f"{accuracy:5.1f}% right {each}"
        )
    if options.plot:
        _plot(points, options.plot)


def _plot(points: dict[str, tuple[float, float]], file: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for n, (name, point) in enumerate(points.items()):
        marker = "s" if name.startswith("baseline") else "^" if name.startswith("/v1") else "o"
        colour = colormaps["tab20"]((2 * n + n // 10) % 20)
        axes.scatter(*point, label=name, marker=marker, color=colour, s=60, alpha=0.85)
    axes.set(
        xscale="log", xlabel="speed, as a multiple of the baseline's", ylabel="tasks right (%)"
    )
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    main()
