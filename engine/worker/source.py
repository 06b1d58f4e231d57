"""A source is a checkpoint on its way to being a runner: the served model's, or a drafter's."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from engine.errors import EngineError
from engine.params.options import EngineOptions
from engine.text.tokenizer import Tokenizer
from engine.worker.calibration import calibration_spans
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.kv_cache import KVCache
from model.networks import NETWORKS
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import graphs
from model.runtime.choices import Guard
from model.runtime.kernels import Kernels, choose_kernels
from model.runtime.loader import load_weights
from model.runtime.plan import Plan, make_plan
from model.runtime.runner import DecoderRunner
from model.spans import Span

log = logging.getLogger("unmask.notices")


@dataclass
class Source:
    name: str
    checkpoint: Checkpoint
    options: EngineOptions
    device: torch.device
    report: Callable[[str], None]
    heartbeat: Callable[[], None]
    guard: Guard
    target: Source | None = None  # the model that this one drafts for
    chat_template: str | None = None
    is_serving: bool = True  # or else it is only saved, and need not fit the memory

    def __post_init__(self) -> None:
        self.family = self.checkpoint.family
        for notice in filter(None, (self.family.notice, self.checkpoint.files.notice)):
            log.warning("%s", notice)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            tokens = self.family.mask, self.family.stop_tokens
            return Tokenizer(self.checkpoint.tokenizer, *tokens, chat_template=self.chat_template)
        except EngineError as error:
            raise LoadError(str(error)) from error

    @cached_property
    def plan(self) -> Plan:
        if self.checkpoint.files.absent:
            self._plan()  # from the config alone, so that what cannot fit is not downloaded
        self.checkpoint.open(self.report)
        return self._plan()

    def _plan(self) -> Plan:
        options, shape = self.options, self.checkpoint.architecture
        saved, stored = self.checkpoint.files.saved_format, self.checkpoint.formats
        if (saved or stored) and options.quantize not in ("none", saved) and not self.target:
            raise LoadError(
                f"{self.name} is quantized already, and a second rounding would only lose more. "
                "Leave out --quantize, or use the unquantized checkpoint"
            )
        wanted = Plan(
            shape,
            self.checkpoint.is_16_bit,
            self.device,
            quantize=saved or ("none" if stored else options.quantize),
            stored=stored,
            kernels=options.kernels,
            eager=options.eager,
            cache_tokens=options.cache_tokens,
        )
        if not self.target:
            return make_plan(self.name, wanted, options.dtype, 0 if self.is_serving else -math.inf)
        # DFlash computes with the target's embedding, head and hidden states.
        dtype = self.target.plan.dtype_name if shape.drafts else options.dtype
        target = self.target.plan
        taken = target.weight_bytes + target.graph_bytes + target.logit_bytes
        return make_plan(self.name, wanted, dtype, taken)

    @cached_property
    def kernels(self) -> Kernels:
        return choose_kernels(self.plan, self.guard, self.report)

    @property
    def calibration(self) -> Sequence[Span]:
        return calibration_spans(self.tokenizer, self.family) if self.plan.is_calibrated else ()

    @cached_property
    def network(self) -> Decoder:
        backend, shape = self.kernels.backend, self.plan.architecture
        weights = load_weights(self.checkpoint, self.plan, backend, self.report, self.calibration)
        if shape.drafts and self.target:
            return DFlash(shape, weights, backend, self.target.network)
        return NETWORKS[shape.network](shape, weights, backend)

    def usable_ids(self, vocab_size: int) -> frozenset[int]:
        """Leave out the mask, and the rows of the head that the tokenizer has no token for."""
        mask = self.tokenizer.mask_id
        if mask is not None and mask >= vocab_size:
            raise LoadError(f"the tokenizer's mask token, {mask}, is not in this model's embedding")
        return frozenset(range(vocab_size)).intersection(self.tokenizer.ids().values()) - {mask}

    def runner(
        self, cache_tokens: int, usable: frozenset[int], taps: Sequence[int] = ()
    ) -> DecoderRunner:
        network = self.network
        shape = network.architecture
        cache = KVCache(shape, cache_tokens, self.plan.dtype, self.device, taps)
        banned = sorted(set(range(shape.vocab_size)) - usable)
        runner = DecoderRunner(network, cache, banned, self.heartbeat, self.plan.logit_rows)
        if self.plan.has_graphs and network.backend.is_capturable:
            self.report("capturing CUDA graphs")
            runner.capture_graphs(graphs.ROWS[-1], graphs.capture_on_cuda)
        return runner
