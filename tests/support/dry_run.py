"""The worker on a fake GPU at a real model's shape: start-up, the memory plan, graphs and requests.

    python -m tests.support.dry_run '{"gigabytes": 6.9, "quantize": "int4"}' ...

For each argument, whose keys are those of `dry_run`, it prints what happened as a line of JSON.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch

from engine.messages import Heartbeat
from engine.params.options import EngineOptions
from engine.worker.speculation.controller import FixedController
from engine.worker.startup import Startup
from model.errors import LoadError
from model.quant import quantizer
from model.quant.weights import QuantizedWeight
from model.runtime import candidates, graphs, races
from model.runtime.footprint import Footprint
from tests.support.fake_cuda import fake_cuda
from tests.support.made_up import made_up
from tests.support.worker import Loop, job

_NEEDED = ((32, 32), (256, 256), (640, 256))


def dry_run(
    gigabytes=80,
    model="LLaDA-8B",
    layers=None,
    capability=(8, 9),
    few_graphs=False,
    stored=None,
    context=None,
    on_step=None,
    whole_requests=False,
    variants=None,
    every_tile=False,
    tuning_folder=None,
    host_gigabytes=64,
    **options,
):
    """With `few_graphs`, only those that the requests below need are captured, to save time.

    `stored` is as for `format_in`. Tiles are raced only with a `tuning_folder` for the winners.
    `on_step` is given the launches of a step after `context` tokens, and the plan. `variants` is a
    dict whose keys become the kernels that were launched, or with `every_tile` all that are raced.
    """
    with ExitStack() as stack:
        folder, download = stack.enter_context(made_up(model, _unread, stored, layers))
        audit = stack.enter_context(fake_cuda(int(gigabytes * 1e9), tuple(capability)))
        clock = SimpleNamespace(perf_counter=lambda: audit.seconds)
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        raced = set()
        timings = []
        seconds_of = races.Stopwatch.seconds_of

        def timed(*arguments, **options):
            timings.append(seconds_of(*arguments, **options))
            return timings[-1]

        if not tuning_folder:
            stack.enter_context(mock.patch.object(races, "race", lambda *_: None))
        for patch in (
            # Each further margin takes time, and no more memory.
            mock.patch.object(quantizer, "MARGINS", quantizer.MARGINS[:2]),
            mock.patch("model.runtime.planner.pinnable_bytes", lambda: int(host_gigabytes * 1e9)),
            # Tensors are fake only in this thread.
            mock.patch("model.runtime.loader.read_ahead", lambda *how: (w for w in map(*how))),
            mock.patch("model.backends.tuning.time", clock),
            mock.patch("model.runtime.races.time", clock),
            mock.patch.object(races.Stopwatch, "seconds_of", timed),
            mock.patch("model.runtime.candidates.compile_all", lambda each, *_: raced.update(each)),
            mock.patch("model.runtime.winners.cache_folder", lambda: Path(tuning_folder or cache)),
            mock.patch.object(graphs, "buckets_up_to", _thinned(graphs.buckets_up_to, few_graphs)),
        ):
            stack.enter_context(patch)
        if not every_tile:
            stack.enter_context(mock.patch.object(candidates.Chooser, "_compile", lambda *_: None))
            stack.enter_context(mock.patch.object(candidates, "TUNED_ROWS", (16, 32, 1024)))
        try:
            options = EngineOptions(model=folder, device="cuda", **options)
            startup = Startup(options, None, lambda _: None, Heartbeat())
            loaded = startup.load()
        except LoadError as error:
            return {"refusal": str(error), "downloaded": download.called}
        outcome = _serve(audit, loaded, startup.loader.plan, context, on_step, whole_requests)
        if variants is not None:
            variants.update(dict.fromkeys(sorted(audit.variants | raced, key=repr)))
        return outcome | {"timings": len(timings)}


def _unread(name, shape, format_):
    row = shape[-1:] if len(shape) > 1 else ()
    fields = [] if format_ == "BF16" else _one_row(format_, *row).fields

    def read(first, stop):
        if not fields:
            return torch.empty(stop - first, *row, dtype=torch.bfloat16)
        rows = (torch.empty(stop - first, *each.shape[1:], dtype=each.dtype) for each in fields)
        return QuantizedWeight.of(format_, rows)

    return read


@cache
def _one_row(format_, inputs):
    return quantizer.quantize(torch.ones(1, inputs), format_, torch.device("cpu"))


def _serve(audit, loaded, plan, context, on_step, whole_requests):
    info = loaded.info
    warm = set(audit.variants)

    def start(*jobs):
        limits = info.cache_tokens, 64, loaded.token_budget
        return Loop(loaded.runner, jobs, *limits, FixedController(0), make_lane=loaded.make_lane)

    block = 32
    longest = min(info.cache_tokens, info.context, 4096)
    own = {}
    sampled = {"max_nfe": 2, "temperature": 1.0, "top_p": 0.9}
    if "max_denoising_steps" in info.method.fields:
        own = {name: value for name, value in info.defaults.items() if name != "block_length"}
        block = info.defaults["block_length"]
        longest = min(info.cache_tokens, 8000 + block)

    def request(prompt, blocks, **more):
        return job(range(prompt), blocks * block, block, **own | more)

    prompt = context or 384
    loop = start(request(prompt, 4))
    audit.keys = prompt + max(block, 128)
    first_step = _measure(audit, loop.scheduler.step)
    while not loop.scheduler.running[0].predictions:  # until the prompt is cached
        loop.scheduler.step()
    step = _measure(audit, loop.scheduler.step)
    if on_step:
        on_step(audit.launches, plan)
    whole = {}
    if whole_requests:
        kinds = {
            "plain": {},
            "penalties": {"frequency_penalty": 0.5, "min_p": 0.1, "temperature": 1.0},
        }
        for name, more in (kinds | {"logprobs": {"top_logprobs": 5}}).items():
            both = request(500, 2, threshold=0.9, **more), request(20, 1, key=1, **more)
            whole[name] = _measure(audit, start(*both).run)
    # The longest request that is admitted, sampled, and then several that share their passes.
    served = len(start(request(longest - block, 1, **sampled)).run().finished)
    crowd = (request(1 + 13 * key, 1, key=key, **sampled) for key in range(8))
    served += len(start(*crowd).run().finished)
    footprint = Footprint(plan)
    held = info.weight_bytes + info.cache_bytes + footprint.logit_bytes + footprint.staging_bytes
    return {
        **{
            name: getattr(info, name)
            for name in ("dtype", "kernels", "kernel_choices", "cache_tokens", "weight_bytes")
        },
        "offload": info.offload,
        "offloaded_bytes": footprint.offloaded_bytes,
        "layers": plan.architecture.layers,
        "planned_bytes": Footprint(plan).needed_bytes,
        "most_bytes": audit.most_reserved,
        "unaccounted_bytes": audit.allocated - audit.in_graphs - held,
        "graph_bytes": [audit.graph_pool, Footprint(plan).graph_bytes],
        "graphs": len(loaded.runner.graphs.replays),
        "graph_rows": plan.graph_rows,
        "streams": audit.streams,
        "served": served,
        "longest": longest,
        "first_step": first_step,
        "step": step,
        "whole": whole,
        "least_step_bytes": info.step_bytes + 512 * Footprint(plan).token_bytes,
        "compiled_while_serving": [repr(each) for each in audit.variants - warm],
    }


def _thinned(buckets_up_to, is_thinned):
    def few(largest):
        buckets = buckets_up_to(largest)
        return [each for each in buckets if each in (*_NEEDED, buckets[-1])]

    return few if is_thinned else buckets_up_to


def _measure(audit, work):
    audit.launches = []
    audit.syncs = []
    audit.uploads = []
    audit.replays = 0
    audit.replayed = 0
    work()
    return {
        "launches": Counter(launch.name for launch in audit.launches),
        "bytes": sum(launch.bytes for launch in audit.launches),
        "bus_bytes": sum((launch.arguments or {}).get("host", 0) for launch in audit.launches),
        "syncs": list(audit.syncs),
        "pinned_uploads": list(audit.uploads),
        "replays": audit.replays,
        "launched_by_the_host": len(audit.launches) - audit.replayed,
    }


if __name__ == "__main__":
    for settings in sys.argv[1:]:
        print(json.dumps(dry_run(**json.loads(settings))), flush=True)
