"""Declare tools in TypeScript, for a chat template that expects that, as LLaDA2.2's does.

The checkpoint's own tokenizer code would write these declarations, but we never run that code.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engine.text.history import as_json
from engine.text.tool_display import flattened, with_references_inlined

Json = Mapping[str, Any]

_TYPES = {"integer": "number", "array": "Array<any>"}  # other types keep their JSON Schema names
# TypeScript cannot express these, so they go in a comment. The reference code shows only some.
_COMMENTED = """
    format pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength
    maxLength minItems maxItems uniqueItems patternProperties prefixItems if then else
""".split()


def declarations(tools: Sequence[Json]) -> str:
    functions = "\n".join(_function(tool["function"]) for tool in tools)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


def _function(function: Json) -> str:
    schema = with_references_inlined(function.get("parameters") or {})
    parameters = _type({"type": "object", "properties": {}} | schema, indent="")
    comment = _comment(function.get("description") or "", indent="")
    return f"{comment}type {function['name']} = (_: {parameters}) => any;"


def _type(raw_schema: Any, indent: str) -> str:
    schema = flattened(raw_schema)
    kinds = schema.get("type") or ("object" if "properties" in schema else [])
    if "enum" in schema:
        options = list(map(as_json, schema["enum"]))
    elif kinds:
        options = [_of_kind(kind, schema, indent) for kind in _as_list(kinds)]
    else:
        options = []
    union = [
        _type(option, indent) for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
    ]
    if schema.get("nullable"):
        options.append("null")
    if options and union and "properties" in schema:
        return f"{' | '.join(options)} & ({' | '.join(union)})"
    return " | ".join(dict.fromkeys([*options, *union])) or "any"


def _of_kind(kind: str, schema: Json, indent: str) -> str:
    if kind == "array" and isinstance(items := schema.get("items"), list):
        return f"[{', '.join(_type(item, indent) for item in items)}]"
    if kind == "array" and "items" in schema:
        return f"Array<{_type(schema['items'], indent)}>"
    return _object(schema, indent) if kind == "object" else _TYPES.get(kind, kind)


def _object(schema: Json, indent: str) -> str:
    """Render an object type: required properties first, each group sorted, as in training."""
    inner = indent + "  "
    properties = schema.get("properties", {})
    required = schema.get("required", ())
    members = []
    for name in sorted(properties, key=lambda name: (name not in required, name)):
        member = flattened(properties[name])
        key = name if re.fullmatch(r"[\w$-]+", name) else as_json(name)
        optional = "" if name in required else "?"
        comment = _comment(_notes(member), inner)
        members.append(f"{comment}{inner}{key}{optional}: {_type(member, inner)}")
    if (additional := schema.get("additionalProperties")) is not None:
        value_type = "never" if additional is False else _type(additional, inner)
        members.append(f"{inner}[k: string]: {value_type}")
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _notes(schema: Json) -> str:
    limits = [f"{key}: {_as_text(schema[key])}" for key in sorted(_COMMENTED) if key in schema]
    default = "" if schema.get("default") is None else f"Default: {as_json(schema['default'])}"
    return "\n".join(filter(None, [schema.get("description"), ", ".join(limits), default]))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _comment(text: str, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" for line in text.splitlines())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
