"""From options to a real model that is ready to serve."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from engine.errors import EngineError
from engine.messages import Job, ModelInfo, ScoreJob
from engine.options import EngineOptions
from engine.tokenizer import Tokenizer
from engine.worker.backend import Backend
from engine.worker.lane import Lane
from engine.worker.lanes import make_lane
from model import graphs, hardware
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.families.family import Family
from model.loader import load_transformer
from model.plan import Plan, make_plan
from model.runner import DecoderRunner
from model.spans import Span
from model.transformer import Layer

log = logging.getLogger("unmask.worker")

GPU_MODEL = "GSAI-ML/LLaDA-8B-Instruct"
CPU_MODEL = "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"


class Startup:
    """A replacement for the `previous` worker takes its folder and settings, with no network."""

    def __init__(
        self,
        options: EngineOptions,
        previous: ModelInfo | None,
        report: Callable[[str], None],
        heartbeat: Callable[[], None],
    ) -> None:
        if previous:  # waiting requests were admitted against these
            options = replace(
                options, model=previous.name, device=previous.device, dtype=previous.dtype
            )
        self.options, self.previous, self.report, self.heartbeat = (
            options,
            previous,
            report,
            heartbeat,
        )
        self.device = hardware.choose_device(options.device, insist_on_gpu=options.model is None)
        self.name = options.model or _default_model(self.device.type)
        report(f"reading {self.name}")
        source = (previous and previous.folder) or self.name
        self.checkpoint = Checkpoint.locate(source, options.revision, self.name, options.attention)
        self.family = family = self.checkpoint.family
        try:
            self.tokenizer = Tokenizer(self.checkpoint.folder, family.mask, family.stop_tokens)
        except EngineError as error:
            raise LoadError(str(error)) from error
        if family.notice:
            log.warning("%s", family.notice)

    def load(self) -> Backend:
        backend = self._decoder() if self.family.architecture else self._encoder()
        backend.runner.run([Span([0], 0, wanted=[0])])  # a broken kernel fails the load
        return backend

    def _decoder(self) -> Backend:
        options, checkpoint, shape = self.options, self.checkpoint, self.checkpoint.architecture
        plan = make_plan(
            self.name,
            shape,
            checkpoint.is_bfloat16,
            self.device,
            options.dtype,
            options.quantize,
            options.eager,
        )
        model = load_transformer(checkpoint, plan, self.report)
        cache_tokens = self.previous.cache_tokens if self.previous else _cache_tokens(plan, options)
        capture = None
        # A routed MLP asks the host which experts to run, which a graph cannot.
        if self.device.type == "cuda" and not options.eager and not shape.experts:
            self.report("capturing CUDA graphs")
            capture = graphs.cuda_graph_capture()
        banned, rows = self._banned(shape.vocab_size), _step_rows(self.family)
        runner = DecoderRunner(model, cache_tokens, banned, self.heartbeat, capture, rows)
        kernels = cast(Layer, model.layers[0]).qkv.name
        info = self._info(plan.dtype_name, shape.context, shape.vocab_size, cache_tokens, kernels)
        return Backend(
            info, runner, self._lanes(), self._token_budget(shape.parameters), runner.copy_slots
        )

    def _encoder(self) -> Backend:
        from model import encoder  # transformers' model classes take seconds to import

        if self.options.quantize != "none":
            raise LoadError(f"--quantize does not apply to {self.family.name}. Leave it out")
        narrow = self.device.type == "cuda" and hardware.has_fast_bfloat16(self.device)
        dtype = self.options.dtype.replace("auto", "bfloat16" if narrow else "float32")
        model = encoder.load_encoder(
            self.checkpoint, self.device, getattr(torch, dtype), self.report
        )
        vocab_size = model.config.vocab_size
        runner = encoder.EncoderRunner(model, self._banned(vocab_size), self.heartbeat)
        info = self._info(dtype, encoder.encoder_context(model), vocab_size, 0, "transformers")
        return Backend(info, runner, self._lanes(), self._token_budget(model.num_parameters()))

    def _banned(self, vocab_size: int) -> list[int]:
        """The mask, and the rows of the head that the tokenizer has no token for."""
        mask = self.tokenizer.mask_id
        if mask is not None and mask >= vocab_size:
            raise LoadError(f"the tokenizer's mask token, {mask}, is not in this model's embedding")
        return sorted(set(range(vocab_size)) - (self.tokenizer.known_ids() - {mask}))

    def _lanes(self) -> Callable[[Job | ScoreJob], Lane]:
        return partial(make_lane, mask_id=self.tokenizer.mask_id, family=self.family)

    def _token_budget(self, parameters: int) -> int:
        """Enough rows to keep the arithmetic busy, yet few enough that aborts are seen soon."""
        return min(4096, max(256, 4 * 10**11 // parameters)) if self.device.type == "cpu" else 4096

    def _info(
        self, dtype: str, context: int, vocab_size: int, cache_tokens: int, kernels: str
    ) -> ModelInfo:
        family = self.family
        return ModelInfo(
            name=self.name,
            folder=str(self.checkpoint.folder),
            device=str(self.device),
            dtype=dtype,
            context=context,
            vocab_size=vocab_size,
            mask_id=self.tokenizer.mask_id,
            stop_ids=self.tokenizer.stop_ids,
            cache_tokens=cache_tokens,
            kernels=kernels,
            family=family.name,
            attention=family.attention,
            stop_strings=family.stop_strings,
            template_options=family.template_options,
            defaults=family.defaults,
            parallel_defaults=family.parallel_defaults,
        )


def _default_model(device_type: str) -> str:
    if device_type == "cuda":
        return GPU_MODEL
    log.warning(
        "no GPU and no --model, so this is 'demo': a toy that can count, sort words and tell a "
        "short story. For a real model that suits a CPU, run: unmask serve --model %s",
        CPU_MODEL,
    )
    return "demo"


def _step_rows(family: Family) -> int:
    """The rows of a usual step. A block's first also stores the block before it."""
    block = family.defaults.get("block_length", graphs.MOST_ROWS)
    return 1 if family.attention == "causal" else min(graphs.MOST_ROWS, 2 * block)


def _cache_tokens(plan: Plan, options: EngineOptions) -> int:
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
    return options.cache_tokens or by_memory
