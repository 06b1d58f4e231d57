"""Value types for request fields and options.

A `Kind` validates a value, parses it from a command-line flag, and describes it in JSON Schema.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from engine.errors import InvalidRequest


@dataclass(frozen=True)
class Kind:
    schema: dict[str, Any]
    check: Callable[[str, Any], Any]  # (name, value) -> the normalized value, or raises
    parse: Callable[[str], Any] = str


def column(kind: Kind, about: str, default: Any = None, **metadata: Any) -> Any:
    """Declare a dataclass field that is also a row in a table of parameters."""
    return dataclasses.field(default=default, metadata={"kind": kind, "about": about, **metadata})


def object_of(*optional: str, **properties: Any) -> dict[str, Any]:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def array_of(items: dict[str, Any], **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **limits}


def show(value: Any) -> str:
    """Format any user-supplied value for an error message, short and on one line."""
    if isinstance(value, list | tuple | dict):
        if not value:
            return json.dumps(value)
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number of more than 30 digits"
    text = json.dumps(value, default=lambda other: type(other).__name__)
    return text if len(text) <= 60 else text[:57] + "..."


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    field = re.split(r"[\[.]", name)[0]
    raise InvalidRequest(f"{name} must be {expected}, not {show(value)}", field)


def entries(
    name: str, value: Any, expected: str, least: int = 0
) -> list[tuple[str, dict[str, Any]]]:
    """Validate a list of objects, and return each with its path for error messages."""
    if not isinstance(value, list | tuple) or len(value) < least:
        items = f"at least one {expected}" if least else f"{expected}s"
        refuse(name, f"a list of {items}", value)
    for index, entry in enumerate(value):
        if not isinstance(entry, dict):
            refuse(f"{name}[{index}]", f"an object, which is a {expected}", entry)
    return [(f"{name}[{index}]", entry) for index, entry in enumerate(value)]


def reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, rejecting duplicate keys that have different values."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise InvalidRequest(f"{show(name)} is given twice, with different values", name[:100])
        found[name] = value
    return found


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text  # `check` then rejects it, naming the field


def integer(low: int, high: int) -> Kind:
    def check(name: str, value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # JSON does not tell 128.0 from 128
        if type(value) is not int or not low <= value <= high:
            refuse(name, f"a whole number from {low} to {high}", value)
        return value

    return Kind({"type": "integer", "minimum": low, "maximum": high}, check, _json_or_text)


def number(low: float, high: float, *, above: bool = False) -> Kind:
    """Accept a number from `low` to `high`. With `above`, `low` itself is excluded."""
    bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"

    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not low <= value <= high or (above and value == low):
            refuse(name, f"a number {bounds}", value)
        return float(value) + 0.0  # turns -0.0 into 0.0

    schema = {"type": "number", "exclusiveMinimum" if above else "minimum": low, "maximum": high}
    return Kind(schema, check, _json_or_text)


def choice(*options: str) -> Kind:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            refuse(name, f"one of {', '.join(options)}", value)
        return value

    return Kind({"type": "string", "enum": list(options)}, check)


def matching(pattern: str, expected: str) -> Kind:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            refuse(name, expected, value)
        return value

    return Kind({"type": "string", "pattern": f"^(?:{pattern})$"}, check)


def list_of(item: Kind, most: int) -> Kind:
    """Accept a list, or one item alone. In a flag, commas separate the items."""

    def check(name: str, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            return (item.check(name, value),)
        if len(value) > most:
            raise InvalidRequest(f"{name} has {len(value)} items, but the limit is {most}", name)
        return tuple(item.check(f"{name}[{index}]", element) for index, element in enumerate(value))

    schema = {"anyOf": [item.schema, {"type": "array", "items": item.schema, "maxItems": most}]}
    return Kind(schema, check, lambda text: [item.parse(part.strip()) for part in text.split(",")])


def text(min_length: int = 0, max_length: int | None = None) -> Kind:
    def check(name: str, value: Any) -> str:
        if (
            not isinstance(value, str)
            or len(value) < min_length
            or (max_length and len(value) > max_length)
        ):
            refuse(
                name,
                f"a string of {min_length} to {max_length} characters"
                if max_length
                else "a string",
                value,
            )
        try:
            value.encode()
        except UnicodeEncodeError as error:
            refuse(name, "valid Unicode, with no lone surrogate", value[error.start])
        return value

    schema: dict[str, Any] = {"type": "string", "minLength": min_length}
    if max_length:
        schema["maxLength"] = max_length
    return Kind(schema, check)


def _check_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def _check_object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        refuse(name, "a JSON object", value)
    return value


def _check_json_object(name: str, value: Any) -> dict[str, Any]:
    return json.loads(encode_json_object(name, value))


def encode_json_object(name: str, value: Any) -> bytes:
    """Serialize an object, checking that it is plain JSON and shallow enough for any parser."""
    try:
        text = _STRICT_JSON.encode(_check_object(name, value)).encode()
    except RecursionError:
        refuse(name, f"nested at most {_MAX_DEPTH} deep", value)
    except InvalidRequest:
        raise
    except (TypeError, ValueError):
        refuse(name, "plain JSON", value)
    if text.count(b"{") + text.count(b"[") > _MAX_DEPTH and _depth_of(value) > _MAX_DEPTH:
        refuse(name, f"nested at most {_MAX_DEPTH} deep", value)
    return text


def _depth_of(value: Any) -> int:
    depth = 0
    level = [value]
    while level:
        depth += 1
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        level = [v for values in contents for v in values if isinstance(v, dict | list | tuple)]
    return depth


_STRICT_JSON = json.JSONEncoder(allow_nan=False, ensure_ascii=False, check_circular=False)
_MAX_DEPTH = 96
_BOOLEAN_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}

TEXT = text()
BOOLEAN = Kind(
    {"type": "boolean"}, _check_boolean, lambda word: _BOOLEAN_WORDS.get(word.lower(), word)
)
OBJECT = Kind({"type": "object"}, _check_object, _json_or_text)
JSON_OBJECT = Kind(OBJECT.schema, _check_json_object, _json_or_text)
