"""Builds the OpenAPI document from the engine's field table and the protocols' pydantic models."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any, get_type_hints

from pydantic import BaseModel, TypeAdapter

from api.http.protocols.adapter import GenerationRequest
from api.http.protocols.anthropic import CountRequest, MessagesRequest
from api.http.protocols.openai_requests import ChatRequest, CompletionRequest
from api.http.protocols.responses_requests import ResponsesRequest
from api.http.protocols.tokens import DetokenizeRequest, TokenizeRequest
from engine import Reply, Score, Scores
from engine.messages import Round
from engine.params.fields import ALIASES, DECODING_FIELDS, FIELDS, REQUEST_ID, SCORE_FIELDS
from engine.params.kinds import array_of, object_of

Schema = dict[str, Any]

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_NUMBER = {"type": "number"}
_BOOLEAN = {"type": "boolean"}


def _nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _fields(names: Iterable[str], table: Mapping[str, Any] = FIELDS) -> dict[str, Schema]:
    return {
        name: _nullable(table[name]["kind"].schema) | {"description": table[name]["about"]}
        for name in names
    }


def _completion(**content: Schema) -> Schema:
    choice = object_of(
        index=_INTEGER, finish_reason={"enum": ["stop", "length", "tool_calls"]}, **content
    )
    return object_of(
        id=_STRING,
        object=_STRING,
        created=_INTEGER,
        model=_STRING,
        choices=array_of(choice),
        usage=_USAGE,
    )


def _dataclass(declared: type, **overrides: Schema) -> Schema:
    """Return a dataclass's schema from its annotations, with `overrides` for some fields."""
    hints = get_type_hints(declared)
    names = [field.name for field in dataclasses.fields(declared)]
    schemas = {
        name: overrides.get(name) or TypeAdapter(hints[name]).json_schema() for name in names
    }
    return object_of(**schemas)


def _body(model: type[BaseModel], components: Schema, **example: Any) -> Schema:
    """Return a request model's schema, and add its nested models to `components`."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    components |= schema.pop("$defs", {})
    if issubclass(model, GenerationRequest):
        for alias, name in ALIASES.items():
            schema["properties"][alias] = _fields([name])[name] | {"description": f"As {name}."}
    return schema | {"examples": [example]}


_USAGE = object_of(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER)
_ERROR = object_of(
    error=object_of(message=_STRING, type=_STRING, param=_nullable(_STRING), code=_STRING)
)
_MODEL = object_of(id=_STRING, object=_STRING, created=_INTEGER, owned_by=_STRING)
_STATUSES = "waiting running completed cancelled failed prefill drafting verifying"
_STATUS = object_of(id=_STRING, status={"enum": _STATUSES.split()}, nfe=_INTEGER)
_HEALTH = object_of(
    status={"enum": ["ok", "loading", "restarting", "failed", "stopped"]},
    model_loaded={"type": "boolean"},
    version=_STRING,
    **dict.fromkeys(
        ("model", "family", "fingerprint", "device", "dtype", "kernels", "draft", "attention"),
        _nullable(_STRING),
    ),
    **dict.fromkeys(
        ("threads", "context_length", "cache_tokens", "worker_pid"), _nullable(_INTEGER)
    ),
    **dict.fromkeys(("chat_template", "reasoning"), _nullable(_BOOLEAN)),
    defaults=_nullable({"type": "object"}),
)
_HEALTH["properties"]["rules"] = _nullable({"type": "object"})
_HEALTH["properties"]["memory"] = _nullable(object_of(weights_bytes=_INTEGER, cache_bytes=_INTEGER))
_HEALTH["properties"]["offload"] = _nullable(
    object_of(experts_on_gpu=_INTEGER, experts_on_host=_INTEGER, host_bytes=_INTEGER)
)
_HEALTH["properties"]["kernel_choices"] = _nullable(
    {"type": "array", "items": object_of(operation=_STRING, kernel=_STRING, reason=_STRING)}
)
_TOKEN = object_of(text=_nullable(_STRING), confidence=_nullable(_NUMBER), step=_nullable(_INTEGER))
_ROUNDS = dict.fromkeys(("rounds", *Round._fields), _NUMBER)
_REPLY = _dataclass(
    Reply,
    finish_reason={"enum": ["stop", "length", "abort"]},
    usage=_USAGE,
    timings=object_of(queue_s=_NUMBER, generate_s=_NUMBER, tokens_per_second=_NUMBER),
    params=object_of(**_fields(DECODING_FIELDS)),
    tokens=_nullable(array_of(_TOKEN)),
    speculation=_nullable(object_of(**_ROUNDS, accepted_lengths=array_of(_INTEGER))),
)
_SCORES = _dataclass(Scores, scores=array_of(_dataclass(Score)), usage=_USAGE)
_MESSAGE = object_of(role=_STRING, content=_nullable(_STRING))
_MESSAGE["properties"]["tool_calls"] = array_of(
    object_of(id=_STRING, type=_STRING, function=object_of(name=_STRING, arguments=_STRING))
)
_MESSAGE["properties"] |= dict.fromkeys(("reasoning_content", "reasoning"), _STRING)
_RESPONSE = object_of(
    id=_STRING,
    status={"enum": ["completed", "incomplete"]},
    output=array_of(object_of(id=_STRING, type=_STRING)),
    usage=object_of(input_tokens=_INTEGER, output_tokens=_INTEGER, total_tokens=_INTEGER),
)
_DELETED = object_of(id=_STRING, object=_STRING, deleted=_BOOLEAN)
_ANTHROPIC_MESSAGE = object_of(
    id=_STRING,
    content=array_of(object_of(type={"enum": ["thinking", "text", "tool_use"]})),
    stop_reason={"enum": ["end_turn", "max_tokens", "stop_sequence", "tool_use"]},
    usage=object_of(input_tokens=_INTEGER, output_tokens=_INTEGER),
)
_TOKENS = object_of(
    count=_INTEGER,
    max_model_len=_nullable(_INTEGER),
    tokens=array_of(_INTEGER),
    token_strs=_nullable(array_of(_STRING)),
)


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, content: Schema, *errors: int, **extra: Any) -> Schema:
    responses = {"200": {"description": "OK", "content": content}}
    for status in sorted((*errors, 401, 403)):
        error = _json({"$ref": "#/components/schemas/Error"})
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": error}
    return {"summary": summary, "responses": responses, **extra}


def _generation(summary: str, body: Schema, reply: Schema, streams: bool = True) -> Schema:
    content: Schema = _json(reply) | ({"text/event-stream": {}} if streams else {})
    request = {"required": True, "content": _json(body)}
    return {"post": _operation(summary, content, 400, 413, 429, 500, 503, 504, requestBody=request)}


def _path_parameter(name: str, schema: Schema) -> list[Schema]:
    return [{"name": name, "in": "path", "required": True, "schema": schema}]


@functools.cache
def document() -> Schema:
    question = "Count from 3 to 20."
    prompt = FIELDS["prompt"]["kind"].schema
    messages = FIELDS["messages"]["kind"].schema
    generate: Schema = {
        "type": "object",
        "properties": _fields(FIELDS),
        "additionalProperties": False,
        "anyOf": [object_of(prompt=prompt), object_of(messages=messages)],
        "examples": [{"prompt": question}],
    }
    infill = generate | {
        "anyOf": [object_of(parts=FIELDS["parts"]["kind"].schema)],
        "examples": [{"parts": ["The capital of ", {"tokens": 1}, " is Paris."]}],
    }
    generate["anyOf"] = [*generate["anyOf"], *infill["anyOf"]]
    score = {
        "type": "object",
        "properties": _fields(SCORE_FIELDS, SCORE_FIELDS),
        "required": ["continuations"],
        "additionalProperties": False,
        "examples": [{"prompt": "Sort: zero apple", "continuations": ["apple zero", "zero apple"]}],
    }
    components = {"Error": _ERROR}
    chat = [{"role": "user", "content": question}]
    completions = _generation(
        "Continue a text",
        _body(CompletionRequest, components, prompt=question),
        _completion(text=_STRING),
    )
    health = _operation("Whether the model is serving", _json(_HEALTH), security=[])
    health["responses"]["503"] = {"description": "Why it is not", "content": _json(_HEALTH)}
    paths = {
        "/generate": _generation("Generate, with every decoding setting", generate, _REPLY),
        "/infill": _generation("Fill the gaps in a text", infill, _REPLY),
        "/score": _generation("The log-likelihood of continuations", score, _SCORES, streams=False),
        "/v1/chat/completions": _generation(
            "Answer a chat",
            _body(ChatRequest, components, messages=chat),
            _completion(message=_MESSAGE),
        ),
        "/v1/responses": _generation(
            "OpenAI's Responses API", _body(ResponsesRequest, components, input=question), _RESPONSE
        ),
        "/v1/responses/{response_id}": {
            "parameters": _path_parameter("response_id", _STRING),
            "get": _operation("A stored response", _json(_RESPONSE), 404),
            "delete": _operation("Forget a stored response", _json(_DELETED), 404),
        },
        "/v1/messages": _generation(
            "Anthropic's Messages API",
            _body(MessagesRequest, components, messages=chat, max_tokens=64),
            _ANTHROPIC_MESSAGE,
        ),
        "/v1/messages/count_tokens": _generation(
            "The length of such a request's prompt",
            _body(CountRequest, components, messages=chat),
            object_of(input_tokens=_INTEGER),
            streams=False,
        ),
        "/tokenize": _generation(
            "A text or a chat as token ids",
            _body(TokenizeRequest, components, prompt=question),
            _TOKENS,
            streams=False,
        ),
        "/detokenize": _generation(
            "Token ids as text",
            _body(DetokenizeRequest, components, tokens=[23, 24]),
            object_of(prompt=_STRING),
            streams=False,
        ),
        "/v1/completions": completions,
        "/completions": completions,
        "/v1/models": {
            "get": _operation("The served model", _json(object_of(data=array_of(_MODEL))), 503)
        },
        "/v1/models/{name}": {
            "parameters": _path_parameter("name", _STRING),
            "get": _operation("The served model, by any name", _json(_MODEL), 404, 503),
        },
        "/requests/{request_id}": {
            "parameters": _path_parameter("request_id", REQUEST_ID.schema),
            "get": _operation("A request's status", _json(_STATUS), 404),
            "delete": _operation("Abort a request", _json(_STATUS), 404),
        },
        "/health": {"get": health},
        "/metrics": {"get": _operation("Prometheus metrics", {"text/plain": {}})},
        "/openapi.json": {"get": _operation("This document", _json({"type": "object"}))},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "unmask", "version": "1"},
        "paths": paths,
        "security": [{}, {"apiKey": []}, {"anthropicKey": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "apiKey": {"type": "http", "scheme": "bearer"},
                "anthropicKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
