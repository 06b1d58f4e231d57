"""Admission turns a resolved request into a job, after the checks that need the model."""

from __future__ import annotations

from collections.abc import Sequence

from engine.canvas import OPEN
from engine.errors import InvalidRequest
from engine.messages import Job, ModelInfo, ScoreJob
from engine.params.fields import (
    DEFAULT_BLOCK_LENGTH,
    DEFAULT_MAX_TOKENS,
    Decoding,
    Masking,
    SamplingParams,
    ScoreParams,
)
from engine.text.prompter import Candidates, Prompt


def make_job(
    key: int, params: SamplingParams, decoding: Decoding, prompt: Prompt, info: ModelInfo
) -> Job:
    field = _prompt_field(params)
    _check_text(field, prompt.ids, info)
    check_ids("logit_bias", list(map(int, decoding.logit_bias or ())), info)
    check_ids("stop_token_ids", decoding.stop_token_ids, info)
    gaps = prompt.fill.gap if prompt.fill else prompt.template
    template = gaps.ids if gaps else ()
    block_length = decoding.block_length or 1
    limit, limit_name = length_limit(decoding.cache, info, decoding.sequences)
    if prompt.constraint:
        limit -= prompt.constraint.empty_thought_tokens
    limit -= limit % info.method.block_unit
    room = limit - len(prompt.ids)
    if template:
        length = len(template)
        wanted = template.count(OPEN)
        block_length = min(block_length, wanted)
        _check_fit(
            "gap_tokens" if prompt.fill else "parts", len(prompt.ids) + length, limit, limit_name
        )
    else:
        wanted = decoding.max_tokens or DEFAULT_MAX_TOKENS
        length = room if params.open_ended else wanted
        fixed_length = None if params.open_ended else wanted
        _check_canvas(field, len(prompt.ids), fixed_length, limit, limit_name)
    max_tokens = min(decoding.max_tokens or length, length)
    if decoding.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is above max_tokens ({max_tokens})", "min_tokens")
    if prompt.constraint:
        _check_shortest_fits(len(prompt.constraint.shortest), max_tokens)
        thought_tokens = prompt.constraint.empty_thought_tokens  # not counted against max_tokens
        max_tokens += thought_tokens
        length += thought_tokens
        room += thought_tokens
    can_end_in_parent = decoding.stop or info.stop_strings or prompt.fill
    return Job(
        key=key,
        prompt=prompt.ids,
        decoding=decoding,
        max_tokens=max_tokens,
        length=length,
        room=room,
        block_length=block_length,
        steps_per_block=decoding.steps_per_block(block_length, wanted),
        stop_ids=() if prompt.template else stop_ids(decoding, prompt, info),
        report_steps=bool(params.stream or params.trajectory or can_end_in_parent),
        token_details=bool(params.token_details),
        trajectory=bool(params.trajectory),
        vocab_size=info.vocab_size,
        template=template,
        unsized=gaps.unsized if gaps else (),
        fits_cache=len(prompt.ids) + length <= info.cache_tokens,
        top_logprobs=params.top_logprobs,
        constraint=prompt.constraint,
        script=prompt.script,
        prediction=tuple(token for token in prompt.prediction if token < info.vocab_size),
        pictures=prompt.pictures,
    )


def stop_ids(decoding: Decoding, prompt: Prompt, info: ModelInfo) -> tuple[int, ...]:
    eos_ids = () if decoding.ignore_eos else info.stop_ids
    return tuple(dict.fromkeys([*eos_ids, *decoding.stop_token_ids, *prompt.stop_ids]))


def make_score_job(
    key: int, params: ScoreParams, masking: Masking, candidates: Candidates, info: ModelInfo
) -> ScoreJob:
    _check_text(_prompt_field(params), candidates.prompt, info)
    for index, ids in enumerate(candidates.continuations):
        _check_text(f"continuations[{index}]", ids, info)
    longest = (
        len(candidates.prompt) + max(map(len, candidates.continuations)) + len(candidates.closing)
    )
    limit, limit_name = length_limit("none", info)
    _check_fit("continuations", longest, limit, limit_name)
    block_length = info.defaults.get("block_length", DEFAULT_BLOCK_LENGTH)
    return ScoreJob(
        key=key,
        prompt=candidates.prompt,
        continuations=candidates.continuations,
        closing=candidates.closing,
        samples=masking.samples,
        seed=masking.seed,
        block_length=block_length,
        cfg_scale=params.cfg_scale,
    )


def _prompt_field(params: SamplingParams | ScoreParams) -> str:
    return "messages" if params.messages else "prompt"


def _check_text(name: str, ids: Sequence[int], info: ModelInfo) -> None:
    if not ids:
        raise InvalidRequest(f"{name} must not be empty: it has no tokens", name.partition("[")[0])
    check_ids(name, ids, info)


def check_ids(name: str, ids: Sequence[int], info: ModelInfo) -> None:
    if ids and max(ids) >= info.vocab_size:
        problem = f"{name} has the token id {max(ids)}, but ids end at {info.vocab_size - 1}"
        raise InvalidRequest(problem, name.partition("[")[0])


def _check_shortest_fits(shortest: int, max_tokens: int) -> None:
    if shortest > max_tokens:
        raise InvalidRequest(
            f"max_tokens ({max_tokens}) cannot hold the shortest valid answer ({shortest})",
            "max_tokens",
        )


def _check_fit(field: str, tokens: int, limit: int, limit_name: str) -> None:
    if tokens > limit:
        problem = f"{field} and the prompt take {tokens} tokens, past {limit_name} ({limit})"
        raise InvalidRequest(problem, field, "context_length_exceeded")


def length_limit(cache: str | None, info: ModelInfo, sequences: int = 1) -> tuple[int, str]:
    """Return the maximum sequence length, and the name of that limit for error messages."""
    if cache != "none" and (share := info.cache_tokens // sequences) < info.context:
        limit_name = "the server's --cache-tokens"
        if sequences > 1:
            limit_name += ", halved for cfg_scale"
        return share, limit_name
    return info.context, "the model's context"


def _check_canvas(
    field: str, prompt_tokens: int, max_tokens: int | None, limit: int, limit_name: str
) -> None:
    """Reject a canvas that does not fit. `max_tokens` is None for an open-ended request."""
    room = limit - prompt_tokens
    if room >= (max_tokens or 1):
        return
    if max_tokens is None:
        problem = f"{field} ({prompt_tokens} tokens) leaves no room in {limit_name} ({limit})"
    else:
        problem = (
            f"{field} ({prompt_tokens} tokens) plus max_tokens ({max_tokens}) is "
            f"{prompt_tokens + max_tokens}, which is past {limit_name} ({limit})"
        )
    raise InvalidRequest(problem, "max_tokens" if room > 0 else field, "context_length_exceeded")
