"""Validate chat messages and tools, and normalize them to the form that chat templates expect."""

from __future__ import annotations

import json
from typing import Any

from engine.errors import InvalidRequest
from engine.params.content import (
    CONTENT_SCHEMA,
    IMAGES,
    content_of,
    history_text,
    images_before,
    newest_turn,
)
from engine.params.kinds import (
    JSON_OBJECT,
    TEXT,
    Kind,
    choice,
    encode_json_object,
    entries,
    object_of,
    refuse,
    text,
)

Json = dict[str, Any]

MAX_TOOLS = 256
_ROLE = choice("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
NAME = text(1, 128)
# These are arguments of `apply_chat_template` itself, and not variables of a template.
_RESERVED = """
    self conversation conversations messages tools chat_template add_generation_prompt
    continue_final_message tokenize padding truncation max_length return_tensors return_dict
    return_assistant_tokens_mask tokenizer_kwargs
""".split()


def _field(name: str) -> str:
    return name.partition("[")[0].partition(".")[0]


def _check_messages(name: str, value: Any) -> tuple[Json, ...]:
    listed = entries(name, value, "message", least=1)
    newest = newest_turn(message for _, message in listed)
    return tuple(
        _check_message(path, message, is_newest=index >= newest)
        for index, (path, message) in enumerate(listed)
    )


def _check_message(name: str, raw: Json, is_newest: bool) -> Json:
    """Validate and normalize one message.

    Clients replay their history and cannot edit it, so only the newest turn's user and system
    messages are validated strictly.
    """
    role = _ROLE.check(f"{name}.role", _ROLE_ALIASES.get(str(raw.get("role")), raw.get("role")))
    is_new = is_newest and role in ("user", "system")
    content = raw.get("content")
    if content is None and not is_new:  # e.g. a message with only tool calls
        content = raw.get("refusal") or ""
    content = content_of(f"{name}.content", role, content, is_new)
    if images := raw.get("images"):  # as Ollama lists them
        content = images_before(content, IMAGES.check(f"{name}.images", images), is_new)
        content = content_of(f"{name}.images", role, content, is_new)
    message: Json = {"role": role, "content": content}
    if role == "tool":
        keys = (key for key in ("tool_call_id", "name") if raw.get(key) is not None)
        message |= {key: history_text(f"{name}.{key}", raw[key]) for key in keys}
    if role != "assistant":
        return message
    if reasoning := raw.get("reasoning_content") or raw.get("reasoning"):
        message["reasoning_content"] = history_text(f"{name}.reasoning_content", reasoning)
    legacy = raw.get("function_call")
    if calls := raw.get("tool_calls") or (legacy and [legacy]):
        listed = entries(f"{name}.tool_calls", calls, "call")
        message["tool_calls"] = [_check_call(path, call) for path, call in listed]
    return message


def _function_of(name: str, entry: Json) -> tuple[str, Json]:
    """Return a tool's or call's function and its path. OpenAI nests it; our replies do not."""
    if entry.get("type") not in ("function", None):
        problem = (
            f"{name}.type is {json.dumps(entry['type'])[:60]}, but only functions are supported"
        )
        raise InvalidRequest(problem, _field(name), "unsupported_value")
    if "function" not in entry:
        return name, entry
    if not isinstance(entry["function"], dict):
        refuse(f"{name}.function", "a JSON object", entry["function"])
    return f"{name}.function", entry["function"]


def _arguments_of(value: Any) -> Json:
    """Parse a call's arguments. Templates want an object; clients send JSON, maybe truncated."""
    try:
        parsed = json.loads(value.strip() or "{}") if isinstance(value, str) else value
        return JSON_OBJECT.check("arguments", {} if parsed is None else parsed)
    except (ValueError, RecursionError):
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        return {"unreadable_arguments": history_text("arguments", text)}


def _check_call(name: str, call: Json) -> Json:
    function_path, function = _function_of(name, call)
    checked = {
        "name": history_text(f"{function_path}.name", function.get("name")),
        "arguments": _arguments_of(function.get("arguments")),
    }
    id_field = {"id": history_text(f"{name}.id", call["id"])} if call.get("id") is not None else {}
    return id_field | {"type": "function", "function": checked}


class _CheckedTools(tuple[Json, ...]):
    """Tools that a protocol adapter has already validated, so that admission can skip them."""


def _check_tools(name: str, value: Any) -> tuple[Json, ...]:
    if isinstance(value, _CheckedTools):
        return value
    functions: dict[str, Json] = {}
    for path, tool in entries(name, value, "tool"):
        function_path, raw = _function_of(path, tool)
        function = {"name": NAME.check(f"{function_path}.name", raw.get("name"))}
        for key, kind in (("description", TEXT), ("parameters", JSON_SCHEMA)):
            if raw.get(key) is not None:
                function[key] = kind.check(f"{function_path}.{key}", raw[key])
        if functions.setdefault(function["name"], function) != function:
            refuse(f"{function_path}.name", "unlike the names of the other tools", function["name"])
        if len(functions) > MAX_TOOLS:
            refuse(name, f"at most {MAX_TOOLS} tools", len(value))
    return _CheckedTools({"type": "function", "function": each} for each in functions.values())


def _check_tool_choice(name: str, value: Any) -> str | Json:
    if isinstance(value, dict):
        function_path, function = _function_of(name, value)
        return {
            "type": "function",
            "function": {"name": NAME.check(f"{function_path}.name", function.get("name"))},
        }
    if value not in ("auto", "none", "required"):
        refuse(name, "auto, none, required or a function", value)
    return value


def _check_variables(name: str, value: Any) -> Json:
    variables = JSON_OBJECT.check(name, value)
    for key in variables.keys() & _RESERVED:
        raise InvalidRequest(f"{name} may not set {key}", _field(name))
    return variables


MAX_SCHEMA_BYTES = 2**17


def _check_schema(name: str, value: Any) -> Json:
    text = encode_json_object(name, value)
    if len(text) > MAX_SCHEMA_BYTES:
        refuse(name, f"at most {MAX_SCHEMA_BYTES} bytes of JSON", len(text))
    return json.loads(text)


def _function_wrapper_schema(function: Json, **more: Any) -> Json:
    return object_of("type", *more, type={"const": "function"}, function=function, **more)


_CALL = _function_wrapper_schema(
    object_of(name=NAME.schema, arguments={"type": ["string", "object"]}), id=TEXT.schema
)
_MESSAGE = object_of(
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
    role=_ROLE.schema,
    content=CONTENT_SCHEMA,
    tool_calls={"type": "array", "items": _CALL},
    tool_call_id=TEXT.schema,
    reasoning_content=TEXT.schema,
)
_FUNCTION = object_of(
    "description",
    "parameters",
    name=NAME.schema,
    description=TEXT.schema,
    parameters=JSON_OBJECT.schema,
)

JSON_SCHEMA = Kind(JSON_OBJECT.schema, _check_schema, JSON_OBJECT.parse)
MESSAGES = Kind({"type": "array", "items": _MESSAGE, "minItems": 1}, _check_messages)
TOOLS = Kind(
    {"type": "array", "items": _function_wrapper_schema(_FUNCTION), "maxItems": MAX_TOOLS},
    _check_tools,
    JSON_OBJECT.parse,
)
TOOL_CHOICE = Kind(
    {
        "anyOf": [
            choice("auto", "none", "required").schema,
            _function_wrapper_schema(object_of(name=NAME.schema)),
        ]
    },
    _check_tool_choice,
)
VARIABLES = Kind(JSON_OBJECT.schema, _check_variables, JSON_OBJECT.parse)
