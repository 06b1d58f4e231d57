"""Time speculative decoding. No server sees a request twice, so caching does not help."""

from __future__ import annotations

import argparse
import os
import random
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks.checkpoints import SMOL, smol_llada
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.prompts import OPEN_ENDED, QUOTING
from benchmarks.timing import Json, interleaved
from model.demo import tasks
from tests.support.server import RUN

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"

Ask = Callable[[Json], Json]


def bodies(prompts: Sequence[str], max_tokens: int) -> list[Json]:
    return [{"prompt": prompt, "max_tokens": max_tokens, "temperature": 0} for prompt in prompts]


def demo_tasks(count: int) -> list[Json]:
    rng = random.Random(0)
    return bodies([tasks.draw(rng).prompt for _ in range(count)], 128)


def in_runs(requests: Sequence[Json], size: int) -> list[Sequence[Json]]:
    return [requests[first : first + size] for first in range(0, len(requests), size)]


@contextmanager
def servers(model: str, drafts: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Ask]]:
    """Start one server with no drafter, and one for each value of --draft with its flags."""
    with ExitStack() as stack:
        flags = {"none": [], **{name: ["--draft", *rest] for name, rest in drafts.items()}}
        asks: dict[str, Ask] = {}
        for name, own in flags.items():
            asks[name] = partial(
                post, stack.enter_context(Server("--model", model, *FLOAT32, *own))
            )
            asks[name]({"prompt": "Hello", "max_tokens": 2})
        yield asks


@contextmanager
def proposer(source: str) -> Iterator[str]:
    command = [
        *RUN,
        "proposer",
        "--model",
        source,
        *FLOAT32,
        "--port",
        "0",
        "--log-level",
        "error",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def compare(
    title: str, asks: Mapping[str, Ask], runs: Sequence[Sequence[Json]], clients: int = 1
) -> None:
    replies: dict[str, list[Json]] = {name: [] for name in asks}

    def send(name: str, run: Sequence[Json]) -> None:
        with ThreadPoolExecutor(clients) as pool:
            replies[name] += pool.map(asks[name], run)

    names = list(asks)
    times = [
        interleaved({name: partial(send, name, run) for name in names[:: (-1) ** n]}, 1)
        for n, run in enumerate(runs)
    ]
    print(
        f"\n{title}\n{'':14} tokens/s  in all  median  tokens a pass  equal  ahead reused/dropped"
    )
    for name, own in replies.items():
        tokens = sum(len(r["full_token_ids"]) for r in own)
        seconds = sum(t[name] for t in times)
        overall = sum(t["none"] for t in times) / seconds
        median = statistics.median(t["none"] / t[name] for t in times)
        pairs = zip(own, replies["none"], strict=True)
        equal = sum(a["full_token_ids"] == b["full_token_ids"] for a, b in pairs)
        stats = [r["speculation"] for r in own if r["speculation"]]
        ahead = "/".join(
            str(sum(s[f"lookahead_{kind}"] for s in stats)) for kind in ("reused", "dropped")
        )
        print(
            f"{name:14} {tokens / seconds:8.1f} {overall:6.2f}x {median:6.2f}x "
            f"{tokens / sum(r['nfe'] for r in own):14.2f} {equal:3}/{len(own)}  {ahead}",
            flush=True,
        )


def acceptance() -> None:
    """Measure the tokens for each pass of the target model, counting the prefill as a pass."""
    fixed = ("--draft-length", 15, "--draft-steps", 4)
    with servers(
        "demo-causal", {name: (name, *fixed) for name in ("demo", "demo-dflash", "ngram")}
    ) as asks:
        compare("300 demo tasks, drafts of 15", asks, in_runs(demo_tasks(300), 20))


def quoting() -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    passes = list[Any]()
    model.register_forward_hook(lambda *_: passes.append(1))

    def prompt_lookup(body: Json) -> Json:
        passes.clear()
        chat = [{"role": "user", "content": body["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(
            **inputs,
            max_new_tokens=body["max_tokens"],
            do_sample=False,
            prompt_lookup_num_tokens=10,
        )
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        return {"full_token_ids": new, "nfe": len(passes), "speculation": None}

    prompt_lookup({"prompt": "Hello", "max_tokens": 2})
    with servers(TARGET, {"ngram": ["ngram"]}) as asks:
        compare(
            "prompts that quote",
            asks | {"transformers": prompt_lookup},
            in_runs(bodies(QUOTING, 160), 1),
        )


def cost(clients: int = 1) -> None:
    """Measure what drafting costs where it gains little, under the default controller."""
    with proposer(SMOL) as remote:
        drafts = {
            "ngram": ["ngram"],
            "causal": [SMOL],
            "diffusion": [str(smol_llada())],
            "remote": [remote],
        }
        with servers(TARGET, drafts) as asks:
            prompts = [
                f"{lead}{p}" for lead in ("", "Hi. ", "Please: ", "Now: ") for p in OPEN_ENDED
            ]
            requests = bodies(OPEN_ENDED[::2], 64) if clients == 1 else bodies(prompts, 48)
            compare(f"open-ended, clients: {clients}", asks, in_runs(requests, clients), clients)


def batch_cost() -> None:
    cost(clients=16)


def demo_cost() -> None:
    """Measure what drafting costs on a model so small that all overhead shows."""
    with proposer("demo") as remote:
        drafts = {
            "ngram": ["ngram"],
            "diffusion": ["demo"],
            "dflash": ["demo-dflash"],
            "remote": [remote],
        }
        with servers("demo-causal", drafts) as asks:
            compare("demo tasks, one client", asks, in_runs(demo_tasks(300), 10))
            compare("demo tasks, 16 clients", asks, in_runs(demo_tasks(1920), 64), 16)


def shift() -> None:
    fixed = {f"length {n}": ("ngram", "--draft-length", n) for n in (3, 5, 7, 15)}
    with servers(TARGET, {"auto": ["ngram"], **fixed}) as asks:
        requests = bodies(QUOTING[:4], 128) + bodies(OPEN_ENDED[::5], 96)
        compare("four prompts that quote, then four open-ended", asks, in_runs(requests, 1))


def lookahead() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # a core each, as though the proposer were elsewhere
    with proposer(SMOL) as remote:
        flags = (remote, "--draft-length", 5)
        with servers(
            TARGET, {"no lookahead": (*flags, "--no-lookahead"), "lookahead": flags}
        ) as asks:
            compare(
                "a remote 135M drafter, on prompts that quote",
                asks,
                in_runs(bodies(QUOTING[:4], 96), 1),
            )


if __name__ == "__main__":
    parts = {
        each.__name__: each
        for each in (acceptance, quoting, cost, batch_cost, demo_cost, shift, lookahead)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    names = parser.parse_args().parts
    print(machine())
    for name in names:
        parts[name]()
