"""Load a checkpoint into a runner, for either the served model or a drafter."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from engine.errors import EngineError
from engine.messages import VisionInfo
from engine.params.options import EngineOptions
from engine.text.tokenizer import ParsedTokenizer, Tokenizer
from engine.worker.calibration import calibration_spans
from engine.worker.methods import method_of
from engine.worker.methods.base import Method
from model.checkpoint.files import Checkpoint
from model.checkpoint.locate import smaller_files
from model.errors import LoadError
from model.kv_cache import KVCache
from model.networks import NETWORKS
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import graphs
from model.runtime.choices import Guard
from model.runtime.fitting import OtherFiles, format_for_card, make_plan
from model.runtime.footprint import Footprint
from model.runtime.kernels import Kernels, choose_kernels
from model.runtime.loader import load_weights
from model.runtime.plan import Plan, TowerSize
from model.runtime.runner import DecoderRunner
from model.spans import Span

if TYPE_CHECKING:
    from model.networks.vision import VisionTower

log = logging.getLogger("unmask.notices")


@dataclass
class ModelLoader:
    name: str
    checkpoint: Checkpoint
    options: EngineOptions
    device: torch.device
    report: Callable[[str], None]
    heartbeat: Callable[[], None]
    guard: Guard
    target: ModelLoader | None = None  # the model that this one drafts for
    chat_template: str | None = None
    parsed_tokenizer: ParsedTokenizer | None = None
    is_serving: bool = True  # False if the model is only being saved, so it need not fit in memory
    suits_card: bool = False  # whether to choose --quantize, as for the default model

    def __post_init__(self) -> None:
        self.family = self.checkpoint.family
        for notice in filter(None, (self.family.notice, self.checkpoint.files.notice)):
            log.warning("%s", notice)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(
                self.checkpoint.tokenizer,
                mask=self.family.mask,
                stop_tokens=self.family.stop_tokens,
                chat_template=self.chat_template,
                parsed=self.parsed_tokenizer,
            )
        except EngineError as error:
            raise LoadError(str(error)) from error

    @cached_property
    def method(self) -> Method:
        return method_of(self.family, self.tokenizer.mask_id)

    def forecast(self) -> Plan:
        """Plan by the files' headers alone, so that what cannot fit is never downloaded."""
        self.checkpoint.preview()
        return self._fit()

    @cached_property
    def plan(self) -> Plan:
        if not self.checkpoint.is_downloaded:
            self.forecast()
        self.checkpoint.open(self.report)
        return self._fit()

    def _fit(self) -> Plan:
        checkpoint = self.checkpoint
        saved = checkpoint.files.saved_format
        is_quantized = saved or checkpoint.formats
        if is_quantized and self.options.quantize not in (None, "none", saved) and not self.target:
            raise LoadError(
                f"{self.name} is quantized already, and a second rounding would only lose more. "
                "Leave out --quantize, or use the unquantized checkpoint"
            )
        wanted = self._wanted(checkpoint, self.quantize)
        if not self.target:
            taken = 0 if self.is_serving else -math.inf  # -inf lifts the memory limit
            return make_plan(self.name, wanted, self.options.dtype, taken, self._smaller_files)
        target = self.target.forecast()
        # DFlash computes with the target's embedding, head and hidden states.
        dtype = target.dtype_name if wanted.architecture.drafts else self.options.dtype
        footprint = Footprint(target)
        taken = footprint.weight_bytes + footprint.graph_bytes + footprint.logit_bytes
        return make_plan(self.name, wanted, dtype, taken)

    def _wanted(self, checkpoint: Checkpoint, quantize: str = "none") -> Plan:
        stored = checkpoint.formats
        return Plan(
            checkpoint.architecture,
            checkpoint.is_16_bit,
            self.device,
            quantize=checkpoint.files.saved_format or ("none" if stored else quantize),
            stored=stored,
            kernels=self.options.kernels,
            eager=self.options.eager,
            cache_tokens=self.options.cache_tokens,
            offload="none" if self.target else self.options.offload,
            images=self.options.images,
            tower=self._tower_size(checkpoint),
        )

    def _tower_size(self, checkpoint: Checkpoint) -> TowerSize | None:
        tower = checkpoint.tower
        if tower and not tower.is_quantized and self.options.images != "off":
            return TowerSize(tower.weights, tower.scratch_bytes)
        return None

    @cached_property
    def quantize(self) -> str:
        if self.options.quantize or not self.suits_card:
            return self.options.quantize or "none"
        format_ = format_for_card(self._wanted(self.checkpoint), self.options.dtype)
        if format_ != "none":
            log.warning(
                "no --model, and this card is too small for %s in 16 bits, so it runs with "
                "--quantize %s",
                self.name,
                format_,
            )
        return format_

    def _smaller_files(self) -> OtherFiles:
        def wanted_for(read_header: Callable[[], Checkpoint]) -> Plan:
            checkpoint = read_header()
            checkpoint.preview()
            return self._wanted(checkpoint)

        files = smaller_files(self.checkpoint)
        return {name: cache(partial(wanted_for, file)) for name, file in files.items()}

    @cached_property
    def kernels(self) -> Kernels:
        return choose_kernels(self.plan, self.guard, self.report)

    @property
    def calibration(self) -> Sequence[Span]:
        return calibration_spans(self.tokenizer, self.method) if self.plan.is_calibrated else ()

    @cached_property
    def network(self) -> Decoder:
        backend = self.kernels.backend
        architecture = self.plan.architecture
        weights = load_weights(self.checkpoint, self.plan, backend, self.report, self.calibration)
        if architecture.drafts and self.target:
            return DFlash(architecture, weights, backend, self.target.network)
        return NETWORKS[architecture.network](architecture, weights, backend)

    @cached_property
    def tower(self) -> VisionTower | None:
        if not self.plan.tower or not self.checkpoint.tower:
            return None
        self.report("loading the vision tower")
        from model.networks.vision import VisionTower  # transformers' models take seconds to import

        with closing(self.checkpoint.files):
            dtype = self.plan.tower_dtype
            return VisionTower(self.checkpoint.tower, dtype, self.device, self.heartbeat)

    def vision_info(self) -> dict[str, Any]:
        """Return the fields of `ModelInfo` that say how the model reads images, or why not."""
        if not (stored := self.checkpoint.tower):
            return {}
        if self.tower:
            vision = stored.vision
            side = vision.patch_size * vision.pooling
            tokens = vision.placeholder, vision.opener, vision.closer
            return {"vision": VisionInfo(*tokens, side=side, max_tokens=stored.max_tokens)}
        if self.options.images == "off":
            return {"no_vision_reason": "this model was loaded without its vision tower"}
        reason = "the vision tower is left out to save memory. To load it, pass --images on"
        if stored.is_quantized:
            reason = "the vision tower is left out, since a quantized one cannot be read"
        log.warning("%s", reason)
        return {"no_vision_reason": reason}

    def usable_ids(self, vocab_size: int) -> frozenset[int]:
        """Return the ids that may be sampled: those that the tokenizer knows, except the mask."""
        mask = self.tokenizer.mask_id
        if mask is not None and mask >= vocab_size:
            raise LoadError(f"the tokenizer's mask token, {mask}, is not in this model's embedding")
        known = {*self.tokenizer.ids().values(), *self.family.control_tokens}
        return frozenset(range(vocab_size)).intersection(known) - {mask}

    def runner(
        self, cache_tokens: int, usable: frozenset[int], taps: Sequence[int] = ()
    ) -> DecoderRunner:
        network = self.network
        architecture = network.architecture
        kv_cache = KVCache(architecture, cache_tokens, self.plan.dtype, self.device, taps)
        banned = sorted(set(range(architecture.vocab_size)) - usable)
        runner = DecoderRunner(
            network, kv_cache, banned, self.heartbeat, self.plan.logit_rows, self.tower
        )
        if self.plan.has_graphs and network.backend.is_capturable:
            self.report("capturing CUDA graphs")
            runner.capture_graphs(self.plan.graph_rows, graphs.capture_on_cuda)
        return runner
