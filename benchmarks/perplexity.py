"""What quantization costs on real weights: SmolLM2-135M, run causally through our kernels.

The text is English prose that every Python carries: chapters of its language reference.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import machine
from engine.params.fields import SamplingParams
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from model.spans import Grid, Span
from tests.support.models import load_runner

CHAPTERS = ("execmodel", "objects", "exceptions", "import", "comparisons", "calls", "types")
WINDOW, MOST_WINDOWS = 512, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure instead")
    file = parser.parse_args().text
    text = file.read_text("utf-8-sig") if file else " ".join(topics[name] for name in CHAPTERS)
    params = resolve(SamplingParams(prompt=" ".join(text.split()), raw=True), {})
    ids = Prompter(Tokenizer(smol_llada())).encode(*params).ids[: WINDOW * MOST_WINDOWS]
    windows = [ids[first : first + WINDOW] for first in range(0, len(ids) - 1, WINDOW)]
    print(f"{machine()}\n{len(ids)} tokens")
    perplexities = {}
    for quantize in ("none", "int8", "int4"):
        runner, losses = load_runner(smol_llada(), quantize=quantize), []
        for window in windows:
            logits = runner.logits([Span(window, 0, range(len(window) - 1), grid=Grid(1))])
            losses.append(
                torch.nn.functional.cross_entropy(
                    logits, torch.tensor(window[1:]), reduction="none"
                )
            )
        value = perplexities[quantize] = torch.cat(losses).mean().exp().item()
        print(
            f"quantize {quantize}: perplexity {value:.3f} ({value / perplexities['none'] - 1:+.2%})"
        )


if __name__ == "__main__":
    main()
