"""These kinds check messages and tools, and put them as chat templates take them."""

from __future__ import annotations

import json
from typing import Any

from engine.errors import InvalidRequest
from engine.params.kinds import (
    JSON_OBJECT,
    TEXT,
    Kind,
    choice,
    json_of_an_object,
    object_of,
    refuse,
    text,
)

Json = dict[str, Any]

MOST_TOOLS = 256
_ROLE = choice("system", "developer", "user", "assistant", "tool")
_SAME_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
NAME = text(1, 128)
# These are arguments of `apply_chat_template` itself, and not variables of a template.
_RESERVED = """
    self conversation conversations messages tools chat_template add_generation_prompt
    continue_final_message tokenize padding truncation max_length return_tensors return_dict
    return_assistant_tokens_mask tokenizer_kwargs
""".split()


def _field(name: str) -> str:
    return name.partition("[")[0].partition(".")[0]


def entries(name: str, value: Any, expected: str, least: int = 0) -> list[tuple[str, Json]]:
    if not isinstance(value, list | tuple) or len(value) < least:
        refuse(name, f"a list of {'at least one ' * least}{expected}{'s' * (not least)}", value)
    for index, each in enumerate(value):
        if not isinstance(each, dict):
            refuse(f"{name}[{index}]", f"an object, which is a {expected}", each)
    return [(f"{name}[{index}]", each) for index, each in enumerate(value)]


def _check_messages(name: str, value: Any) -> tuple[Json, ...]:
    listed = entries(name, value, "message", least=1)
    return tuple(_check_message(*each, is_last=each is listed[-1]) for each in listed)


def _check_message(name: str, given: Json, is_last: bool) -> Json:
    """Clients replay their history and cannot edit it, so only a user's last words are refused."""
    role = _ROLE.check(f"{name}.role", _SAME_ROLES.get(str(given.get("role")), given.get("role")))
    is_new = is_last and role in ("user", "system")
    content = given.get("content")
    if content is None and not is_new:  # such as in a turn that only calls
        content = given.get("refusal") or ""
    message: Json = {"role": role, "content": text_of(f"{name}.content", content, is_new)}
    if role == "tool":
        named = (key for key in ("tool_call_id", "name") if given.get(key) is not None)
        message |= {key: old_text(f"{name}.{key}", given[key]) for key in named}
    if role != "assistant":
        return message
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = old_text(f"{name}.reasoning_content", reasoning)
    legacy = given.get("function_call")
    if calls := given.get("tool_calls") or (legacy and [legacy]):
        listed = entries(f"{name}.tool_calls", calls, "call")
        message["tool_calls"] = [_check_call(*each) for each in listed]
    return message


def old_text(name: str, value: Any) -> str:
    """Clients cut long results, and may leave half of a character."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return TEXT.check(name, value)


def text_of(name: str, content: Any, is_new: bool = False) -> str:
    """Read a string, or a list of parts. Only a part that `is_new` is refused for its type."""
    if isinstance(content, list):
        return "\n".join(part_text(*each, is_new) for each in entries(name, content, "text part"))
    return TEXT.check(name, content) if is_new else old_text(name, content)


def part_text(name: str, part: Json, is_new: bool = False) -> str:
    kind = part.get("type")
    if kind in _TEXT_PARTS:
        key = "refusal" if kind == "refusal" else "text"
        return (TEXT.check if is_new else old_text)(f"{name}.{key}", part.get(key))
    if is_new or not isinstance(kind, str):
        refuse(f"{name}.type", '"text" (this model reads only text)', kind)
    return placeholder(kind)


def placeholder(kind: str) -> str:
    """Tell the model what stood in a place of its history that it cannot be shown."""
    noun = "image" if "image" in kind else old_text("type", kind[:40])
    return f"[{noun}: left out, since this model reads only text]"


def _function_of(name: str, entry: Json) -> tuple[str, Json]:
    """OpenAI wraps a function in an object of its own. Our replies do not."""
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
    """Templates want an object, and clients send its text, which may have been cut."""
    try:
        parsed = json.loads(value.strip() or "{}") if isinstance(value, str) else value
        return JSON_OBJECT.check("arguments", {} if parsed is None else parsed)
    except (ValueError, RecursionError):
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        return {"unreadable_arguments": old_text("arguments", text)}


def _check_call(name: str, call: Json) -> Json:
    inner, function = _function_of(name, call)
    checked = {
        "name": old_text(f"{inner}.name", function.get("name")),
        "arguments": _arguments_of(function.get("arguments")),
    }
    named = {"id": old_text(f"{name}.id", call["id"])} if call.get("id") is not None else {}
    return named | {"type": "function", "function": checked}


def _check_tools(name: str, value: Any) -> tuple[Json, ...]:
    functions: dict[str, Json] = {}
    for inner, given in (_function_of(*each) for each in entries(name, value, "tool")):
        function = {"name": NAME.check(f"{inner}.name", given.get("name"))}
        for key, kind in (("description", TEXT), ("parameters", JSON_SCHEMA)):
            if given.get(key) is not None:
                function[key] = kind.check(f"{inner}.{key}", given[key])
        if functions.setdefault(function["name"], function) != function:
            refuse(f"{inner}.name", "unlike the names of the other tools", function["name"])
        if len(functions) > MOST_TOOLS:
            refuse(name, f"at most {MOST_TOOLS} tools", len(value))
    return tuple({"type": "function", "function": each} for each in functions.values())


def _check_tool_choice(name: str, value: Any) -> str | Json:
    if isinstance(value, dict):
        inner, function = _function_of(name, value)
        return {
            "type": "function",
            "function": {"name": NAME.check(f"{inner}.name", function.get("name"))},
        }
    if value not in ("auto", "none", "required"):
        refuse(name, "auto, none, required or a function", value)
    return value


def _check_variables(name: str, value: Any) -> Json:
    variables = JSON_OBJECT.check(name, value)
    for key in variables.keys() & _RESERVED:
        raise InvalidRequest(f"{name} may not set {key}", _field(name))
    return variables


MOST_SCHEMA_BYTES = 2**17


def _check_schema(name: str, value: Any) -> Json:
    text = json_of_an_object(name, value)
    if len(text) > MOST_SCHEMA_BYTES:
        refuse(name, f"at most {MOST_SCHEMA_BYTES} bytes of JSON", len(text))
    return json.loads(text)


def _wrapped(function: Json, **more: Any) -> Json:
    return object_of("type", *more, type={"const": "function"}, function=function, **more)


_PARTS = {"type": "array", "items": object_of(type={"const": "text"}, text=TEXT.schema)}
_CALL = _wrapped(
    object_of(name=NAME.schema, arguments={"type": ["string", "object"]}), id=TEXT.schema
)
_MESSAGE = object_of(
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
    role=_ROLE.schema,
    content={"anyOf": [TEXT.schema, _PARTS]},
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
    {"type": "array", "items": _wrapped(_FUNCTION), "maxItems": MOST_TOOLS},
    _check_tools,
    JSON_OBJECT.parse,
)
TOOL_CHOICE = Kind(
    {"anyOf": [choice("auto", "none", "required").schema, _wrapped(object_of(name=NAME.schema))]},
    _check_tool_choice,
)
VARIABLES = Kind(JSON_OBJECT.schema, _check_variables, JSON_OBJECT.parse)
