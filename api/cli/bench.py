"""`unmask bench` measures a model's speed per setting, and against the published algorithm."""

from __future__ import annotations

import json
import logging
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import psutil
from tqdm import tqdm

from api.cli.options import BenchOptions
from engine import EngineUnavailable, LLMEngine, SamplingParams
from engine.children import command_for
from engine.frontend.requests.generation import Generation
from engine.messages import Job, ModelInfo
from engine.params.options import EngineOptions
from engine.params.resolution import unused_fields
from engine.version import VERSION

Json = dict[str, Any]

RULES: dict[str, Json] = {"threshold 0.9": {"threshold": 0.9}, "factor 1": {"factor": 1.0}}


def main(engine_options: EngineOptions, options: BenchOptions) -> None:
    logging.getLogger("unmask.engine").setLevel(logging.CRITICAL)  # a failed load is reported below
    formats = [engine_options.quantize or "none"]
    if formats == ["none"] and not engine_options.mock:
        formats += ["int8", "int4"]
    rows: list[Json] = []
    steps: list[Json] = []
    notes: list[str] = []
    total = len(formats) * (len(RULES) + 1)
    if not options.no_baseline:
        total += 1
    with tqdm(total=total, disable=None, leave=False) as bar:
        for quantize in formats:
            bar.set_description(f"loading (quantize: {quantize})")
            try:
                with LLMEngine(**vars(replace(engine_options, quantize=quantize))) as engine:
                    info = engine.model_info
                    job = _warm_up(engine, options)
                    weights = info.dtype if quantize == "none" else quantize
                    step = time_step(engine, options.prompt, options.max_tokens)
                    steps.append({"weights": weights} | step)
                    if info.offload:
                        steps[-1]["offload"] = info.offload
                        notes.append(f"{weights}: {_offload_note(info.offload)}")
                    for rule, fields in _rules(info, options).items():
                        bar.set_description(f"{info.kernels}, {rule}")
                        row = _time_generation(engine, options, fields)
                        setting = f"{weights}, {rule}"
                        rows.append({"setting": setting, "kernels": info.kernels} | row)
                        bar.update()
            except EngineUnavailable as error:
                is_format_specific = "memory" in str(error) or "--kernels" in str(error)
                if not rows and (quantize == formats[-1] or not is_format_specific):
                    raise
                notes.append(f"--quantize {quantize} was left out: {error}")
        if not options.no_baseline:
            bar.set_description("baseline")
            try:
                rows.insert(0, _baseline_row(info, job, options.runs))
            except Exception as error:
                notes.append(f"the baseline was left out: {error}")

    probe: Json = {"hardware": None, "bytes_per_second": None}
    try:
        if not engine_options.mock:
            probe = run_in_child("probe", device=info.device)
    except RuntimeError as error:
        notes.append(f"the device's memory was not timed: {error}")
    bandwidth = probe["bytes_per_second"]
    for step in steps:
        step["read_seconds"] = bandwidth and step["bytes"] / bandwidth
    baseline = rows[0] if rows[0]["setting"].startswith("baseline") else None
    for row in rows:
        row["tokens_per_second"] = options.max_tokens / row["seconds"]
        row["speedup"] = baseline and baseline["seconds"] / row["seconds"]
        row["same_tokens"] = baseline and baseline["token_ids"] == row["token_ids"]
    report = {
        "model": info.name,
        "device": info.device,
        "cpu": machine(),
        "threads": info.threads,
        "version": VERSION,
        "prompt_tokens": len(job.prompt),
        "max_tokens": options.max_tokens,
        "results": rows,
        "steps": steps,
        "notes": notes,
    }
    report |= probe
    print(json.dumps(report) if options.json else _table(report))


def _offload_note(split: Mapping[str, int]) -> str:
    return (
        f"each layer has {split['experts_on_gpu']} experts on the GPU and "
        f"{split['experts_on_host']} in the host's memory ({split['host_bytes'] / 1e9:.1f} GB)"
    )


def machine() -> str:
    """Describe this machine's CPU, with the instruction sets that decide its speed."""
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|flags)\s*: (.*)$", info, re.MULTILINE))
    notable = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_tile")
    features = [flag for flag in notable if flag in fields.get("flags", "").split()]
    name = fields.get("model name", platform.processor() or platform.machine())
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return ", ".join([name + family, f"{os.cpu_count()} CPUs", *features])


def _rules(info: ModelInfo, options: BenchOptions) -> dict[str, Json]:
    if "steps" in unused_fields(info):
        return {"one token a step" if info.attention == "causal" else "its own sampler": {}}
    return {"one token a step": {"steps": options.max_tokens}} | RULES


def _warm_up(engine: LLMEngine, options: BenchOptions) -> Job:
    """Run two warm-up steps, and return their job, which has the tokenized prompt."""
    params = SamplingParams(prompt=options.prompt, max_tokens=options.max_tokens, max_nfe=2)
    request = engine.submit_request(None, params)
    request.result()
    return cast(Generation, request).job


def time_step(engine: LLMEngine, prompt: Any, max_tokens: int = 32) -> Json:
    """Time a block's forward passes, excluding the first, which runs the whole canvas."""
    info = engine.model_info
    rule: Json = {} if "steps" in unused_fields(info) else {"steps": max_tokens}

    def totals(max_nfe: int) -> list[float]:
        before = engine.stats()
        params = SamplingParams(
            prompt=prompt, max_tokens=max_tokens, max_nfe=max_nfe, ignore_eos=True, **rule
        )
        seconds = engine.submit_request(None, params).result().timings["generate_s"]
        return [seconds, *(engine.stats()[name] - before[name] for name in ("passes", "rows"))]

    totals(1)  # fill the prefix cache, so that the prompt costs the same in both timings
    first = min(totals(1) for _ in range(2))
    whole = min(totals(32) for _ in range(2))
    seconds, passes, rows = (after - before for before, after in zip(first, whole, strict=True))
    step = {"seconds": seconds / passes, "rows": rows / passes, "bytes": info.step_bytes}
    return step | {"kernels": info.kernels, "choices": info.kernel_choices}


def describe_step(step: Json) -> list[str]:
    line = "{weights} on {kernels}: a step of {rows:.0f} rows takes ".format(**step)
    line += f"{1000 * step['seconds']:.2f} ms"
    if read := step["read_seconds"]:
        line += f", {step['seconds'] / read:.2f}x the {1000 * read:.2f} ms of reading the weights"
    choices = ["  {operation}: {kernel}; {reason}".format(**choice) for choice in step["choices"]]
    return [line, *choices]


def _time_generation(engine: LLMEngine, options: BenchOptions, rule: Json) -> Json:
    params = SamplingParams(
        prompt=options.prompt, max_tokens=options.max_tokens, ignore_eos=True, **rule
    )
    seconds = []
    for _ in range(options.runs):
        began = time.perf_counter()
        reply = engine.submit_request(None, params).result()
        seconds.append(time.perf_counter() - began)
    median = statistics.median(seconds)
    return {"seconds": median, "passes": reply.nfe, "token_ids": reply.token_ids}


def _baseline_row(info: ModelInfo, job: Job, runs: int) -> Json:
    if info.folder is None or not info.has_baseline:
        raise ValueError("it runs only LLaDA checkpoints")
    is_folder = Path(info.folder).is_dir()
    if (
        info.adapters
        or not is_folder
        or "quant_method" in Path(info.folder, "config.json").read_text("utf-8")
    ):
        raise ValueError("it reads only unquantized safetensors, with no adapter")
    stored_bytes = sum(file.stat().st_size for file in Path(info.folder).glob("*.safetensors"))
    needed_bytes = stored_bytes * (2 if info.dtype == "float32" else 1)
    if info.device == "cpu" and needed_bytes > psutil.virtual_memory().available:
        raise MemoryError(f"it needs about {needed_bytes / 1e9:.0f} GB")
    row = run_in_child(
        "baseline",
        folder=os.path.abspath(info.folder),
        dtype=info.dtype,
        device=info.device,
        prompt=job.prompt,
        max_tokens=job.max_tokens,
        runs=runs,
    )
    return {"setting": f"baseline: {info.dtype}, one token a step", "kernels": "torch"} | row


def run_in_child(module: str, **arguments: Any) -> Json:
    """Run a module of `engine.worker` in a subprocess, since those modules import torch."""
    command, environment = command_for(f"engine.worker.{module}")
    child = subprocess.run(
        command,
        env=environment,
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
    )
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"it exited with status {child.returncode}. {last_line}")
    return json.loads(child.stdout.splitlines()[-1])


def _table(report: Json) -> str:
    lines = [
        "unmask {version}: {model} on {device} with {threads} threads ({cpu})".format(**report),
        *filter(None, [report["hardware"]]),
        *(line for step in report["steps"] for line in describe_step(step)),
        "\n{prompt_tokens} prompt tokens, {max_tokens} generated\n".format(**report),
        f"{'setting':38}{'kernels':20}{'tokens/s':>9}{'passes':>8}{'speed-up':>10}  same tokens",
    ]
    for row in report["results"]:
        line = "{setting:38}{kernels:20.19}{tokens_per_second:9.1f}{passes:8}".format(**row)
        if row["speedup"]:
            line += f"{row['speedup']:9.1f}x  {'yes' if row['same_tokens'] else 'no'}"
        lines.append(line)
    return "\n".join([*lines, *report["notes"]])
