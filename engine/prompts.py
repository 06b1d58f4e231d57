"""The shapes that a prompt can take: text, token ids or chat messages."""

from __future__ import annotations

from typing import Any

from engine.errors import InvalidRequest
from engine.kinds import TEXT, Kind, choice, integer, refuse

_TOKEN_ID = integer(0, 2**31 - 1)
_ROLE = choice("system", "developer", "user", "assistant", "tool")


def _check_prompt(name: str, value: Any) -> str | tuple[int, ...]:
    if not isinstance(value, str | list | tuple):
        refuse(name, "a string or a list of token ids", value)
    if not value:
        raise InvalidRequest(f"{name} must not be empty", name)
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


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1}


_CONTENT = {"anyOf": [TEXT.schema, _array(_object(type={"const": "text"}, text=TEXT.schema))]}

PROMPT = Kind(
    {"anyOf": [{"type": "string", "minLength": 1}, _array(_TOKEN_ID.schema)]}, _check_prompt
)
MESSAGES = Kind(_array(_object(role=_ROLE.schema, content=_CONTENT)), _check_messages)
