"""This benchmark measures what quantization costs on SmolLM2's real weights, through our kernels.

The text is English prose that every Python carries: chapters of its language reference. As in
llama.cpp, only the second half of each window is scored.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.checkpoints import smol
from benchmarks.harness import machine
from benchmarks.llama_cpp import LlamaCpp
from engine.text.tokenizer import Tokenizer
from model.spans import Grid, Span
from tests.support.models import load_runner

CHAPTERS = ("execmodel", "objects", "exceptions", "import", "comparisons", "calls", "types")
WINDOW = 512
WINDOWS = 12


def prose() -> str:
    return " ".join(" ".join(topics[name] for name in CHAPTERS).split())


def score(
    folder: Path, ids: list[int], quantize: str = "none", kernels: str = "auto"
) -> tuple[float, Tensor]:
    """Return the perplexity, and the likeliest token at each scored position."""
    runner = load_runner(folder, quantize=quantize, kernels=kernels)
    losses = []
    tops = []
    for first in range(0, min(WINDOWS, len(ids) // WINDOW) * WINDOW, WINDOW):
        window = ids[first : first + WINDOW]
        logits = runner.logits([Span(window, 0, range(WINDOW // 2, WINDOW - 1), grid=Grid(1))])
        losses.append(F.cross_entropy(logits, torch.tensor(window[WINDOW // 2 + 1 :])))
        tops.append(logits.argmax(1))
    return torch.stack(losses).mean().exp().item(), torch.cat(tops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "1.7B"])
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure instead")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    options = parser.parse_args()
    file = options.text
    text = " ".join(file.read_text("utf-8-sig").split()) if file else prose()
    print(machine())
    for size in options.sizes:
        folder = smol(size)
        if len(ids := list(Tokenizer(folder).encode(text))) < WINDOW:
            parser.error(f"the text has {len(ids)} tokens, and a window is {WINDOW}")
        exact, exact_tops = score(folder, ids, "none")
        print(f"{size} float32: perplexity {exact:.3f}", flush=True)
        for quantize in ("int8", "fp8", "int4"):
            value, tops = score(folder, ids, quantize)
            agreement = (tops == exact_tops).float().mean()
            print(
                f"{size} {quantize}: {value:.3f} ({value / exact - 1:+.2%}), "
                f"and the top token agrees at {agreement:.1%}",
                flush=True,
            )
        for kind in ("Q4_K_M", "Q4_0") if options.llama_cpp else ():
            value = LlamaCpp(options.llama_cpp).perplexity(folder, kind, text, WINDOW, WINDOWS)
            print(f"{size} llama.cpp {kind}: {value:.3f} ({value / exact - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
