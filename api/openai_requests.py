"""From the body of an OpenAI request to the engine's parameters."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

from engine import InvalidRequest, SamplingParams
from engine.kinds import BOOLEAN, OBJECT, integer, refuse
from engine.params import COUNT, DECODING_FIELDS, check_fields
from engine.prompts import PROMPT

log = logging.getLogger("unmask.api")

MAX_CHOICES = 64  # n times the number of prompts
SHARED_FIELDS = [*DECODING_FIELDS, "model", "stream", "request_id"]
OWN_FIELDS = {
    "n": integer(1, MAX_CHOICES),
    "max_completion_tokens": COUNT,
    "stream_options": OBJECT,
    "echo": BOOLEAN,
}
# What we cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "response_format": ({"type": "text"}, {}),
    "modalities": (["text"],),
    "audio": (),
    "suffix": ("",),
    "best_of": (1,),
}


@dataclass(frozen=True)
class Call:
    choices: list[SamplingParams]  # n for the first prompt, then n for the next
    n: int
    stream: bool
    include_usage: bool
    echo: bool
    request_id: str | None


def parse(body: dict[str, Any], *, chat: bool) -> Call:
    body = {name: value for name, value in body.items() if value is not None}
    _refuse_unsupported(body)
    own = {name: kind.check(name, body[name]) for name, kind in OWN_FIELDS.items() if name in body}
    fields = check_fields(
        _in_our_terms({name: body[name] for name in SHARED_FIELDS if name in body})
    )
    fields["max_tokens"] = own.get("max_completion_tokens", fields.get("max_tokens"))
    request_id = fields.pop("request_id", None)
    base = SamplingParams(**fields, open_ended=True, stream_mode="block_append")

    wanted = "messages" if chat else "prompt"
    if wanted not in body:
        raise InvalidRequest(f"{wanted} is required", wanted)
    if chat:
        prompts = [replace(base, messages=body["messages"])]
    else:
        prompts = [replace(base, prompt=prompt, raw=True) for prompt in _prompts(body["prompt"])]
    n, echo = own.get("n", 1), own.get("echo", False) and not chat
    if n * len(prompts) > MAX_CHOICES:
        raise InvalidRequest(f"n times the number of prompts must be at most {MAX_CHOICES}", "n")
    if echo and not all(isinstance(params.prompt, str) for params in prompts):
        raise InvalidRequest("echo needs a prompt of text, not of token ids", "echo")

    include_usage = own.get("stream_options", {}).get("include_usage")
    return Call(
        choices=[_nth(params, index) for params in prompts for index in range(n)],
        n=n,
        stream=bool(base.stream),
        include_usage=include_usage is not None
        and BOOLEAN.check("stream_options.include_usage", include_usage),
        echo=echo,
        request_id=request_id,
    )


def _refuse_unsupported(body: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        # By type too: on /v1/completions, `logprobs: 0` asks for them and `false` does not.
        if name in body and not any(
            body[name] == v and type(body[name]) is type(v) for v in neutral
        ):
            raise InvalidRequest(
                f"this value of {name} is not supported; leave {name} out",
                name,
                "unsupported_value",
            )
    if body.get("tools") or body.get("functions"):
        _warn_of_tools()


@functools.cache
def _warn_of_tools() -> None:
    log.warning("a client offers tools. They are not called, and its requests get text answers")


def _in_our_terms(fields: dict[str, Any]) -> dict[str, Any]:
    """Values that OpenAI's clients send, and that /generate refuses."""
    if type(seed := fields.get("seed")) is int and -(2**63) <= seed < 0:
        fields["seed"] = seed % 2**63
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    stop = fields.get("stop")
    if isinstance(stop, str | list):
        fields["stop"] = [
            each for each in ([stop] if isinstance(stop, str) else stop) if each != ""
        ]
    return fields


def _prompts(value: Any) -> list[Any]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > MAX_CHOICES:
            refuse("prompt", f"at most {MAX_CHOICES} prompts", len(value))
        return [PROMPT.check("prompt", prompt) for prompt in value]
    return [PROMPT.check("prompt", value)]


def _nth(params: SamplingParams, index: int) -> SamplingParams:
    """The choices of one prompt differ, yet a seed fixes them all."""
    return params if params.seed is None else replace(params, seed=(params.seed + index) % 2**63)
