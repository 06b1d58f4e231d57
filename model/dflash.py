"""DFlash: the one transformer, whose cached K/V come from a target's hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from model.architecture import Architecture
from model.errors import LoadError
from model.rope import rope_table
from model.runner import DecoderRunner
from model.transformer import Layer, Transformer

_ROWS_AT_ONCE = 2048


def require_match(drafter: Architecture, target: Architecture) -> None:
    assert drafter.drafts
    for what, ours, theirs in (
        ("layers", drafter.drafts.target_layers, target.layers),
        ("channels", drafter.width, target.width),
        ("token ids", drafter.vocab_size, target.vocab_size),
    ):
        if ours != theirs:
            raise LoadError(
                f"this DFlash drafter is for a target with {ours} {what}, but --model has "
                f"{theirs}. Use the drafter that was trained for that model"
            )


class DFlashRunner(DecoderRunner):
    def __init__(
        self, model: Transformer, target: DecoderRunner, cache_tokens: int, **options: Any
    ) -> None:
        assert model.architecture.drafts
        self.block_size, self._target = model.architecture.drafts.block_size, target
        model.embedding, model.head = target.model.embedding, target.model.head
        model.turns = rope_table(model.architecture.rope, target.model.architecture.context).to(
            target.device
        )
        super().__init__(model, cache_tokens, **options)

    @torch.inference_mode()
    def read_features(self, unread: Sequence[tuple[range, range]]) -> None:
        """For each request's (slots, positions), turn the target's hidden states into our K/V."""
        model, kv_heads = self.model, self.model.architecture.kv_heads
        pairs = [(slots[at], at) for slots, positions in unread for at in positions]
        for first in range(0, len(pairs), _ROWS_AT_ONCE):
            stores, positions = torch.tensor(
                pairs[first : first + _ROWS_AT_ONCE], device=self.device
            ).T
            mixed = model.fuse(self._target.features.read(stores))
            context = model.kernels.norm(
                mixed, model.fused_norm.weight, model.architecture.norm_eps
            )
            turns = model.turns.index_select(0, positions)
            for layer, pool in zip(model.layers, self.pool, strict=True):
                fresh = model.project(cast(Layer, layer), context, turns)[:, -2 * kv_heads :]
                pool.index_copy_(1, stores, fresh.transpose(0, 1))
            self._heartbeat()
