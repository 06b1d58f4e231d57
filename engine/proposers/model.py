"""A model as a proposer. Each proposal is a request to its engine, so proposals share passes."""

from __future__ import annotations

from dataclasses import replace

from engine.frontend.llm_engine import LLMEngine
from engine.params.fields import SamplingParams
from engine.proposers.base import BlockProposal, Proposer


class ModelProposer(Proposer):
    def __init__(self, engine: LLMEngine) -> None:
        self._engine, self._info = engine, engine.model_info
        super().__init__(self._info.weight_bytes)
        self.vocabulary = self._info.vocabulary

    def _propose(self, prefix: list[int], size: int, steps: int) -> BlockProposal:
        info = self._info
        if len(prefix) + size > info.context:
            raise ValueError(
                f"{len(prefix)} committed tokens and a block of {size} are past the model's "
                f"context ({info.context})"
            )
        if max(prefix) >= info.vocab_size:
            raise ValueError(f"{max(prefix)} is no token id: they end at {info.vocab_size - 1}")
        stand_in = info.stop_ids[0] if info.stop_ids else 0
        prefix = [stand_in if token == info.mask_id else token for token in prefix]
        params = SamplingParams(prompt=prefix, max_tokens=size, temperature=0, ignore_eos=True)
        if info.attention == "full":
            params = replace(params, block_length=size, steps=min(steps, size))
        elif info.attention == "block":  # whose blocks stay those that it was trained with
            params = replace(params, open_ended=True, steps=min(steps, size))
        reply = self._engine.submit_request(None, params).result()
        if len(reply.token_ids) != size:
            raise ValueError(
                f"the prefix and the block are past --cache-tokens ({info.cache_tokens})"
            )
        rows = len(prefix) - reply.cached_tokens + (1 if info.attention == "causal" else size)
        diffusion_steps = 0 if info.attention == "causal" else reply.nfe
        return BlockProposal(reply.token_ids, diffusion_steps, reply.nfe, rows * info.row_bytes)
