"""Measure `prediction` on SmolLM2-360M: edits with their old text, and with a useless one."""

from __future__ import annotations

import colorsys
import inspect
import statistics
import string
import textwrap
import time

from benchmarks.checkpoints import smol
from benchmarks.harness import Server, machine, post
from benchmarks.timing import Json

EDITS = [
    ("Rename the function to rgb_to_hsv_tuple.", colorsys.rgb_to_hsv),
    ("Rename the variable hue to angle.", colorsys._v),  # type: ignore[attr-defined]
    ("Add type hints to the arguments.", colorsys.hls_to_rgb),
    ("Rename the argument sep to separator.", string.capwords),
]
USELESS = inspect.getsource(textwrap.TextWrapper)
ROUNDS = 3


def main() -> None:
    print(machine())
    passes = {"none": 0, "the old text": 0, "useless": 0}
    ratios: dict[str, list[float]] = {name: [] for name in passes}
    same = 0
    with Server("--model", smol("360M"), "--device", "cpu") as server:
        for instruction, function in EDITS:
            code = inspect.getsource(function)
            prompt = f"{instruction} Reply with only the whole code.\n```python\n{code}```"
            body = {"prompt": prompt, "max_tokens": 160}
            post(server, body | {"max_tokens": 1})  # so that every run finds the prompt cached
            predictions = dict(zip(passes, (None, code, USELESS), strict=True))
            replies: dict[str, Json] = {}
            for round_ in range(ROUNDS):
                seconds = {}
                for name in list(passes)[:: -1 if round_ % 2 else 1]:
                    began = time.perf_counter()
                    replies[name] = post(server, body | {"prediction": predictions[name]})
                    seconds[name] = time.perf_counter() - began
                for name in passes:
                    ratios[name].append(seconds[name] / seconds["none"])
            print(instruction, {name: reply["nfe"] for name, reply in replies.items()}, flush=True)
            same += len({tuple(reply["token_ids"]) for reply in replies.values()}) == 1
            for name, reply in replies.items():
                passes[name] += reply["nfe"]
    for name, count in passes.items():
        share = count / passes["none"]
        print(
            f"{name:13} {count} passes ({share:.2f}), {statistics.median(ratios[name]):.3f}x time"
        )
    print(f"{same} of {len(EDITS)} edits have the same tokens with each prediction")


if __name__ == "__main__":
    main()
