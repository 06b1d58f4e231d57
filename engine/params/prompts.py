"""A prompt can be text, token ids, chat messages, or a text with gaps."""

from __future__ import annotations

from typing import Any

from engine.errors import InvalidRequest
from engine.params.kinds import TEXT, Kind, choice, integer, refuse

_MOST_GAP_TOKENS, _MOST_CONTINUATIONS = 2**16, 1024
GAP = integer(1, _MOST_GAP_TOKENS)
_TOKEN_ID = integer(0, 2**31 - 1)
_ROLE = choice("system", "developer", "user", "assistant", "tool")


def _check_prompt(name: str, value: Any) -> str | tuple[int, ...]:
    if not isinstance(value, str | list | tuple):
        refuse(name, "a string or a list of token ids", value)
    if not value:
        raise InvalidRequest(f"{name} must not be empty", name.partition("[")[0])
    if isinstance(value, str):
        return TEXT.check(name, value)
    return tuple(_TOKEN_ID.check(f"{name}[{index}]", id_) for index, id_ in enumerate(value))


def _check_messages(name: str, value: Any) -> tuple[dict[str, str], ...]:
    if not isinstance(value, list | tuple) or not value:
        refuse(name, "a list of at least one message", value)
    return tuple(_check_message(f"{name}[{index}]", each) for index, each in enumerate(value))


def _check_message(name: str, message: Any) -> dict[str, str]:
    if not isinstance(message, dict):
        refuse(name, "an object with a role and content", message)
    role, content = _ROLE.check(f"{name}.role", message.get("role")), message.get("content")
    if content is None and role == "assistant":  # a turn in which another model called a tool
        content = ""
    if isinstance(content, list):
        parts = (_check_part(f"{name}.content[{n}]", part) for n, part in enumerate(content))
        content = "\n".join(parts)
    return {
        "role": "system" if role == "developer" else role,
        "content": TEXT.check(f"{name}.content", content),
    }


def _check_part(name: str, part: Any) -> str:
    if not isinstance(part, dict):
        refuse(name, 'an object like {"type": "text", "text": "..."}', part)
    if part.get("type") != "text":
        refuse(f"{name}.type", '"text" (this model reads only text)', part.get("type"))
    return TEXT.check(f"{name}.text", part.get("text"))


def _check_parts(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or all(isinstance(part, str) for part in value):
        refuse(name, 'a list of strings and at least one gap like {"tokens": 3}', value)
    parts = tuple(_check_text_or_gap(f"{name}[{n}]", part) for n, part in enumerate(value))
    if sum(part["tokens"] for part in parts if isinstance(part, dict)) > _MOST_GAP_TOKENS:
        raise InvalidRequest(f"the gaps of {name} may hold {_MOST_GAP_TOKENS} tokens in all", name)
    return parts


def _check_text_or_gap(name: str, part: Any) -> str | dict[str, int]:
    if isinstance(part, str):
        return TEXT.check(name, part)
    if not isinstance(part, dict) or list(part) != ["tokens"]:
        refuse(name, 'a string, or a gap like {"tokens": 3}', part)
    return {"tokens": GAP.check(f"{name}.tokens", part["tokens"])}


def _check_continuations(name: str, value: Any) -> tuple[str | tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_CONTINUATIONS:
        refuse(name, f"a list of 1 to {_MOST_CONTINUATIONS} strings", value)
    return tuple(_check_prompt(f"{name}[{index}]", each) for index, each in enumerate(value))


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1}


_CONTENT = {"anyOf": [TEXT.schema, _array(_object(type={"const": "text"}, text=TEXT.schema))]}

PROMPT = Kind(
    {"anyOf": [{"type": "string", "minLength": 1}, _array(_TOKEN_ID.schema)]}, _check_prompt
)
MESSAGES = Kind(_array(_object(role=_ROLE.schema, content=_CONTENT)), _check_messages)
PARTS = Kind(_array({"anyOf": [TEXT.schema, _object(tokens=GAP.schema)]}), _check_parts)
CONTINUATIONS = Kind(
    _array(PROMPT.schema) | {"maxItems": _MOST_CONTINUATIONS}, _check_continuations
)
