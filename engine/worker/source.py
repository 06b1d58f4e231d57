"""A checkpoint on its way to being a runner: the served model's, or a drafter's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from engine.errors import EngineError
from engine.params.options import EngineOptions
from engine.text.tokenizer import Tokenizer
from model import graphs
from model.checkpoint import Checkpoint
from model.errors import LoadError
from model.loader import load_transformer
from model.plan import Plan, make_plan
from model.transformer import Transformer

log = logging.getLogger("unmask.worker")


@dataclass
class Source:
    name: str
    checkpoint: Checkpoint
    options: EngineOptions
    device: torch.device
    report: Callable[[str], None]
    heartbeat: Callable[[], None]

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
        options, checkpoint = self.options, self.checkpoint
        how = options.dtype, options.quantize, options.eager
        return make_plan(
            self.name, checkpoint.architecture, checkpoint.is_bfloat16, self.device, *how
        )

    @cached_property
    def model(self) -> Transformer:
        return load_transformer(self.checkpoint, self.plan, self.report)

    def usable_ids(self, vocab_size: int) -> frozenset[int]:
        """Not the mask, nor the rows of the head that the tokenizer has no token for."""
        mask = self.tokenizer.mask_id
        if mask is not None and mask >= vocab_size:
            raise LoadError(f"the tokenizer's mask token, {mask}, is not in this model's embedding")
        return frozenset(range(vocab_size)).intersection(self.tokenizer.ids().values()) - {mask}

    def runner_options(
        self, usable: frozenset[int], step_shapes: Mapping[int, int]
    ) -> dict[str, Any]:
        """The keywords of `DecoderRunner`."""
        shape, capture = self.checkpoint.architecture, None
        # A routed MLP asks the host which experts to run, which a graph cannot.
        if self.device.type == "cuda" and not self.options.eager and not shape.experts:
            self.report("capturing CUDA graphs")
            capture = graphs.cuda_graph_capture()
        banned = sorted(set(range(shape.vocab_size)) - usable)
        return {
            "banned": banned,
            "heartbeat": self.heartbeat,
            "capture": capture,
            "step_shapes": step_shapes,
        }

    def step_shapes(self) -> dict[int, int]:
        """The rows of a usual step. A block's first also stores the block before it."""
        block = self.family.defaults.get("block_length", graphs.MOST_ROWS)
        rows = 1 if self.family.attention == "causal" else min(graphs.MOST_ROWS, 2 * block)
        return {rows: graphs.MOST_SPANS}
