"""Measure gaps that find their own size: what they cost, and how often they are right.

The cost is in rows, against a fixed gap of the size that was found, in 540 tokens of text.
"""

from __future__ import annotations

import argparse
import random
import re
from pathlib import Path

from benchmarks.checkpoints import smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.held_out import held_out_lines
from benchmarks.perplexity import prose
from benchmarks.timing import Json
from model.demo import tasks
from tests.support.fixtures import ROOT

BERT = "answerdotai/ModernBERT-base"
CONTEXT = 540
CAPITALS = ["The capital of France is ", {}, " and the capital of Germany is ", {}, "."]

Case = tuple[Json, str]  # a request, and its right fill


def demo_cases(count: int) -> list[Case]:
    """Leave one to four words out of the answers of tasks that have only one."""
    rng = random.Random(0)
    cases: list[Case] = []
    while len(cases) < count:
        example = tasks.draw(rng)
        words = list(re.finditer(r"\w+", example.answer))
        if example.task != "story" and len(words) > 5:
            first = rng.randrange(1, len(words) - 4)
            start = words[first].start()
            stop = words[first + rng.randrange(4)].end()
            parts = [example.answer[:start], {}, example.answer[stop:]]
            cases.append(({"prompt": example.prompt, "parts": parts}, example.answer[start:stop]))
    return cases


def bert_cases(count: int) -> list[Case]:
    """Half leave one or two words out of 30 of prose, and half the end of a line of code."""
    rng = random.Random(0)
    words = prose().split()
    cases: list[Case] = []
    for at in rng.sample(range(20, len(words) - 20), count // 2):
        stop = at + rng.randint(1, 2)
        parts = [" ".join(words[at - 20 : at]) + " ", {}, " " + " ".join(words[stop : stop + 10])]
        cases.append(({"parts": parts}, " ".join(words[at:stop])))
    for line in held_out_lines(count // 2):
        prefix = "\n".join(line.prefix.split("\n")[-4:])
        suffix = "\n".join(line.suffix.split("\n")[:3])
        cases.append(({"parts": [prefix, {}, suffix]}, line.answer))
    return cases


def right(server: Server, cases: list[Case]) -> str:
    fills = ((post(server, body, "/infill")["fills"], answer) for body, answer in cases)
    return f"{sum(found == [answer] for found, answer in fills)} of {len(cases)} right"


def cost(server: Server, gaps: int) -> str:
    ids = post(server, {"prompt": prose()[:20_000], "add_special_tokens": False}, "/tokenize")

    def text(start: int, stop: int) -> str:
        return post(server, {"tokens": ids["tokens"][start:stop]}, "/detokenize")["prompt"]

    def rows(parts: list[object]) -> tuple[float, Json]:
        before = server.metric("unmask_forward_tokens_total")
        reply = post(server, {"parts": parts}, "/infill")
        return server.metric("unmask_forward_tokens_total") - before, reply

    figures = []
    for at in range(CONTEXT, (gaps + 1) * CONTEXT, CONTEXT):
        before = text(at - CONTEXT // 2, at)
        after = text(at + 4, at + 4 + CONTEXT // 2)
        unsized, reply = rows([before, {"max_tokens": 256}, after])
        fixed, _ = rows([before, {"tokens": reply["usage"]["completion_tokens"]}, after])
        figures.append(f"{unsized:.0f}/{fixed:.0f} = {unsized / fixed:.1f}x")
    return "rows: " + ", ".join(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, help="another one, whose accuracy is compared")
    parser.add_argument("--bert-cases", type=int, default=40)
    options = parser.parse_args()
    print(machine())
    for root in filter(None, (ROOT, options.checkout)):
        print("this checkout" if root == ROOT else "the other")
        with Server("--model", "demo", *FLOAT32, root=root) as server:
            print(f"  demo: {right(server, demo_cases(200))}", flush=True)
        with Server("--model", BERT, *FLOAT32, root=root) as server:
            print(f"  ModernBERT: {right(server, bert_cases(options.bert_cases))}")
            print(f"  {post(server, {'parts': CAPITALS}, '/infill')['text']!r}", flush=True)
    for name, model in {"ModernBERT": BERT, "smol-llada": smol_llada()}.items():
        with Server("--model", model, "--self-speculation", "off", *FLOAT32) as server:
            print(f"{name}, {cost(server, gaps=4)}", flush=True)


if __name__ == "__main__":
    main()
