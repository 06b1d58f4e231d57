"""From options to a real model that is ready to serve."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from engine.errors import EngineError
from engine.messages import ModelInfo
from engine.options import EngineOptions
from engine.tokenizer import Tokenizer
from engine.worker.backend import Backend
from engine.worker.diffusion import DiffusionLane
from model import graphs, hardware
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.loader import load_transformer
from model.plan import Plan, make_plan
from model.runner import Runner
from model.spans import Span

log = logging.getLogger("unmask.worker")

GPU_MODEL = "GSAI-ML/LLaDA-8B-Instruct"


def load_model(
    options: EngineOptions,
    previous: ModelInfo | None,
    report: Callable[[str], None],
    heartbeat: Callable[[], None],
) -> Backend:
    """A replacement for the `previous` worker takes its folder and settings, with no network."""
    device = hardware.choose_device(
        previous.device if previous else options.device, insist_on_gpu=options.model is None
    )
    name = previous.name if previous else options.model or _default_model(device.type)
    report(f"reading {name}")
    checkpoint = Checkpoint.locate((previous and previous.folder) or name, options.revision)
    architecture = checkpoint.architecture
    try:
        tokenizer = Tokenizer(Path(checkpoint.folder), architecture.mask_id)
    except EngineError as error:
        raise LoadError(str(error)) from error

    dtype = previous.dtype if previous else options.dtype
    plan = make_plan(
        name, architecture, checkpoint.is_bfloat16, device, dtype, options.quantize, options.eager
    )
    model = load_transformer(checkpoint, plan, report)
    cache_tokens = _cache_tokens(plan, previous.cache_tokens if previous else None, options)
    unknown_ids = set(range(architecture.vocab_size)) - tokenizer.known_ids()
    banned, capture = sorted({architecture.mask_id, *unknown_ids}), None
    if device.type == "cuda" and not options.eager:
        report("capturing CUDA graphs")
        capture = graphs.cuda_graph_capture()
    runner = Runner(model, cache_tokens, banned, heartbeat, capture)
    runner.run([Span([architecture.mask_id], 0, wanted=[0])])  # a broken kernel fails the load

    info = ModelInfo(
        name=name,
        folder=str(checkpoint.folder),
        device=str(device),
        dtype=plan.dtype_name,
        context=architecture.context,
        vocab_size=architecture.vocab_size,
        mask_id=architecture.mask_id,
        stop_ids=(*architecture.stop_ids, *tokenizer.ids_of(architecture.stop_tokens)),
        cache_tokens=cache_tokens,
        kernels=str(model.get_submodule("layers.0.qkv").name),
    )
    make_lane = partial(DiffusionLane, mask_id=architecture.mask_id)
    return Backend(info, runner, make_lane, _token_budget(plan))


def _default_model(device_type: str) -> str:
    if device_type == "cuda":
        return GPU_MODEL
    log.warning(
        "no GPU and no --model, so this is 'demo': a toy that can count, sort words and tell a "
        "short story. For a real model, run: unmask serve --model %s",
        GPU_MODEL,
    )
    return "demo"


def _cache_tokens(plan: Plan, previous: int | None, options: EngineOptions) -> int:
    token_bytes = plan.architecture.cache_values_per_token * plan.dtype.itemsize
    room = hardware.free_bytes(plan.device) // token_bytes
    if options.cache_tokens and options.cache_tokens > room:
        raise LoadError(
            f"not enough memory: --cache-tokens {options.cache_tokens} needs "
            f"{options.cache_tokens * token_bytes / 1e9:.1f} GB, but the weights leave room for "
            f"{room} tokens. Lower it, or leave it out"
        )
    # The other half is for activations, and for the rest of the machine.
    by_memory = max(1, min(room // 2, options.batch_limit * plan.architecture.context))
    # Waiting requests were admitted against the previous size.
    return options.cache_tokens or previous or by_memory


def _token_budget(plan: Plan) -> int:
    """Enough rows to keep the arithmetic busy, yet few enough that aborts are seen soon."""
    if plan.device.type != "cpu":
        return 4096
    return min(4096, max(256, 4 * 10**11 // plan.architecture.parameters))
