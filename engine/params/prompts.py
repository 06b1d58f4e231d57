"""Validation of prompts: text, token ids, or text with gaps, and of the texts beside them."""

from __future__ import annotations

from typing import Any

from engine.errors import InvalidRequest
from engine.params.content import CONTENT_SCHEMA, history_text, text_of
from engine.params.kinds import TEXT, Kind, array_of, entries, integer, object_of, refuse

_MAX_GAP_TOKENS = 2**16
_MAX_CONTINUATIONS = 1024
DEFAULT_GAP_TOKENS = 16  # the default `max_tokens` of a gap with no fixed size
MAX_UNSIZED_GAP = 256  # the limit for a gap whose size the worker chooses
GAP = integer(1, _MAX_GAP_TOKENS)
UNSIZED_GAP = integer(1, MAX_UNSIZED_GAP)
TOKEN_ID = integer(0, 2**31 - 1)


def _check_prompt(name: str, value: Any) -> str | tuple[int, ...]:
    if not isinstance(value, str | list | tuple):
        refuse(name, "a string or a list of token ids", value)
    if not value:
        raise InvalidRequest(f"{name} must not be empty", name.partition("[")[0])
    if isinstance(value, str):
        return TEXT.check(name, value)
    return tuple(TOKEN_ID.check(f"{name}[{index}]", id_) for index, id_ in enumerate(value))


def _check_parts(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or all(isinstance(part, str) for part in value):
        refuse(name, 'a list of strings and at least one gap like {"tokens": 3}', value)
    parts = tuple(_check_text_or_gap(f"{name}[{n}]", part) for n, part in enumerate(value))
    if sum(sum(part.values()) for part in parts if isinstance(part, dict)) > _MAX_GAP_TOKENS:
        raise InvalidRequest(f"the gaps of {name} may hold {_MAX_GAP_TOKENS} tokens in all", name)
    return parts


def _check_text_or_gap(name: str, part: Any) -> str | dict[str, int]:
    if isinstance(part, str):
        return TEXT.check(name, part)
    if not isinstance(part, dict) or list(part) not in ([], ["tokens"], ["max_tokens"]):
        refuse(name, 'a string, or a gap like {"tokens": 3} or {}', part)
    if "tokens" not in part:
        max_tokens = part.get("max_tokens", DEFAULT_GAP_TOKENS)
        return {"max_tokens": UNSIZED_GAP.check(f"{name}.max_tokens", max_tokens)}
    return {"tokens": GAP.check(f"{name}.tokens", part["tokens"])}


def _check_continuations(name: str, value: Any) -> tuple[str | tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MAX_CONTINUATIONS:
        refuse(name, f"a list of 1 to {_MAX_CONTINUATIONS} strings", value)
    return tuple(_check_prompt(f"{name}[{index}]", text) for index, text in enumerate(value))


def _check_files(name: str, value: Any) -> tuple[dict[str, str], ...]:
    return tuple(
        {
            "filename": history_text(f"{path}.filename", file.get("filename") or ""),
            "text": history_text(f"{path}.text", file.get("text")),
        }
        for path, file in entries(name, value, "file")
    )


def _check_prediction(name: str, value: Any) -> str:
    if isinstance(value, str):
        return history_text(name, value)
    if not isinstance(value, dict) or value.get("type") != "content":
        refuse(name, 'a string, or an object like {"type": "content", "content": "..."}', value)
    return text_of(f"{name}.content", value.get("content"))


def _nonempty_array(items: dict[str, Any]) -> dict[str, Any]:
    return array_of(items, minItems=1)


PROMPT = Kind(
    {"anyOf": [{"type": "string", "minLength": 1}, _nonempty_array(TOKEN_ID.schema)]}, _check_prompt
)
_UNSIZED = object_of("max_tokens", max_tokens=UNSIZED_GAP.schema) | {"additionalProperties": False}
PARTS = Kind(
    _nonempty_array({"anyOf": [TEXT.schema, object_of(tokens=GAP.schema), _UNSIZED]}), _check_parts
)
CONTINUATIONS = Kind(
    _nonempty_array(PROMPT.schema) | {"maxItems": _MAX_CONTINUATIONS}, _check_continuations
)
FILES = Kind(array_of(object_of("filename", filename=TEXT.schema, text=TEXT.schema)), _check_files)
_PREDICTED = object_of(type={"const": "content"}, content=CONTENT_SCHEMA)
PREDICTION = Kind({"anyOf": [TEXT.schema, _PREDICTED]}, _check_prediction)
