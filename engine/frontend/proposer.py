"""Use an engine as a proposer for other servers. Each draft is a request, so drafts batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from engine.frontend.llm_engine import LLMEngine
from engine.params.fields import SamplingParams
from engine.params.resolution import unused_fields
from engine.proposers.base import Draft, DraftRequest, Proposer
from engine.text.tokenizer import Tokenizer


class EngineProposer(Proposer):
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        info = engine.model_info
        self._info = info
        assert info.tokenizer
        tokenizer = Tokenizer(info.tokenizer, info.mask_id, info.stop_ids)
        self.vocabulary = tokenizer.fingerprint()

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [self._draft(request.tokens, request.length, request.steps) for request in requests]

    def _draft(self, prefix: list[int], size: int, steps: int) -> Draft:
        info = self._info
        if len(prefix) + size > info.context:
            raise ValueError(
                f"{len(prefix)} committed tokens and a block of {size} are past the model's "
                f"context ({info.context})"
            )
        if max(prefix) >= info.vocab_size:
            raise ValueError(f"{max(prefix)} is no token id: they end at {info.vocab_size - 1}")
        mask_replacement = info.stop_ids[0] if info.stop_ids else 0
        prefix = [mask_replacement if token == info.mask_id else token for token in prefix]
        params = SamplingParams(prompt=prefix, max_tokens=size, temperature=0, ignore_eos=True)
        if info.attention == "full":
            params = replace(params, block_length=size, steps=min(steps, size))
        elif "steps" not in unused_fields(info):  # keep the block length that it was trained with
            params = replace(params, open_ended=True, steps=min(steps, size))
        reply = self._engine.submit_request(None, params).result()
        if len(reply.token_ids) != size:
            raise ValueError(
                f"the prefix and the block are past --cache-tokens ({info.cache_tokens})"
            )
        rows = len(prefix) - reply.cached_tokens + (1 if info.attention == "causal" else size)
        return Draft(
            reply.token_ids,
            diffusion_steps=0 if info.attention == "causal" else reply.nfe,
            forward_passes=reply.nfe,
            peak_activation_bytes=rows * info.row_bytes,
        )
