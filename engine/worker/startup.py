"""Worker start-up: turn the engine options into a loaded model that is ready to serve."""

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
from engine.worker.factory import LaneFactory
from engine.worker.loaded import LoadedModel
from engine.worker.model_loader import ModelLoader
from engine.worker.speculation.startup import ProposerStartup
from model.checkpoint.locate import NO_ADAPTER, Locator
from model.errors import LoadError, NotEnoughMemory
from model.runtime import hardware
from model.runtime.budget import cpu_rows_per_pass, make_budget
from model.runtime.choices import EVERY_KERNEL, Guard
from model.runtime.footprint import MAX_ROWS, Footprint
from model.runtime.plan import Plan
from model.runtime.planner import SMALL_MODEL
from model.sizes import as_size
from model.spans import Span

log = logging.getLogger("unmask.notices")

GPU_MODEL = "GSAI-ML/LLaDA-8B-Instruct"
CPU_MODEL = "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"


class Startup:
    """Locates and loads the served model, and its drafter if there is one.

    A restarted worker reuses the folders and settings of the `previous` one, so it needs no network
    access.
    """

    def __init__(
        self,
        options: EngineOptions,
        previous: ModelInfo | None,
        report: Callable[[str], None],
        heartbeat: Heartbeat,
        excluded: frozenset[str] = frozenset(),
        is_serving: bool = True,
    ) -> None:
        has_no_model = options.model is None
        if previous:  # queued requests were validated against these settings
            options = replace(
                options,
                model=previous.name,
                device=previous.device,
                dtype=previous.dtype,
                chat_template=None,
                images="on" if previous.vision else "off",
            )
        self.options = options
        self.previous = previous
        self.device = hardware.choose_device(options.device, require_gpu=options.model is None)
        name = options.model or _default_model(self.device.type)
        report(f"reading {name}")
        folder = (previous and previous.folder) or name
        loras = [NO_ADAPTER, *previous.adapters] if previous else options.lora
        checkpoint = Locator(report).checkpoint(
            folder, revision=options.revision, name=name, attention=options.attention, loras=loras
        )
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
        self.loader = ModelLoader(
            name=name,
            checkpoint=checkpoint,
            options=options,
            device=self.device,
            report=report,
            heartbeat=heartbeat.beat,
            guard=guard,
            chat_template=template,
            parsed_tokenizer=previous.parsed_tokenizer if previous else None,
            is_serving=is_serving,
            suits_card=has_no_model and self.device.type == "cuda",
        )
        self.mask_id = self.loader.tokenizer.mask_id
        self.drafting: ProposerStartup | None = None
        if options.draft:
            draft_folder = previous.draft_folder if previous else None
            self.drafting = ProposerStartup(
                options.draft, target=self.loader, folder=draft_folder, is_restart=bool(previous)
            )

    def load(self) -> LoadedModel:
        with enough_memory(self.device):
            is_decoder = self.loader.family.architecture
            model = self._load_decoder() if is_decoder else self._load_encoder()
            # Run one token, so that a broken kernel or weight fails the load instead of every
            # request.
            [[prediction]] = model.runner.run([Span([0], 0, wanted=[0])])
        if math.isnan(prediction.odds_against):
            self.loader.checkpoint.require_finite()
        return model

    def _load_decoder(self) -> LoadedModel:
        """Plan and choose kernels, then load weights, then size the KV caches from what is left."""
        loader = self.loader
        drafting = self.drafting
        loaders = [loader, drafting.loader] if drafting and drafting.loader else [loader]
        if not loader.checkpoint.is_downloaded:  # its drafter has to fit too
            for model in loaders:
                model.forecast()
        plans = [model.plan for model in loaders]
        # Kernel trials need free memory, so they run before any weights are loaded.
        backends = [model.kernels.backend for model in loaders]
        networks = [model.network for model in loaders]  # loads the drafter's weights too
        network = networks[0]
        vision_info = loader.vision_info()  # loads the tower, before the rest is given to the cache
        if any(backend.name == "triton" for backend in backends):
            loader.guard.suspect(EVERY_KERNEL)
        cache_tokens, rows = make_budget(network, plans, self.options.batch_limit)
        if self.previous and self.previous.cache_tokens:
            cache_tokens = self.previous.cache_tokens

        plan = loader.plan
        architecture = network.architecture
        usable = loader.usable_ids(architecture.vocab_size)
        runner = loader.runner(cache_tokens, usable, drafting.taps if drafting else ())
        if plan.lean and not plan.shares_embedding:
            log.info("the GPU is nearly full, so the embedding stays in the host's memory")
        info = self._info(
            dtype=plan.dtype_name,
            context=architecture.context,
            vocab_size=architecture.vocab_size,
            is_toy=architecture.sizes.total() < SMALL_MODEL,
            cache_tokens=cache_tokens,
            kernels=loader.kernels.name,
            kernel_choices=tuple(choice._asdict() for choice in loader.kernels.choices),
            quantize=loader.quantize,
            offload=_report_offload(plan),
            weight_bytes=Footprint(plan).weight_bytes,
            step_bytes=Footprint(plan).step_bytes,
            cache_bytes=runner.cache.nbytes,
            row_bytes=architecture.activations_per_token * plan.activation_dtype.itemsize,
            **vision_info,
        )
        make_lane = LaneFactory(loader.method, usable if drafting else None, self._vocabulary(info))
        proposer = drafting.finish(runner, usable) if drafting else None
        return LoadedModel(
            info,
            runner,
            make_lane,
            token_budget=rows,
            proposer=proposer,
            window=architecture.window,
        )

    def _load_encoder(self) -> LoadedModel:
        from model.runtime import encoder  # transformers' model classes take seconds to import

        loader = self.loader
        if self.options.quantize not in (None, "none"):
            raise LoadError(f"--quantize does not apply to {loader.family.name}. Leave it out")
        if self.options.kernels not in ("auto", "torch"):
            raise LoadError(f"{loader.family.name} runs through transformers. Leave out --kernels")
        use_bfloat16 = self.device.type == "cuda" and hardware.has_fast_bfloat16(self.device)
        dtype = self.options.dtype.replace("auto", "bfloat16" if use_bfloat16 else "float32")
        model = encoder.load_encoder(
            loader.checkpoint, self.device, getattr(torch, dtype), loader.report
        )
        vocab_size = model.config.vocab_size
        banned = sorted(set(range(vocab_size)) - loader.usable_ids(vocab_size))
        runner = encoder.EncoderRunner(model, banned, loader.heartbeat)
        info = self._info(
            dtype=dtype,
            context=encoder.encoder_context(model),
            vocab_size=vocab_size,
            cache_tokens=0,
            kernels="transformers",
            weight_bytes=model.get_memory_footprint(),
        )
        rows = cpu_rows_per_pass(model.num_parameters()) if self.device.type == "cpu" else MAX_ROWS
        make_lane = LaneFactory(loader.method, vocabulary=self._vocabulary(info))
        return LoadedModel(info, runner, make_lane, token_budget=rows)

    def _vocabulary(self, info: ModelInfo) -> Vocabulary:
        return Vocabulary(self.loader.tokenizer.spelling, info.vocab_size)

    def _info(self, **loaded: Any) -> ModelInfo:
        loader = self.loader
        family = self.loader.family
        drafter = self.drafting.loader if self.drafting else None
        return ModelInfo(
            name=loader.name,
            folder=str(loader.checkpoint.path),
            fingerprint=loader.checkpoint.fingerprint(),
            adapters=tuple(str(adapter.path) for adapter in loader.checkpoint.adapters),
            tokenizer=loader.checkpoint.tokenizer,
            parsed_tokenizer=loader.parsed_tokenizer or loader.tokenizer.parsed(),
            chat_template=loader.chat_template,
            device=str(self.device),
            threads=torch.get_num_threads(),
            mask_id=self.mask_id,
            stop_ids=loader.tokenizer.stop_ids,
            draft=self.options.draft,
            draft_folder=str(drafter.checkpoint.path) if drafter else None,
            family=family.name,
            method=loader.method.info,
            attention=family.attention,
            stop_strings=family.stop_strings,
            needs_bos=family.needs_bos,
            has_baseline=family.has_baseline,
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
        raise NotEnoughMemory(
            f"{device} ran out of memory after the plan was made. Close other programs that use "
            "it, lower --cache-tokens, or try --quantize int4"
        ) from error


def _report_offload(plan: Plan) -> dict[str, int] | None:
    """Log and return how each layer's experts are split, if any of them are offloaded."""
    experts = plan.architecture.experts
    if not experts or not plan.offloaded_experts:
        return None
    host_bytes = Footprint(plan).offloaded_bytes
    log.warning(
        "%d of each layer's %d experts (%s) stay in the host's memory. Steps are slower, since "
        "each copies those that it uses to the GPU. See --offload",
        plan.offloaded_experts,
        experts.count,
        as_size(host_bytes),
    )
    return {
        "experts_on_gpu": experts.count - plan.offloaded_experts,
        "experts_on_host": plan.offloaded_experts,
        "host_bytes": host_bytes,
    }


def _default_model(device_type: str) -> str:
    if device_type == "cuda":
        return GPU_MODEL
    log.warning(
        "no GPU and no --model, so this is 'demo': a toy that can count, sort words and tell a "
        "short story. For a real model that suits a CPU, run: unmask serve --model %s",
        CPU_MODEL,
    )
    return "demo"
