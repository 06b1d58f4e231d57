"""From a resolved request to a job: the checks that need the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InvalidRequest
from engine.messages import OPEN, Job, ModelInfo, ScoreJob
from engine.parameters.fields import DEFAULT_BLOCK_LENGTH, DEFAULT_MAX_TOKENS, FIELDS
from engine.text.prompter import Candidates, Prompt

_MOST_GUIDED_ROWS = 256  # the search needs all of a block's logits at once
_PASSED_ON = [field.name for field in dataclasses.fields(Job) if field.name in FIELDS]


def make_job(key: int, params: Mapping[str, Any], prompt: Prompt, info: ModelInfo) -> Job:
    field = _prompt_field(params)
    _check_ids(field, prompt.ids, info)
    template = prompt.template.ids if prompt.template else ()
    block_length = params["block_length"] or 1
    if template:
        length, wanted = len(template), template.count(OPEN)
        block_length = min(block_length, wanted)
        _check_fit("parts", len(prompt.ids) + length, *_limit(params["cache"], info))
    else:
        length = _canvas_length(params, field, len(prompt.ids), info)
        wanted = params["max_tokens"] or DEFAULT_MAX_TOKENS
    # `steps` is for all that is wanted. On a fixed canvas this division is exact.
    steps_per_block = (params["steps"] or wanted) * block_length // wanted
    fields: dict[str, Any] = {
        name: params[name] for name in _PASSED_ON if params[name] is not None
    } | {
        "prompt": prompt.ids,
        "block_length": block_length,
        "max_tokens": min(params["max_tokens"] or length, length),
    }
    if prompt.automaton:
        _check_room(prompt.automaton.shortest, fields["max_tokens"], block_length)
    return Job(
        key=key,
        length=length,
        steps_per_block=max(1, steps_per_block),
        stop_ids=() if params["ignore_eos"] or template else info.stop_ids,
        report_steps=params["stream"] or bool(params["stop"] or info.stop_strings),
        template=template,
        automaton=prompt.automaton,
        script=prompt.script,
        **fields,
    )


def make_score_job(
    key: int, params: Mapping[str, Any], texts: Candidates, info: ModelInfo
) -> ScoreJob:
    _check_ids(_prompt_field(params), texts.prompt, info)
    for index, ids in enumerate(texts.continuations):
        _check_ids(f"continuations[{index}]", ids, info)
    longest = len(texts.prompt) + max(map(len, texts.continuations)) + len(texts.closing)
    _check_fit("continuations", longest, *_limit("none", info))
    block_length = info.defaults.get("block_length", DEFAULT_BLOCK_LENGTH)
    return ScoreJob(
        key,
        **vars(texts),
        samples=params["samples"],
        seed=params["seed"],
        block_length=block_length,
    )


def _prompt_field(params: Mapping[str, Any]) -> str:
    return "messages" if params["messages"] else "prompt"


def _check_ids(name: str, ids: Sequence[int], info: ModelInfo) -> None:
    field = name.partition("[")[0]
    if not ids:
        raise InvalidRequest(f"{name} must not be empty: it has no tokens", field)
    if max(ids) >= info.vocab_size:
        raise InvalidRequest(
            f"{name} has the token id {max(ids)}, but ids end at {info.vocab_size - 1}", field
        )


def _check_room(shortest: int, max_tokens: int, block_length: int) -> None:
    if shortest > max_tokens:
        raise InvalidRequest(
            f"max_tokens ({max_tokens}) cannot hold the shortest valid answer ({shortest})",
            "max_tokens",
        )
    if block_length > _MOST_GUIDED_ROWS:
        raise InvalidRequest(
            f"with json_schema or regex, block_length must be at most {_MOST_GUIDED_ROWS}",
            "block_length",
        )


def _check_fit(field: str, tokens: int, limit: int, limit_name: str) -> None:
    if tokens > limit:
        problem = f"{field} and the prompt take {tokens} tokens, past {limit_name} ({limit})"
        raise InvalidRequest(problem, field, "context_length_exceeded")


def _limit(cache: str | None, info: ModelInfo) -> tuple[int, str]:
    if cache != "none" and info.cache_tokens < info.context:
        return info.cache_tokens, "the server's --cache-tokens"
    return info.context, "the model's context"


def _canvas_length(
    params: Mapping[str, Any], field: str, prompt_tokens: int, info: ModelInfo
) -> int:
    limit, limit_name = _limit(params["cache"], info)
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
