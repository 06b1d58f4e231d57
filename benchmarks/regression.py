"""Compare this checkout of unmask with another, on the workloads of docs/performance.md.

Both servers run at once. Each small piece of work is sent to both, in alternating order. The result
is the median ratio of their times, so that drift in the machine's speed cancels out.
"""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.batch import run_command
from benchmarks.checkpoints import SMOL, random_weights, smol_llada
from benchmarks.drafting import TARGET, bodies, demo_tasks, in_runs, proposer
from benchmarks.harness import FLOAT32, Client, Server, machine, post
from benchmarks.prompts import OPEN_ENDED, QUOTING
from benchmarks.timing import Json, interleaved, workload
from model.demo import tasks
from tests.support.fixtures import ROOT
from tests.support.schemas import PERSON


class Work(NamedTuple):
    name: str
    pieces: Sequence[Sequence[Json]]
    clients: int = 1
    path: str = "/generate"


# The flags of a pair of servers, and the work for them.
Group = Iterator[tuple[Sequence[object], Sequence[Work]]]


def one_request() -> Group:
    def steps(count: int, pieces: int, **more: object) -> list[Json]:
        return [workload(n) | {"ignore_eos": True, "max_nfe": count, **more} for n in range(pieces)]

    flags = ("--model", smol_llada(), *FLOAT32, "--self-speculation", "off")
    block = in_runs(steps(32, 7), 1)
    yield (
        flags,
        [
            Work("smol-llada float32, a block", block),
            Work("smol-llada, 16 clients", in_runs(steps(4, 80), 16), 16),
            Work(
                "smol-llada, a prompt of 1,280", in_runs(steps(4, 5, prompt=[*range(100, 1380)]), 1)
            ),
        ],
    )
    for more in ("--eager", "--quantize int8", "--quantize int4"):
        yield (*flags, *more.split()), [Work(f"smol-llada {more}, a block", block)]


def demo() -> Group:
    rng = random.Random(0)
    examples = [tasks.draw(rng) for _ in range(320)]
    plain = [{"prompt": each.prompt} for each in examples]
    chats = [{"messages": [{"role": "user", "content": each.prompt}]} for each in examples]
    scores = [{"prompt": e.prompt, "continuations": [e.answer], "seed": 0} for e in examples[:30]]
    v1 = Work("/v1", in_runs(chats, 4), path="/v1/chat/completions")
    yield (
        ("--model", "demo", *FLOAT32),
        [
            Work("demo, one token a step", in_runs(plain[:80], 1)),
            Work("demo, 16 clients", in_runs(plain, 32), 16),
            Work("demo, threshold 0.9", in_runs([b | {"threshold": 0.9} for b in plain], 4)),
            Work("demo, a schema", in_runs([b | {"json_schema": PERSON} for b in plain[:40]], 1)),
            Work("demo, /score", in_runs(scores, 1), path="/score"),
            v1._replace(name="demo, /v1"),
        ],
    )
    for more in ("--quantize int8", "--quantize int4", "--dtype bfloat16"):
        work = v1._replace(name=f"demo, /v1, {more}", pieces=v1.pieces[:30])
        yield ("--model", "demo", "--device", "cpu", *more.split()), [work]


def demo_drafting() -> Group:
    requests = demo_tasks(1480)
    with proposer("demo") as remote:
        for draft in (None, "ngram", "demo", "demo-dflash", remote):
            name = f"demo-causal, --draft {str(draft).partition(':')[0]}"
            yield (
                ("--model", "demo-causal", *FLOAT32, *(("--draft", draft) if draft else ())),
                [
                    Work(name, in_runs(requests[:200], 4)),
                    Work(f"{name}, 16 clients", in_runs(requests[200:], 64), 16),
                ],
            )


def real_weights() -> Group:
    open_ended = in_runs(bodies(OPEN_ENDED, 24), 1)
    crowds = in_runs(bodies([f"{n}. {p}" for n in range(5) for p in OPEN_ENDED], 8)[:80], 16)
    yield ("--model", SMOL, *FLOAT32), [Work("SmolLM2-135M", open_ended)]
    flags = ("--model", TARGET, *FLOAT32)
    yield flags, [Work("360M", open_ended[:10]), Work("360M, 16 clients", crowds, 16)]
    quoting = Work("360M, ngram, quoting", in_runs(bodies(QUOTING, 96), 1))
    yield (*flags, "--draft", "ngram"), [quoting]
    yield (*flags, "--draft", SMOL), [Work("360M, causal drafter", open_ended[:10])]
    yield (*flags, "--draft", smol_llada()), [Work("360M, diffusion drafter", open_ended[:10])]
    gaps = [{"parts": [f"The capital of France is {n} ", {"tokens": 1}, "."]} for n in range(40)]
    infill = Work("ModernBERT", in_runs(gaps, 1), path="/infill")
    yield ("--model", "answerdotai/ModernBERT-base", *FLOAT32), [infill]


def overhead() -> Group:
    hello = in_runs([{"prompt": "Hello"}] * 4000, 20)
    yield ("--mock",), [Work("a mock request", hello)]


def large() -> Group:
    """Two copies in 16 bits do not fit in the memory of the machines that this is for."""
    steps = [workload(n) | {"max_tokens": 32, "steps": 32, "max_nfe": 3} for n in range(3)]
    for how in ("int8", "int4"):
        flags = (
            "--model",
            random_weights(),
            "--device",
            "cpu",
            "--cache-tokens",
            512,
            "--quantize",
            how,
        )
        yield (*flags, "--self-speculation", "off"), [Work(f"8B shape, {how}", in_runs(steps, 1))]


def batch(checkout: Path, rows: int = 2000, pairs: int = 5) -> None:
    """A batch is a command and no server, so each piece of work is one run of it."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.txt")
        ratios = []
        source.write_text("\n".join(f"Count from {n % 90} to {n % 90 + 5}." for n in range(rows)))
        for n in range(pairs):
            roots = [ROOT, checkout][:: (-1) ** n]
            seconds = {
                root: run_command(source, Path(folder, f"{n}-{roots.index(root)}"), root=root)[0]
                for root in roots
            }
            ratios.append(seconds[ROOT] / seconds[checkout])
    print(f"{'unmask batch':46} {statistics.median(ratios):.3f} of the time ({pairs} pairs)")


def compare(work: Work, servers: dict[str, Server]) -> None:
    replies: dict[str, list[Json]] = {name: [] for name in servers}

    def send(name: str, piece: Sequence[Json]) -> None:
        if work.clients > 1:
            replies[name] += pool.map(partial(post, servers[name], path=work.path), piece)
        else:
            replies[name] += (clients[name].post(body, work.path) for body in piece)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(work.clients))
        clients = {name: stack.enter_context(Client(each.port)) for name, each in servers.items()}
        ratios = []
        for n, piece in enumerate(work.pieces):
            runs = {name: partial(send, name, piece) for name in list(servers)[:: (-1) ** n]}
            seconds = interleaved(runs, 1)
            ratios.append(seconds["ours"] / seconds["theirs"])
    pairs = zip(replies["ours"], replies["theirs"], strict=True)
    equal = sum(_answer(ours) == _answer(theirs) for ours, theirs in pairs)
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    print(
        f"{work.name:46} {median:.3f} of the time (quartiles {low:.2f} to {high:.2f}, "
        f"{len(ratios)} pairs), {equal} of {len(replies['ours'])} replies equal",
        flush=True,
    )


def _answer(reply: Json) -> object:
    scores = [round(each["log_likelihood"], 2) for each in reply.get("scores", ())]
    return reply.get("full_token_ids") or reply.get("choices") or scores


if __name__ == "__main__":
    groups: dict[str, Callable[[], Group]] = {
        each.__name__: each
        for each in (one_request, demo, demo_drafting, real_weights, overhead, large)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the other one")
    parser.add_argument("groups", nargs="+", choices=[*groups, "batch"])
    options = parser.parse_args()
    print(machine())
    if "batch" in options.groups:
        batch(options.checkout)
    for group in filter(groups.__contains__, options.groups):
        for flags, works in groups[group]():
            with (
                Server(*flags, root=ROOT, load_seconds=600) as ours,
                Server(*flags, root=options.checkout, load_seconds=600) as theirs,
            ):
                for each in works:
                    compare(each, {"ours": ours, "theirs": theirs})
