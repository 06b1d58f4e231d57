"""Spell a tool's parameters for a template that shows only a few keywords, as Gemma's does.

The model is held to the tool's own schema, so it must be shown every field of that. References are
inlined, a union with null is flattened, and what still has no place goes into the description.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from engine.constraints.schema import type_of
from engine.text.history import as_json

Json = dict[str, Any]

_MOST_INLINED = 200  # references in one tool, after which each is only named
_SHOWN = ("type", "description", "nullable", "properties", "required", "items", "enum")
# These bring in fields or values that the keywords above do not show.
_DESCRIBED = """
    anyOf oneOf enum additionalProperties patternProperties prefixItems if then else
    dependentSchemas dependencies
""".split()


def for_display(function: Mapping[str, Any]) -> Json:
    if not (schema := function.get("parameters")):
        return dict(function)
    parameters = _shown(_Inliner(schema).inlined(schema, ()), is_outermost=True)
    description = " ".join(
        filter(None, [function.get("description"), parameters.pop("description", "")])
    )
    return {**function, "description": description, "parameters": parameters | {"type": "object"}}


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._count = 0

    def inlined(self, value: Any, references: tuple[str, ...]) -> Any:
        """`references` are those that have led here."""
        if isinstance(value, list):
            return [self.inlined(each, references) for each in value]
        if not isinstance(value, dict):
            return value
        is_outermost = value is self._root
        own = {
            key: self.inlined(each, references)
            for key, each in value.items()
            if not (is_outermost and key in ("$defs", "definitions"))
        }
        if not isinstance(reference := own.get("$ref"), str):
            return own
        del own["$ref"]
        self._count += 1
        target = self._target(reference)
        if reference in references or self._count > _MOST_INLINED or len(references) > 8:
            name = reference.rpartition("/")[2].strip("#") or "object like the outermost"
            return {"type": target.get("type", "object"), "description": f"Another {name}."} | own
        return self.inlined(target, (*references, reference)) | own

    def _target(self, reference: str) -> Json:
        found: Any = self._root
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            members = dict(enumerate(found)) if isinstance(found, list) else found
            key = step.replace("~1", "/").replace("~0", "~")
            is_index = isinstance(found, list) and key.isdecimal()
            found = (
                members.get(int(key) if is_index else key) if isinstance(members, dict) else None
            )
        return found if isinstance(found, dict) else {}


def _shown(schema: Any, is_outermost: bool = False) -> Json:
    schema = _flattened(schema)
    shown = {key: schema[key] for key in _SHOWN if key in schema}
    if is_outermost:
        shown.pop("description", None)
    shown["type"] = kind = _type(schema)
    if kind == "object":
        members = schema.get("properties", {}).items()
        shown["properties"] = {name: _shown(each) for name, each in members if each is not False}
    if isinstance(schema.get("items"), dict):
        items = schema["items"]
        shown["items"] = _shown(items) if items else items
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


def _flattened(schema: Any) -> Json:
    """Merge `allOf` into a schema, and a union of which only one option is not null."""
    flat = dict(schema) if isinstance(schema, dict) else {}
    parts = list(flat.pop("allOf", ()))
    for keyword in ("anyOf", "oneOf"):
        options = flat.get(keyword, ())
        others = [each for each in options if each != {"type": "null"}]
        if len(others) == 1:
            flat |= {"nullable": True} if len(options) > 1 else {}
            parts += others
            del flat[keyword]
    for part in map(_flattened, parts):
        properties = part.get("properties", {}) | flat.get("properties", {})
        required = list(dict.fromkeys([*part.get("required", ()), *flat.get("required", ())]))
        flat = part | flat
        flat |= {"properties": properties} if properties else {}
        flat |= {"required": required} if required else {}
    if isinstance(types := flat.get("type"), list) and "null" in types and len(types) > 1:
        flat |= {"type": [each for each in types if each != "null"], "nullable": True}
    return flat | ({"enum": [flat["const"]]} if "const" in flat else {})


def _type(schema: Json) -> str:
    if types := schema.get("type"):
        return types if isinstance(types, str) else " or ".join(types)
    if "properties" in schema or "items" in schema:
        return "object" if "properties" in schema else "array"
    options = [_flattened(each) for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    kinds = [*map(type_of, schema.get("enum", ())), *map(_type, options)]
    return " or ".join(dict.fromkeys(kinds)) or "any"
