"""A source is a checkpoint on its way to being a runner: the served model's, or a drafter's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from engine.errors import EngineError
from engine.params.options import EngineOptions
from engine.text.tokenizer import Tokenizer
from engine.worker.calibration import calibration_spans
from model.batch import STEP_ROWS
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.kv_cache import KVCache
from model.networks import NETWORKS
from model.networks.decoder import Decoder
from model.networks.dflash import DFlash
from model.runtime import graphs
from model.runtime.kernels import Guard, Kernels, choose_kernels
from model.runtime.loader import load_weights
from model.runtime.plan import Plan, make_plan
from model.runtime.runner import DecoderRunner

log = logging.getLogger("unmask.worker")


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

    def __post_init__(self) -> None:
        self.family = self.checkpoint.family
        if self.family.notice:
            log.warning("%s", self.family.notice)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self.checkpoint.folder, self.family.mask, self.family.stop_tokens)
        except EngineError as error:
            raise LoadError(str(error)) from error

    @cached_property
    def plan(self) -> Plan:
        options, shape = self.options, self.checkpoint.architecture
        wanted = Plan(
            shape,
            self.checkpoint.is_16_bit,
            self.device,
            quantize=options.quantize,
            kernels=options.kernels,
            eager=options.eager,
            cache_tokens=options.cache_tokens,
        )
        if not self.target:
            return make_plan(self.name, wanted, options.dtype)
        # DFlash computes with the target's embedding, head and hidden states.
        dtype = self.target.plan.dtype_name if shape.drafts else options.dtype
        taken = self.target.plan.weight_bytes + self.target.plan.graph_bytes
        return make_plan(self.name, wanted, dtype, taken)

    @cached_property
    def kernels(self) -> Kernels:
        if self.plan.is_triton:
            self.report("compiling and checking kernels")
        return choose_kernels(self.plan, self.guard)

    @cached_property
    def network(self) -> Decoder:
        backend, shape = self.kernels.backend, self.checkpoint.architecture
        self.checkpoint.download(self.report)
        spans = calibration_spans(self.tokenizer, self.family) if self.plan.is_calibrated else ()
        weights = load_weights(self.checkpoint, self.plan, backend, self.report, spans)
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
        self,
        cache_tokens: int,
        usable: frozenset[int],
        draft_shapes: Mapping[int, int] | None = None,
        taps: Sequence[int] = (),
    ) -> DecoderRunner:
        """`draft_shapes` has the most spans for each number of rows that verifies a draft."""
        network, shape = self.network, self.network.architecture
        cache = KVCache(shape, cache_tokens, self.plan.dtype, self.device, taps)
        banned = sorted(set(range(shape.vocab_size)) - usable)
        runner = DecoderRunner(network, cache, banned, self.heartbeat)
        is_capturable = not shape.experts or network.backend.can_capture_experts
        if is_capturable and (limits := self.plan.graph_limits):
            self.report("capturing CUDA graphs")
            shapes = {rows: n for rows, n in (draft_shapes or {}).items() if rows <= STEP_ROWS}
            shapes |= dict.fromkeys(self._step_rows(), graphs.SPAN_COUNTS[-1])
            runner.capture_graphs(shapes, limits, graphs.capture_on_cuda)
        return runner

    def _step_rows(self) -> list[int]:
        """Give the rows of the spans that usual steps are made of."""
        family, block = self.family, self.family.defaults.get("block_length", STEP_ROWS)
        if drafts := self.checkpoint.architecture.drafts:
            return [drafts.block_size]
        if family.method == "causal":
            return [1, family.draft_block] if self.options.draft == "self" else [1]
        if family.method == "renoising":
            return [block]
        # A block's first step also stores the block before it.
        return [min(STEP_ROWS, 2 * block)]
