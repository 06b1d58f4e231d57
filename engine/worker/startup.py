"""From options to a real model that is ready to serve."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from engine.messages import Job, ModelInfo, ScoreJob
from engine.params.options import EngineOptions
from engine.worker.backend import Backend
from engine.worker.lanes import make_lane
from engine.worker.lanes.base import Lane
from engine.worker.source import Source
from engine.worker.speculation.startup import DrafterStartup
from model import hardware
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.runner import DecoderRunner
from model.spans import Span
from model.transformer import Layer

log = logging.getLogger("unmask.worker")

GPU_MODEL = "GSAI-ML/LLaDA-8B-Instruct"
CPU_MODEL = "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"


class Startup:
    """A replacement for the `previous` worker takes its folders and settings, with no network."""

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
        self.options, self.previous = options, previous
        self.device = hardware.choose_device(options.device, insist_on_gpu=options.model is None)
        name = options.model or _default_model(self.device.type)
        report(f"reading {name}")
        folder = (previous and previous.folder) or name
        checkpoint = Checkpoint.locate(folder, options.revision, name, options.attention)
        if checkpoint.family.architecture and checkpoint.architecture.drafts:
            raise LoadError(f"{name} only drafts. Give it as --draft, with its target as --model")
        self.source = Source(name, checkpoint, options, self.device, report, heartbeat)
        self.mask_id = self.source.tokenizer.mask_id
        self.drafting: DrafterStartup | None = None
        if options.draft:
            draft_folder = previous.draft_folder if previous else None
            self.drafting = DrafterStartup(options.draft, self.source, draft_folder, bool(previous))

    def load(self, draft_lengths: Mapping[int, int]) -> Backend:
        """`draft_lengths` has the largest batch for each length that may be drafted."""
        backend = (
            self._decoder(draft_lengths) if self.source.family.architecture else self._encoder()
        )
        backend.runner.run([Span([0], 0, wanted=[0])])  # a broken kernel fails the load
        return backend

    def _decoder(self, draft_lengths: Mapping[int, int]) -> Backend:
        source, drafting = self.source, self.drafting
        model, plan, shape = source.model, source.plan, source.checkpoint.architecture
        token_bytes = shape.cache_values_per_token * plan.dtype.itemsize
        cache_tokens = self._cache_tokens(token_bytes + (drafting.load() if drafting else 0))
        usable, step_shapes = source.usable_ids(shape.vocab_size), source.step_shapes()
        if drafting:
            step_shapes = {
                length + 1: batch for length, batch in draft_lengths.items()
            } | step_shapes
        options = source.runner_options(usable, step_shapes)
        runner = DecoderRunner(
            model, cache_tokens, taps=drafting.taps if drafting else (), **options
        )
        info = self._info(
            dtype=plan.dtype_name,
            context=shape.context,
            vocab_size=shape.vocab_size,
            cache_tokens=cache_tokens,
            kernels=cast(Layer, model.layers[0]).qkv.name,
            weight_bytes=int(plan.weight_bytes),
            row_bytes=shape.activations_per_token * plan.dtype.itemsize,
        )
        lanes, budget = (
            self._lanes(usable if drafting else None),
            self._token_budget(shape.parameters),
        )
        drafter = drafting.finish(runner, cache_tokens) if drafting else None
        return Backend(info, runner, lanes, budget, runner.copy_slots, drafter)

    def _encoder(self) -> Backend:
        from model import encoder  # transformers' model classes take seconds to import

        source = self.source
        if self.options.quantize != "none":
            raise LoadError(f"--quantize does not apply to {source.family.name}. Leave it out")
        narrow = self.device.type == "cuda" and hardware.has_fast_bfloat16(self.device)
        dtype = self.options.dtype.replace("auto", "bfloat16" if narrow else "float32")
        model = encoder.load_encoder(
            source.checkpoint, self.device, getattr(torch, dtype), source.report
        )
        vocab_size = model.config.vocab_size
        banned = sorted(set(range(vocab_size)) - source.usable_ids(vocab_size))
        runner = encoder.EncoderRunner(model, banned, source.heartbeat)
        info = self._info(
            dtype=dtype,
            context=encoder.encoder_context(model),
            vocab_size=vocab_size,
            cache_tokens=0,
            kernels="transformers",
            weight_bytes=model.get_memory_footprint(),
        )
        return Backend(info, runner, self._lanes(), self._token_budget(model.num_parameters()))

    def _lanes(self, draftable: frozenset[int] | None = None) -> Callable[[Job | ScoreJob], Lane]:
        return partial(
            make_lane, mask_id=self.mask_id, family=self.source.family, draftable=draftable
        )

    def _token_budget(self, parameters: int) -> int:
        """Enough rows to keep the arithmetic busy, yet few enough that aborts are seen soon."""
        return min(4096, max(256, 4 * 10**11 // parameters)) if self.device.type == "cpu" else 4096

    def _cache_tokens(self, token_bytes: int) -> int:
        if self.previous:
            return self.previous.cache_tokens
        wanted, room = self.options.cache_tokens, hardware.free_bytes(self.device) // token_bytes
        if wanted and wanted > room:
            raise LoadError(
                f"not enough memory: --cache-tokens {wanted} needs "
                f"{wanted * token_bytes / 1e9:.1f} GB, but the weights leave room for "
                f"{room} tokens. Lower it, or leave it out"
            )
        most = self.options.batch_limit * self.source.checkpoint.architecture.context
        # The other half is for activations, and for the rest of the machine.
        return wanted or max(1, min(room // 2, most))

    def _info(self, **loaded: Any) -> ModelInfo:
        source, family = self.source, self.source.family
        drafter = self.drafting.source if self.drafting else None
        return ModelInfo(
            name=source.name,
            folder=str(source.checkpoint.folder),
            device=str(self.device),
            mask_id=self.mask_id,
            stop_ids=source.tokenizer.stop_ids,
            vocabulary=source.tokenizer.fingerprint(),
            draft=self.options.draft,
            draft_folder=str(drafter.checkpoint.folder) if drafter else None,
            family=family.name,
            method=family.method,
            attention=family.attention,
            stop_strings=family.stop_strings,
            template_options=family.template_options,
            defaults=family.defaults,
            parallel_defaults=family.parallel_defaults,
            **loaded,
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
