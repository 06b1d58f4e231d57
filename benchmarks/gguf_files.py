"""Run GGUF files of SmolLM2 through both unmask and llama.cpp.

Make the files with llama.cpp's own converter and `llama-quantize`.
"""

from __future__ import annotations

import argparse
import random
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.checkpoints import smol
from benchmarks.harness import Server, machine, peak_bytes, post
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.passes import ROWS, pass_seconds
from benchmarks.perplexity import WINDOW, WINDOWS, prose, score
from engine.text.tokenizer import Tokenizer
from model.checkpoint.files import Checkpoint
from tests.support.models import load_runner

_PIECES = [
    *("  ", "\t", "\r\n", "\n\n\n", "\u00a0", "'LL", "it's", "3.14159", "1,000,000", "²½", "٣٤"),
    *("e\u0301", "naïve", "Привет", "今天天气", "مرحبا", "🦊", "👩‍👩‍👧", "<|im_end|>", "\0"),
]


def varied_strings(count: int) -> list[str]:
    """Mix cuts of prose and code with whitespace, numbers, other scripts and any characters."""
    rng = random.Random(0)
    text = "".join(topics.values())

    def piece() -> str:
        at = rng.randrange(len(text))
        return rng.choice([text[at : at + 40], rng.choice(_PIECES), chr(rng.randrange(0xD000))])

    return ["".join(piece() for _ in range(rng.randint(1, 8))) for _ in range(count)]


def compare_speed(file: Path, peer: LlamaCpp, rounds: int) -> None:
    runner = load_runner(file, cache_tokens=256)
    ours = []
    theirs = []
    for _ in range(rounds):
        ours.append([statistics.median(pass_seconds(runner, n) for _ in range(3)) for n in ROWS])
        theirs.append(list(map(peer.passes(file, "").seconds.__getitem__, ROWS)))
    for n, rows in enumerate(ROWS):
        a, b = (1000 * statistics.median(each[n] for each in side) for side in (ours, theirs))
        print(f"  {rows} rows: {a:.1f} ms, llama.cpp {b:.1f} ms, {b / a:.2f}x", flush=True)


def peak_of(model: Path | str) -> tuple[int, float]:
    """Return the worker's peak memory after one request, and the seconds until it was ready."""
    with Server("--model", model, "--device", "cpu") as server:
        post(server, {"prompt": "Tell me a story about a fox.", "max_tokens": 32})
        return peak_bytes(server.worker().pid), server.start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-perplexity", action="store_true")
    parser.add_argument("--windows", type=int, default=WINDOWS, help="of text, for the perplexity")
    options = parser.parse_args()
    peer = LlamaCpp(options.llama_cpp)
    original = Tokenizer(smol("135M"))
    (own, _) = peak_of("demo")
    print(f"{machine()}\nthe worker takes {own / 1e9:.2f} GB with the demo")
    for file in options.files:
        tokenizer = Tokenizer(Checkpoint(file).tokenizer)
        (peak, seconds) = peak_of(file)
        same = sum(tokenizer.encode(text) == original.encode(text) for text in varied_strings(1000))
        print(
            f"{file.name}: ready in {seconds:.0f} s, and the peak is {peak / 1e9:.2f} GB, "
            f"{(peak - own) / file.stat().st_size:.2f}x the file more. {same} of 1000 strings "
            "have the original's ids"
        )
        compare_speed(file, peer, options.rounds)
        if not options.no_perplexity:
            ids = list(tokenizer.encode(prose()))[: options.windows * WINDOW]
            ours, _ = score(file, ids)
            theirs = peer.perplexity(file, "", prose(), WINDOW, options.windows)
            print(
                f"  perplexity {ours:.3f}, llama.cpp {theirs:.3f} ({ours / theirs - 1:+.2%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
