"""Start-up goes from options to a real model that is ready to serve."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from engine.constraints.vocabulary import Vocabulary
from engine.messages import Heartbeat, ModelInfo
from engine.params.options import EngineOptions
from engine.worker.lanes import LaneFactory
from engine.worker.loaded import LoadedModel
from engine.worker.source import Source
from engine.worker.speculation.startup import ProposerStartup
from model.checkpoint.locate import NO_ADAPTER, Locator
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.budget import make_budget, rows_on_a_cpu
from model.runtime.choices import EVERY_KERNEL, Guard
from model.runtime.plan import MOST_ROWS, SMALL_MODEL
from model.spans import Span

log = logging.getLogger("unmask.notices")

GPU_MODEL = "GSAI-ML/LLaDA-8B-Instruct"
CPU_MODEL = "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"


class Startup:
    """A replacement for the `previous` worker takes its folders and settings, with no network."""

    def __init__(
        self,
        options: EngineOptions,
        previous: ModelInfo | None,
        report: Callable[[str], None],
        heartbeat: Heartbeat,
        excluded: frozenset[str] = frozenset(),
        is_serving: bool = True,
    ) -> None:
        if previous:  # waiting requests were admitted against these
            options = replace(
                options,
                model=previous.name,
                device=previous.device,
                dtype=previous.dtype,
                chat_template=None,
            )
        self.options, self.previous = options, previous
        self.device = hardware.choose_device(options.device, insist_on_gpu=options.model is None)
        name = options.model or _default_model(self.device.type)
        report(f"reading {name}")
        folder = (previous and previous.folder) or name
        loras = [NO_ADAPTER, *previous.adapters] if previous else options.lora
        locator = Locator(report, hardware.free_bytes(self.device) if is_serving else math.inf)
        checkpoint = locator.checkpoint(folder, options.revision, name, options.attention, loras)
        if previous and checkpoint.fingerprint() != previous.fingerprint:
            raise LoadError(
                f"the files of {name} have changed since the server started. Restart the server "
                "to serve them, or put the old ones back"
            )
        if checkpoint.family.architecture and checkpoint.architecture.drafts:
            raise LoadError(f"{name} only drafts. Give it as --draft, with its target as --model")
        if options.draft and checkpoint.family.as_target:
            checkpoint.family = checkpoint.family.as_target
        template = previous.chat_template if previous else options.chat_template_text
        guard = Guard(heartbeat.set_suspect, excluded, heartbeat.beat)
        self.source = Source(
            name,
            checkpoint,
            options,
            self.device,
            report,
            heartbeat.beat,
            guard,
            None,
            template,
            is_serving,
        )
        self.mask_id = self.source.tokenizer.mask_id
        self.drafting: ProposerStartup | None = None
        if options.draft:
            draft_folder = previous.draft_folder if previous else None
            self.drafting = ProposerStartup(
                options.draft, self.source, draft_folder, bool(previous)
            )

    def load(self) -> LoadedModel:
        with enough_memory(self.device):
            is_decoder = self.source.family.architecture
            model = self._decoder() if is_decoder else self._encoder()
            # A broken kernel or weight fails the load, and not each request.
            [[prediction]] = model.runner.run([Span([0], 0, wanted=[0])])
        if math.isnan(prediction.odds_against):
            self.source.checkpoint.require_finite()
        return model

    def _decoder(self) -> LoadedModel:
        """Plans and kernels come first, then weights, and last the caches, in what is left."""
        source, drafting = self.source, self.drafting
        sources = [source, drafting.source] if drafting and drafting.source else [source]
        plans = [each.plan for each in sources]
        backends = [each.kernels.backend for each in sources]  # whose trials need the memory
        network, *_ = [each.network for each in sources]
        if any(backend.name == "triton" for backend in backends):
            source.guard.suspect(EVERY_KERNEL)
        cache_tokens, rows = make_budget(network, plans, self.options.batch_limit)
        if self.previous:
            cache_tokens = self.previous.cache_tokens

        plan, shape = source.plan, network.architecture
        usable = source.usable_ids(shape.vocab_size)
        runner = source.runner(cache_tokens, usable, drafting.taps if drafting else ())
        if plan.lean:
            log.info("the GPU is nearly full, so the embedding stays in the host's memory")
        info = self._info(
            dtype=plan.dtype_name,
            context=shape.context,
            vocab_size=shape.vocab_size,
            is_toy=shape.sizes.total() < SMALL_MODEL,
            cache_tokens=cache_tokens,
            kernels=source.kernels.name,
            kernel_choices=tuple(choice._asdict() for choice in source.kernels.choices),
            weight_bytes=plan.weight_bytes,
            step_bytes=plan.step_bytes,
            cache_bytes=runner.cache.nbytes,
            row_bytes=shape.activations_per_token * plan.activation_dtype.itemsize,
        )
        lanes = LaneFactory(
            source.family, self.mask_id, usable if drafting else None, self._vocabulary(info)
        )
        proposer = drafting.finish(runner, usable) if drafting else None
        return LoadedModel(info, runner, lanes, rows, proposer, shape.window)

    def _encoder(self) -> LoadedModel:
        from model.runtime import encoder  # transformers' model classes take seconds to import

        source = self.source
        if self.options.quantize != "none":
            raise LoadError(f"--quantize does not apply to {source.family.name}. Leave it out")
        if self.options.kernels not in ("auto", "torch"):
            raise LoadError(f"{source.family.name} runs through transformers. Leave out --kernels")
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
        rows = rows_on_a_cpu(model.num_parameters()) if self.device.type == "cpu" else MOST_ROWS
        lanes = LaneFactory(source.family, self.mask_id, vocabulary=self._vocabulary(info))
        return LoadedModel(info, runner, lanes, rows)

    def _vocabulary(self, info: ModelInfo) -> Vocabulary:
        return Vocabulary(self.source.tokenizer.spelling, info.vocab_size)

    def _info(self, **loaded: Any) -> ModelInfo:
        source, family = self.source, self.source.family
        drafter = self.drafting.source if self.drafting else None
        return ModelInfo(
            name=source.name,
            folder=str(source.checkpoint.path),
            fingerprint=source.checkpoint.fingerprint(),
            adapters=tuple(str(each.path) for each in source.checkpoint.adapters),
            tokenizer=source.checkpoint.tokenizer,
            chat_template=source.chat_template,
            device=str(self.device),
            threads=torch.get_num_threads(),
            mask_id=self.mask_id,
            stop_ids=source.tokenizer.stop_ids,
            draft=self.options.draft,
            draft_folder=str(drafter.checkpoint.path) if drafter else None,
            family=family.name,
            method=family.method,
            attention=family.attention,
            stop_strings=family.stop_strings,
            needs_bos=family.needs_bos,
            is_tempered=family.tempered != "never",
            template_options=family.template_options,
            defaults=family.defaults,
            parallel_defaults=family.parallel_defaults,
            presets=family.presets,
            **loaded,
        )


@contextmanager
def enough_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise LoadError(
            f"{device} ran out of memory after the plan was made. Close other programs that use "
            "it, lower --cache-tokens, or try --quantize int4"
        ) from error


def _default_model(device_type: str) -> str:
    if device_type == "cuda":
        return GPU_MODEL
    log.warning(
        "no GPU and no --model, so this is 'demo': a toy that can count, sort words and tell a "
        "short story. For a real model that suits a CPU, run: unmask serve --model %s",
        CPU_MODEL,
    )
    return "demo"
