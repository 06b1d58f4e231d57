"""The worker on a fake GPU at LLaDA-8B's shape: start-up, the memory plan, graphs and requests.

    python -m tests.support.dry_run '{"gigabytes": 6.9, "quantize": "int4"}'

It prints what happened as JSON. The keys are those of `dry_run`.
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from engine.params.options import EngineOptions
from engine.worker.source import Source
from engine.worker.speculation.controller import FixedController
from engine.worker.startup import Startup
from model.backends import tuning
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.runtime import graphs, loader
from tests.support.fake_cuda import fake_cuda
from tests.support.fixtures import DEMO, EIGHT_B, edit_config
from tests.support.worker import Loop, job


def dry_run(folder, gigabytes, capability=(8, 9), few_graphs=False, **options):
    """With `few_graphs`, only the smallest and the largest are captured, which saves minutes."""
    tensors, downloads = Checkpoint(folder).architecture.tensors(), []
    Checkpoint.download = lambda *_: downloads.append(True)
    Checkpoint.verify = lambda _: tensors
    loader._read = lambda shape, _: torch.empty(shape, dtype=torch.bfloat16)
    Source.usable_ids = lambda _, size: frozenset(range(size - 115))  # as LLaDA's tokenizer has
    if few_graphs:
        graphs.graph_shapes = _ends_of(graphs.graph_shapes)

    with fake_cuda(int(gigabytes * 1e9), tuple(capability)) as audit:
        clock = SimpleNamespace(perf_counter=lambda: audit.seconds)
        try:
            with mock.patch.object(tuning, "time", clock):
                options = EngineOptions(model=folder, device="cuda", **options)
                startup = Startup(options, None, lambda _: None, lambda: None)
                model = startup.load({0: 1})
        except LoadError as error:
            return {"refusal": str(error), "downloaded": bool(downloads)}
        info = model.info

        def start(*jobs):
            limits = info.cache_tokens, 64, model.token_budget
            return Loop(model.runner, jobs, *limits, FixedController(0), make_lane=model.make_lane)

        loop = start(job(range(384), 128, 32))
        first_step, step = (_measure(audit, loop.scheduler.step) for _ in range(2))
        # The longest request that is admitted, sampled, and then as many as share a pass.
        longest = min(info.cache_tokens, info.context)
        sampled = {"max_nfe": 2, "temperature": 1.0, "top_p": 0.9}
        served = len(start(job(range(longest - 128), 128, 32, **sampled)).run().finished)
        crowd = (job(range(96), 32, 32, key=key, **sampled) for key in range(8))
        served += len(start(*crowd).run().finished)
        return {
            **{name: getattr(info, name) for name in ("dtype", "kernels", "cache_tokens")},
            "weight_bytes": info.weight_bytes,
            "planned_bytes": startup.source.plan.needed_bytes,
            "most_bytes": audit.most_reserved,
            "unaccounted_bytes": audit.allocated
            - audit.in_graphs
            - info.weight_bytes
            - info.cache_bytes,
            "graph_bytes": [audit.graph_pool, startup.source.plan.graph_bytes],
            "graphs": len(model.runner.graphs.by_shape),
            "streams": audit.streams,
            "served": served,
            "first_step": first_step,
            "step": step,
        }


def _ends_of(graph_shapes):
    def ends(*arguments):
        shapes = graph_shapes(*arguments)
        for_a_step = next(shape for shape in shapes if shape.keys >= 512)
        return sorted({for_a_step, max(shapes, key=lambda s: (s.spans * s.keys, s.spans))})

    return ends


def _measure(audit, work):
    audit.launches, audit.syncs, audit.uploads, audit.replays = [], [], 0, 0
    work()
    return {
        "launches": Counter(launch.name for launch in audit.launches),
        "bytes": sum(launch.bytes for launch in audit.launches),
        "syncs": list(audit.syncs),
        "uploads": audit.uploads,
        "replays": audit.replays,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "LLaDA-8B")
        shutil.copytree(DEMO, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        edit_config(copy, **EIGHT_B, torch_dtype="bfloat16", dtype="bfloat16")
        print(json.dumps(dry_run(copy, **json.loads(sys.argv[1]))))
