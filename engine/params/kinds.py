"""Each request field and each option has a kind of value.

A kind checks a value, reads it from a flag's text, and describes it in JSON Schema.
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
    check: Callable[[str, Any], Any]  # (name, value) -> the value in its one plain form
    parse: Callable[[str], Any] = str


def column(kind: Kind, about: str, default: Any = None, **more: Any) -> Any:
    """Declare a dataclass field that is also a row in a table of parameters."""
    return dataclasses.field(default=default, metadata={"kind": kind, "about": about, **more})


def object_of(*optional: str, **properties: Any) -> dict[str, Any]:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def array_of(items: dict[str, Any], **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **limits}


def show(value: Any) -> str:
    """Show a user's value, short and on one line, whatever it holds."""
    if isinstance(value, list | tuple | dict):
        return (
            ("an object" if isinstance(value, dict) else "a list") if value else json.dumps(value)
        )
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number of more than 30 digits"
    text = json.dumps(value, default=lambda other: type(other).__name__)
    return text if len(text) <= 60 else text[:57] + "..."


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    field = re.split(r"[\[.]", name)[0]
    raise InvalidRequest(f"{name} must be {expected}, not {show(value)}", field)


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object in which a later value never hides an earlier one."""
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
        return text  # which `check` then refuses by name


def integer(low: int, high: int) -> Kind:
    def check(name: str, value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # JSON does not tell 128.0 from 128
        if type(value) is not int or not low <= value <= high:
            refuse(name, f"a whole number from {low} to {high}", value)
        return value

    return Kind({"type": "integer", "minimum": low, "maximum": high}, check, _json_or_text)


def number(low: float, high: float, *, above: bool = False) -> Kind:
    """Accept a number from `low` to `high`. With `above`, `low` itself is refused."""
    bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"

    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not low <= value <= high or (above and value == low):
            refuse(name, f"a number {bounds}", value)
        return float(value) + 0.0  # which makes -0.0 plain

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
        return tuple(item.check(f"{name}[{index}]", each) for index, each in enumerate(value))

    schema = {"anyOf": [item.schema, {"type": "array", "items": item.schema, "maxItems": most}]}
    return Kind(schema, check, lambda text: [item.parse(part.strip()) for part in text.split(",")])


def text(least: int = 0, most: int | None = None) -> Kind:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or len(value) < least or (most and len(value) > most):
            refuse(name, f"a string of {least} to {most} characters" if most else "a string", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            refuse(name, "valid Unicode, with no lone surrogate", value[error.start])
        return value

    return Kind(
        {"type": "string", "minLength": least} | ({"maxLength": most} if most else {}), check
    )


def _check_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def _check_object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        refuse(name, "a JSON object", value)
    return value


def _check_json_object(name: str, value: Any) -> dict[str, Any]:
    return json.loads(json_of_an_object(name, value))


def json_of_an_object(name: str, value: Any) -> bytes:
    """Check that it has only JSON's own types, and is shallow enough for any parser."""
    try:
        text = _STRICT_JSON.encode(_check_object(name, value)).encode()
    except RecursionError:
        refuse(name, f"nested at most {_DEEPEST} deep", value)
    except InvalidRequest:
        raise
    except (TypeError, ValueError):
        refuse(name, "plain JSON", value)
    if text.count(b"{") + text.count(b"[") > _DEEPEST and _depth_of(value) > _DEEPEST:
        refuse(name, f"nested at most {_DEEPEST} deep", value)
    return text


def _depth_of(value: Any) -> int:
    depth = 0
    level = [value]
    while level:
        depth += 1
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [e for items in inside for e in items if isinstance(e, dict | list | tuple)]
    return depth


_STRICT_JSON = json.JSONEncoder(allow_nan=False, ensure_ascii=False, check_circular=False)
_DEEPEST = 96
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

TEXT = text()
BOOLEAN = Kind({"type": "boolean"}, _check_boolean, lambda word: _SWITCHES.get(word.lower(), word))
OBJECT = Kind({"type": "object"}, _check_object, _json_or_text)
JSON_OBJECT = Kind(OBJECT.schema, _check_json_object, _json_or_text)
