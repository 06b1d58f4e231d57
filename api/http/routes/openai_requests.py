"""From the body of an OpenAI request to the engine's parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from api.http.routes.openai_structure import ForcedTools, forced_tools, response_schema
from engine import InvalidRequest, Reply, SamplingParams
from engine.params.fields import COUNT, DECODING_FIELDS, check_fields
from engine.params.kinds import BOOLEAN, OBJECT, TEXT, integer, refuse
from engine.params.prompts import GAP, MESSAGES, PROMPT

MAX_CHOICES = 64  # n times the number of prompts
DEFAULT_GAP = 16  # tokens before a suffix. A diffusion model must fill them all
SHARED_FIELDS = [*DECODING_FIELDS, "model", "stream", "request_id", "json_schema", "regex"]
OWN_FIELDS = {
    "n": integer(1, MAX_CHOICES),
    "max_completion_tokens": COUNT,
    "stream_options": OBJECT,
    "echo": BOOLEAN,
    "suffix": TEXT,
    "gap_tokens": GAP,
}
# What we cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "audio": (),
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
    tools: ForcedTools | None
    schema_field: str  # the one that an error about the schema should name

    def answer(self, reply: Reply) -> str:
        return reply.fills[0] if reply.fills else reply.text


def parse(body: dict[str, Any], *, chat: bool) -> Call:
    body = {name: value for name, value in body.items() if value is not None}
    _refuse_unsupported(body)
    own = {name: kind.check(name, body[name]) for name, kind in OWN_FIELDS.items() if name in body}
    fields = check_fields(
        _in_our_terms({name: body[name] for name in SHARED_FIELDS if name in body})
    )
    fields["max_tokens"] = own.get("max_completion_tokens", fields.get("max_tokens"))
    request_id = fields.pop("request_id", None)
    tools, stream = forced_tools(body) if chat else None, fields.get("stream", False)
    schemas = {
        "tools": tools and tools.schema,
        "response_format": response_schema(body),
        "json_schema": fields.pop("json_schema", None),
    }
    schema_field = next((name for name in schemas if schemas[name] is not None), "json_schema")
    if schema_field != "json_schema" and schemas["json_schema"] is not None:
        raise InvalidRequest(f"give {schema_field} or json_schema, not both", "json_schema")
    base = SamplingParams(
        **fields, json_schema=schemas[schema_field], open_ended=True, stream_mode="block_append"
    )

    wanted = "messages" if chat else "prompt"
    if wanted not in body:
        raise InvalidRequest(f"{wanted} is required", wanted)
    if tools:  # a call is sent whole, when it is complete
        messages = tools.explained(MESSAGES.check("messages", body["messages"]))
        prompts = [replace(base, messages=messages, stream=False)]
    elif chat:
        prompts = [replace(base, messages=body["messages"])]
    elif own.get("suffix"):
        prompts = _before_suffix(base, body["prompt"], own)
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
        stream=stream,
        include_usage=include_usage is not None
        and BOOLEAN.check("stream_options.include_usage", include_usage),
        echo=echo,
        request_id=request_id,
        tools=tools,
        schema_field=schema_field,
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


def _before_suffix(base: SamplingParams, prompt: Any, own: dict[str, Any]) -> list[SamplingParams]:
    texts = [""] if prompt == "" else _prompts(prompt)
    if own.get("echo") or not all(isinstance(text, str) for text in texts):
        raise InvalidRequest("suffix needs a prompt of text, and no echo", "suffix")
    size = own.get("gap_tokens", DEFAULT_GAP)
    gap = {"tokens": min(size, base.max_tokens or size)}
    whole = replace(base, max_tokens=None, open_ended=False, stream=False)
    return [replace(whole, parts=[text, gap, own["suffix"]]) for text in texts]


def _nth(params: SamplingParams, index: int) -> SamplingParams:
    """The choices of one prompt differ, yet a seed fixes them all."""
    return params if params.seed is None else replace(params, seed=(params.seed + index) % 2**63)
