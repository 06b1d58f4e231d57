"""From a resolved request to a job: the checks that need the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from engine.errors import InvalidRequest
from engine.messages import Job, ModelInfo
from engine.params import DECODING_FIELDS, DEFAULT_MAX_TOKENS
from engine.tokenizer import Prompt

_PASSED_ON = [field.name for field in dataclasses.fields(Job) if field.name in DECODING_FIELDS]


def make_job(key: int, params: Mapping[str, Any], prompt: Prompt, info: ModelInfo) -> Job:
    field = "messages" if params["messages"] else "prompt"
    if not prompt.ids:
        raise InvalidRequest(f"{field} must not be empty: it has no tokens", field)
    if max(prompt.ids) >= info.vocab_size:
        raise InvalidRequest(
            f"{field} has the token id {max(prompt.ids)}, but ids end at {info.vocab_size - 1}",
            field,
        )
    length = _canvas_length(params, field, len(prompt.ids), info)
    # `steps` is for max_tokens tokens. Only in an open-ended request can this division be inexact.
    max_tokens, block_length = (
        params["max_tokens"] or DEFAULT_MAX_TOKENS,
        params["block_length"] or 1,
    )
    steps_per_block = (params["steps"] or max_tokens) * block_length // max_tokens
    decoding = {name: params[name] for name in _PASSED_ON if params[name] is not None}
    decoding["block_length"] = block_length
    decoding["max_tokens"] = min(params["max_tokens"] or length, length)
    return Job(
        key=key,
        prompt=prompt.ids,
        length=length,
        steps_per_block=max(1, steps_per_block),
        stop_ids=() if params["ignore_eos"] else info.stop_ids,
        report_steps=params["stream"] or bool(params["stop"] or info.stop_strings),
        script=prompt.script,
        **decoding,
    )


def _canvas_length(
    params: Mapping[str, Any], field: str, prompt_tokens: int, info: ModelInfo
) -> int:
    limit, limit_name = info.context, "the model's context"
    if params["cache"] != "none" and info.cache_tokens < limit:
        limit, limit_name = info.cache_tokens, "the server's --cache-tokens"
    room = limit - prompt_tokens
    if params["open_ended"]:
        if room > 0:
            return room
        problem = f"{field} ({prompt_tokens} tokens) leaves no room in {limit_name} ({limit})"
    else:
        if room >= params["max_tokens"]:
            # A block-causal model decodes its last block whole, and has no canvas beyond it.
            return room if info.attention == "block" else params["max_tokens"]
        problem = (
            f"{field} ({prompt_tokens} tokens) plus max_tokens ({params['max_tokens']}) is "
            f"{prompt_tokens + params['max_tokens']}, which is past {limit_name} ({limit})"
        )
    raise InvalidRequest(problem, "max_tokens" if room > 0 else field, "context_length_exceeded")
