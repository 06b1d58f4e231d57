"""Simplify a tool's schema for a template that renders only a few keywords, as Gemma's does.

Decoding is constrained by the tool's original schema, so the model must see all of its fields.
References are inlined, a union with null is flattened, and whatever the template still cannot
render goes into the description.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from engine.constraints.schema import type_of
from engine.text.history import as_json

Json = dict[str, Any]

_MAX_INLINED = 200  # references inlined per tool; any further ones are only named
_SHOWN = ("type", "description", "nullable", "properties", "required", "items", "enum")
# Keywords that add fields or values which those above do not show. They go in the description.
_DESCRIBED = """
    anyOf oneOf enum additionalProperties patternProperties prefixItems if then else
    dependentSchemas dependencies
""".split()


def for_display(function: Mapping[str, Any]) -> Json:
    if not (schema := function.get("parameters")):
        return dict(function)
    parameters = _simplify(with_references_inlined(schema), is_root=True)
    description = " ".join(
        filter(None, [function.get("description"), parameters.pop("description", "")])
    )
    return {**function, "description": description, "parameters": parameters | {"type": "object"}}


def with_references_inlined(schema: Json) -> Json:
    return _Inliner(schema).inlined(schema, ())


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._count = 0

    def inlined(self, value: Any, references: tuple[str, ...]) -> Any:
        """Inline each `$ref`. `references` is the chain being expanded, for detecting cycles."""
        if isinstance(value, list):
            return [self.inlined(child, references) for child in value]
        if not isinstance(value, dict):
            return value
        is_root = value is self._root
        siblings = {
            key: self.inlined(child, references)
            for key, child in value.items()
            if not (is_root and key in ("$defs", "definitions"))
        }
        if not isinstance(reference := siblings.get("$ref"), str):
            return siblings
        del siblings["$ref"]
        self._count += 1
        target = self._target(reference)
        if reference in references or self._count > _MAX_INLINED or len(references) > 8:
            name = reference.rpartition("/")[2].strip("#") or "object like the outermost"
            return {
                "type": target.get("type", "object"),
                "description": f"Another {name}.",
            } | siblings
        return self.inlined(target, (*references, reference)) | siblings

    def _target(self, reference: str) -> Json:
        found: Any = self._root
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(found, list) and key.isdecimal():
                found = dict(enumerate(found)).get(int(key))
            elif isinstance(found, dict):
                found = found.get(key)
            else:
                found = None
        return found if isinstance(found, dict) else {}


def _simplify(schema: Any, is_root: bool = False) -> Json:
    schema = flattened(schema)
    shown = {key: schema[key] for key in _SHOWN if key in schema}
    if is_root:
        shown.pop("description", None)
    shown["type"] = kind = _type(schema)
    if kind == "object":
        members = schema.get("properties", {}).items()
        shown["properties"] = {
            name: _simplify(member) for name, member in members if member is not False
        }
    if isinstance(schema.get("items"), dict):
        items = schema["items"]
        shown["items"] = _simplify(items) if items else items
    hidden = {key: schema[key] for key in _DESCRIBED if isinstance(schema.get(key), dict | list)}
    if kind == "string":
        hidden.pop("enum", None)
    if kind != "object" and "properties" in schema:
        hidden["properties"] = shown.pop("properties")
    if "items" in schema and (kind != "array" or isinstance(schema["items"], list)):
        hidden["items"] = shown.pop("items")
    if hidden:
        shown["description"] = (
            f"{shown.get('description', '')} JSON Schema: {as_json(hidden)}".lstrip()
        )
    return shown


def flattened(schema: Any) -> Json:
    """Merge a schema's `allOf` into it, and likewise any union with only one non-null option."""
    flat = dict(schema) if isinstance(schema, dict) else {}
    parts = list(flat.pop("allOf", ()))
    for keyword in ("anyOf", "oneOf"):
        options = flat.get(keyword, ())
        non_null = [option for option in options if option != {"type": "null"}]
        if len(non_null) == 1:
            if len(options) > 1:
                flat["nullable"] = True
            parts += non_null
            del flat[keyword]
    for part in map(flattened, parts):
        properties = part.get("properties", {}) | flat.get("properties", {})
        required = list(dict.fromkeys([*part.get("required", ()), *flat.get("required", ())]))
        flat = part | flat
        if properties:
            flat["properties"] = properties
        if required:
            flat["required"] = required
    if isinstance(types := flat.get("type"), list) and "null" in types and len(types) > 1:
        flat |= {"type": [option for option in types if option != "null"], "nullable": True}
    if "const" in flat:
        flat["enum"] = [flat["const"]]
    return flat


def _type(schema: Json) -> str:
    if types := schema.get("type"):
        return types if isinstance(types, str) else " or ".join(types)
    if "properties" in schema or "items" in schema:
        return "object" if "properties" in schema else "array"
    options = [flattened(option) for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    kinds = [*map(type_of, schema.get("enum", ())), *map(_type, options)]
    return " or ".join(dict.fromkeys(kinds)) or "any"
