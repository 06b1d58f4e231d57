"""`unmask bench`: this machine's speed with this model, for each setting, beside the baseline."""

from __future__ import annotations

import json
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
from tqdm import tqdm

from benchmarks.harness import Json, machine
from benchmarks.options import BenchOptions
from engine import EngineUnavailable, LLMEngine, SamplingParams
from engine.frontend.requests.generation import Generation
from engine.messages import Job, ModelInfo
from engine.params.options import EngineOptions

RULES: dict[str, Json] = {"threshold 0.9": {"threshold": 0.9}, "factor 1": {"factor": 1.0}}


def main(engine_options: EngineOptions, options: BenchOptions) -> None:
    logging.getLogger("unmask.engine").setLevel(logging.CRITICAL)  # a failed load is reported below
    formats = (
        ["none", "int8", "int4"] if engine_options.quantize == "none" else [engine_options.quantize]
    )
    rows: list[Json] = []
    notes: list[str] = []
    with tqdm(
        total=len(formats) * (len(RULES) + 1) + (not options.no_baseline), disable=None, leave=False
    ) as bar:
        for quantize in formats[: 1 if engine_options.mock else None]:
            bar.set_description(f"loading (quantize: {quantize})")
            try:
                with LLMEngine(**vars(replace(engine_options, quantize=quantize))) as engine:
                    info, job = engine.model_info, _job(engine, options)
                    for rule, fields in _rules(info, options).items():
                        bar.set_description(f"{info.kernels}, {rule}")
                        row = _time(partial(_generate, engine, options, fields), options.runs)
                        weights = info.dtype if quantize == "none" else quantize
                        rows.append(
                            {"setting": f"{weights}, {rule}", "kernels": info.kernels} | row
                        )
                        bar.update()
            except EngineUnavailable as error:
                if not rows and ("memory" not in str(error) or quantize == formats[-1]):
                    raise
                notes.append(f"--quantize {quantize} was left out: {error}")
        if not options.no_baseline:
            bar.set_description("baseline")
            try:
                rows.insert(0, _baseline_row(info, job, options.runs))
            except Exception as error:
                notes.append(f"the baseline was left out: {error}")

    baseline = rows[0] if rows[0]["setting"].startswith("baseline") else None
    for row in rows:
        row["tokens_per_second"] = options.max_tokens / row["seconds"]
        row["speedup"] = baseline and baseline["seconds"] / row["seconds"]
        row["same_tokens"] = baseline and baseline["token_ids"] == row["token_ids"]
    report = {
        "model": info.name,
        "device": info.device,
        "cpu": machine(),
        "prompt_tokens": len(job.prompt),
    }
    report |= {"max_tokens": options.max_tokens, "results": rows, "notes": notes}
    print(json.dumps(report) if options.json else _table(report))


def _rules(info: ModelInfo, options: BenchOptions) -> dict[str, Json]:
    if info.attention == "causal":
        return {"one token a step": {}}
    return {"one token a step": {"steps": options.max_tokens}} | RULES


def _job(engine: LLMEngine, options: BenchOptions) -> Job:
    """Also a warm-up, of two steps."""
    params = SamplingParams(prompt=options.prompt, max_tokens=options.max_tokens, max_nfe=2)
    request = engine.submit_request(None, params)
    request.result()
    return cast(Generation, request).job


def _generate(engine: LLMEngine, options: BenchOptions, rule: Json) -> tuple[list[int], int]:
    params = SamplingParams(
        prompt=options.prompt, max_tokens=options.max_tokens, ignore_eos=True, **rule
    )
    reply = engine.submit_request(None, params).result()
    return reply.token_ids, reply.nfe


def _time(generate: Callable[[], tuple[list[int], int]], runs: int) -> Json:
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        token_ids, passes = generate()
        seconds.append(time.perf_counter() - began)
    return {"seconds": statistics.median(seconds), "passes": passes, "token_ids": token_ids}


def _baseline_row(info: ModelInfo, job: Job, runs: int) -> Json:
    if info.folder is None or info.family != "LLaDA":
        raise ValueError("it runs only LLaDA checkpoints")
    stored = sum(file.stat().st_size for file in Path(info.folder).glob("*.safetensors"))
    needed = stored * (2 if info.dtype == "float32" else 1)
    if info.device == "cpu" and needed > psutil.virtual_memory().available:
        raise MemoryError(f"it needs about {needed / 1e9:.0f} GB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row = pool.submit(_time_baseline, info, job, runs).result()
    return {"setting": f"baseline: {info.dtype}, one token a step", "kernels": "torch"} | row


def _time_baseline(info: ModelInfo, job: Job, runs: int) -> Json:
    import torch

    from model.baseline import Baseline

    model = Baseline(Path(str(info.folder)), getattr(torch, info.dtype), info.device)
    model.generate(list(job.prompt), 2, 2, 2)
    return _time(
        lambda: model.generate(list(job.prompt), job.max_tokens, steps=job.max_tokens), runs
    )


def _table(report: dict[str, Any]) -> str:
    lines = [
        "{model} on {device} ({cpu})".format(**report),
        "{prompt_tokens} prompt tokens, {max_tokens} generated\n".format(**report),
        f"{'setting':38}{'kernels':15}{'tokens/s':>9}{'passes':>8}{'speed-up':>10}  same tokens",
    ]
    for row in report["results"]:
        line = "{setting:38}{kernels:15}{tokens_per_second:9.1f}{passes:8}".format(**row)
        if row["speedup"]:
            line += f"{row['speedup']:9.1f}x  {'yes' if row['same_tokens'] else 'no'}"
        lines.append(line)
    return "\n".join([*lines, *report["notes"]])
