"""Measure the overhead of tools and schemas when the model's tokens are already valid.

The checker is timed with a scripted model that takes no time itself. That time is then compared
with a real step of SmolLM2-135M.
"""

from __future__ import annotations

import itertools
import json
import pickle
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.checkpoints import smol
from benchmarks.harness import machine
from engine import SamplingParams
from engine.constraints.vocabulary import Vocabulary
from engine.frontend.requests.admission import make_job
from engine.messages import Job
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.factory import LaneFactory
from engine.worker.methods.causal import Causal
from model.families.family import Family
from tests.support.families import FAMILIES, written
from tests.support.models import load_runner
from tests.support.schemas import PERSON, array, realistic_tools
from tests.support.worker import Loop, Scripted, model_info

_END = 2
_ARGUMENTS = {
    "path": "src/engine/scheduler.py",
    "since": "2024-02-29T12:00:00Z",
    "options": {"encoding": "utf-8", "lines": [10, 250], "follow_links": True},
    "tags": ["python", "hot path"],
}


def cpu_seconds(works: dict[str, Callable[[], object]], runs: int = 21) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(runs):
        for name, work in works.items():
            began = time.process_time()
            work()
            seconds[name].append(time.process_time() - began)
    return {name: statistics.median(each) for name, each in seconds.items()}


class Bench:
    def __init__(self) -> None:
        template = str(FAMILIES["qwen"]["template"]).replace("<|eot_id|>", "<|im_end|>")
        self.tokenizer = Tokenizer(smol("135M"), chat_template=template, context=2**17)
        size = len(self.tokenizer.ids())
        self.prompter = Prompter(self.tokenizer, size)
        method = Causal(Family("smol", None), None)
        self.info = model_info(method, size, context=2**17, stop_ids=(_END,))
        self.lanes = LaneFactory(method, vocabulary=Vocabulary(self.tokenizer.spelling, size))

    def job(self, **fields: Any) -> Job:
        info = self.info
        asked = SamplingParams(prompt="hi", max_tokens=512, open_ended=True, **fields)
        params, decoding = resolve(asked, {}, info)
        return make_job(0, params, decoding, self.prompter.encode(params, decoding), info)

    def write(self, job: Job, text: str) -> int:
        """Decode a script after a prompt of one token, and return the number of steps."""
        script = [*self.tokenizer.encode(text, framed=False), _END]
        model = Scripted(lambda position: (script[position], 0.0))
        loop = Loop(model, [replace(job, prompt=(9,))], make_lane=self.lanes).run()
        assert loop.canvases[0] == script
        return len(script)


def offering_tools(bench: Bench) -> None:
    tools = [{"type": "function", "function": each} for each in realistic_tools(256)]

    def render() -> None:
        text = bench.tokenizer.render([{"role": "user", "content": "hi"}], tools=tools)
        bench.tokenizer.encode(text, framed=False)

    numbers = itertools.count()

    def request(is_first: bool) -> None:
        own = [{"name": f"new_{next(numbers)}"}, *tools[1:]] if is_first else tools
        job = pickle.loads(pickle.dumps(bench.job(tools=own)))  # as on its way to the worker
        bench.write(job, "Hello.")

    turns = {"first": partial(request, True), "later": partial(request, False)}
    seconds = cpu_seconds({"render": render, **turns})
    for turn in turns:
        print(
            f"256 tools, none called, a {turn} turn: {1000 * seconds[turn]:.0f} ms, "
            f"{seconds[turn] / seconds['render']:.2f}x rendering and tokenizing them"
        )


def checking(bench: Bench, step_seconds: float) -> None:
    call = written("qwen", realistic_tools(1)[0]["name"], _ARGUMENTS)
    people = json.dumps([{"name": "Ada Lovelace", "age": 36, "city": "London"}] * 8, indent=1)
    cases = {
        "a call among 10 tools": (bench.job(tools=realistic_tools(10)), call),
        "a call among 256 tools": (bench.job(tools=realistic_tools(256)), call),
        "a schema": (bench.job(json_schema=array(PERSON)), people),
        "a schema, streamed": (bench.job(json_schema=array(PERSON), stream=True), people),
    }
    works: dict[str, Callable[[], object]] = {}
    for name, (job, text) in cases.items():
        works[name] = partial(bench.write, job, text)
        works[f"free {name}"] = partial(bench.write, replace(job, constraint=None), text)
    seconds = cpu_seconds(works)
    for name, (job, text) in cases.items():
        added = (seconds[name] - seconds[f"free {name}"]) / bench.write(job, text)
        print(f"{name}: {1e6 * added:.0f} µs a token, {added / step_seconds:.1%} of a step")


def real_step_seconds(bench: Bench) -> float:
    runner = load_runner(smol("135M"), kernels="native")
    job = replace(bench.job(), max_tokens=64, stop_ids=())
    began = time.perf_counter()
    passes = Loop(runner, [job]).run().nfe[0]
    return (time.perf_counter() - began) / passes


if __name__ == "__main__":
    print(machine())
    bench = Bench()
    offering_tools(bench)
    step = real_step_seconds(bench)
    print(f"a step of SmolLM2-135M: {1000 * step:.1f} ms")
    checking(bench, step)
