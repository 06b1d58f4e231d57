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
from api.http.protocols.inception import EditRequest, FimRequest
from api.http.protocols.llama_cpp import InfillRequest
from api.http.protocols.ollama_requests import OllamaChat, OllamaGenerate, ShowRequest
from api.http.protocols.openai_requests import ChatRequest, CompletionRequest
from api.http.protocols.responses_requests import ResponsesRequest
from api.http.protocols.tokens import DetokenizeRequest, TokenizeRequest
from api.http.routes.models import LOAD_FIELDS, UNLOAD_FIELDS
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


def _body(model: type[BaseModel], components: Schema, /, **example: Any) -> Schema:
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
_STATES = "unloaded queued loading loaded draining unloading restarting failed stopped"
_MODEL = object_of(
    id=_STRING,
    object=_STRING,
    created=_INTEGER,
    owned_by=_STRING,
    state={"enum": _STATES.split()},
    detail=_nullable(_STRING),
    requests=_INTEGER,
    unloads_in=_nullable(_NUMBER),
)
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
    **dict.fromkeys(("chat_template", "reasoning", "vision"), _nullable(_BOOLEAN)),
    defaults=_nullable({"type": "object"}),
)
_HEALTH["properties"]["models"] = array_of({"type": "object"})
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
    timings=object_of(
        queue_s=_NUMBER, first_token_s=_NUMBER, generate_s=_NUMBER, tokens_per_second=_NUMBER
    ),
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
    return {
        "post": _operation(summary, content, 400, 404, 413, 429, 500, 503, 504, requestBody=request)
    }


def _path_parameter(name: str, schema: Schema) -> list[Schema]:
    return [{"name": name, "in": "path", "required": True, "schema": schema}]


def _residency(summary: str, fields: Mapping[str, Any]) -> Schema:
    body = {
        "type": "object",
        "properties": _fields(fields, fields),
        "additionalProperties": False,
        "examples": [{"model": "demo"}],
    }
    reply = object_of(success=_BOOLEAN, model=_nullable(_STRING))
    return _generation(summary, body, reply, streams=False)


def _ollama_paths(components: Schema, question: str) -> Schema:
    def generation(summary: str, body: Schema, **content: Schema) -> Schema:
        reply = object_of(model=_STRING, done=_BOOLEAN, done_reason=_STRING, **content)
        body.pop("required", None)  # without a prompt, it loads the model
        item = _generation(summary, body, reply, streams=False)
        item["post"]["responses"]["200"]["content"]["application/x-ndjson"] = {}
        return item

    chat = [{"role": "user", "content": question}]
    models = _json(object_of(models=array_of(object_of(model=_STRING, size=_INTEGER))))
    paths = {
        "/api/chat": generation(
            "Ollama's chat",
            _body(OllamaChat, components, messages=chat, stream=False),
            message=object_of(role=_STRING, content=_STRING),
        ),
        "/api/generate": generation(
            "Ollama's completion",
            _body(OllamaGenerate, components, prompt=question, stream=False),
            response=_STRING,
        ),
        "/api/show": _generation(
            "A model's description, for Ollama's clients",
            _body(ShowRequest, components, model="demo"),
            object_of(capabilities=array_of(_STRING), model_info={"type": "object"}),
            streams=False,
        ),
        "/api/tags": {"get": _operation("The models, for Ollama's clients", models, 503)},
        "/api/ps": {"get": _operation("Those of them that are loaded", models)},
        "/api/version": {
            "get": _operation("The version of Ollama's protocol", _json(object_of(version=_STRING)))
        },
    }
    for item in paths.values():
        [operation] = item.values()
        for status in operation["responses"].keys() - {"200"}:
            operation["responses"][status]["content"] = _json(object_of(error=_STRING))
    return paths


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
    generate["anyOf"] = [*generate["anyOf"], *infill["anyOf"], object_of(suffix=_STRING)]
    score = {
        "type": "object",
        "properties": _fields(SCORE_FIELDS, SCORE_FIELDS),
        "required": ["continuations"],
        "additionalProperties": False,
        "examples": [{"prompt": "Sort: zero apple", "continuations": ["apple zero", "zero apple"]}],
    }
    components = {"Error": _ERROR}
    chat = [{"role": "user", "content": question}]
    region = "<|code_to_edit|>\n3, 4, <|cursor|>, 7\n<|/code_to_edit|>"
    llama_cpp_infill = _body(InfillRequest, components, input_prefix="3, 4, ", input_suffix=", 7")
    llama_cpp_infill["required"] = ["input_prefix"]
    completions = _generation(
        "Continue a text",
        _body(CompletionRequest, components, prompt=question),
        _completion(text=_STRING),
    )
    health = _operation("Whether the model is serving", _json(_HEALTH), 404, security=[])
    health["parameters"] = [{"name": "model", "in": "query", "schema": _STRING}]
    models = {"get": _operation("The served models", _json(object_of(data=array_of(_MODEL))), 503)}
    health["responses"]["503"] = {"description": "Why it is not", "content": _json(_HEALTH)}
    paths = {
        "/generate": _generation("Generate, with every decoding setting", generate, _REPLY),
        "/infill": _generation(
            "Fill the gaps in a text, or answer llama.cpp's request for a fill",
            {"anyOf": [infill, llama_cpp_infill], "examples": infill["examples"]},
            {"anyOf": [_REPLY, object_of("content", content=_STRING)]},
        ),
        "/v1/fim/completions": _generation(
            "Inception's fill between a prompt and a suffix",
            _body(FimRequest, components, prompt="3, 4, ", suffix=", 7"),
            _completion(text=_STRING),
        ),
        "/v1/edit/completions": _generation(
            "Inception's edit of a region, here by a fill at its cursor",
            _body(EditRequest, components, messages=[{"role": "user", "content": region}]),
            _completion(message=_MESSAGE),
            streams=False,
        ),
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
        **_ollama_paths(components, question),
        "/models/unload": _residency("Unload a model once its requests end", UNLOAD_FIELDS),
        "/models/load": _residency("Load a model, and wait for it", LOAD_FIELDS),
        "/models": models,
        "/v1/models": models,
        "/v1/models/{name}": {
            "parameters": _path_parameter("name", _STRING),
            "get": _operation("One served model", _json(_MODEL), 404, 503),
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
