"""This module turns a JSON Schema into a regex whose every match is valid under it.

outlines-core compiles the objects, arrays and unions. It passes over keywords that it does not
know, so each keyword is first checked against our own list. It also lets a property's name or a
`pattern` break out of its string, so names and scalars reach it as one-character stand-ins.
"""

from __future__ import annotations

import json
import re
from itertools import combinations
from typing import Any, NoReturn
from urllib.parse import unquote

from jsonschema import Draft202012Validator, SchemaError
from outlines_core.json_schema import build_regex_from_schema
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from engine.constraints.bounds import BOUNDS, number_regex
from engine.constraints.regex import Piece, too_large
from engine.errors import InvalidRequest

Schema = dict[str, Any]

FREE_DEPTH = 2  # of arrays and objects, in a value that the schema leaves open
_MOST_NODES = 5000
_STAND_INS = 0xF0000  # a plane for private use
_NOTES = {
    "$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default",
    "examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator",
}  # fmt: skip
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": set(BOUNDS),
}
_KNOWN = {"type", "enum", "const", "anyOf", "oneOf"}.union(*_KEYWORDS.values())
_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt])'
_DATE = (  # without leap days, which need the year
    r"[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?(Z|[+-](0[0-9]|1[0-4]):[0-5][05])"
_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,12}"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(/[A-Za-z0-9_.~/?=&-]*)?",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}


def schema_to_regex(schema: Schema) -> tuple[str, dict[str, Piece]]:
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InvalidRequest(f"{error.json_path} is not valid: {error.message[:200]}") from None
    simplifier = _Simplifier(schema)
    simplifier.check_references(schema, set())
    regex = build_regex_from_schema(json.dumps(simplifier.value(schema, ())))
    return re.sub('"([\U000f0000-\U000fffff])"', r"\1", regex), simplifier.pieces


class _Simplifier:
    """The simplifier rewrites a schema for outlines-core. `refs` are the references it is in."""

    def __init__(self, root: Schema) -> None:
        self.root, self.nodes = root, 0
        self.pieces: dict[str, Piece] = {}
        self.validator = Draft202012Validator(root, registry=Registry())  # which fetches nothing

    def value(
        self, schema: Schema | bool, refs: tuple[str, ...], depth: int = FREE_DEPTH
    ) -> Schema:
        self.nodes += 1
        if self.nodes > _MOST_NODES:
            raise too_large()
        schema, refs = self.resolved(schema, refs)
        for keyword in schema.keys() - _KNOWN:
            _refuse(keyword[:100])
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                rest = {key: value for key, value in schema.items() if key != keyword}
                options = [self.resolved(each, refs) for each in schema[keyword]]
                if keyword == "oneOf":
                    self.require_distinct([each for each, _ in options])
                return {
                    "anyOf": [
                        self.value(_merged(rest, each, keyword), via) for each, via in options
                    ]
                }
        if "enum" in schema or "const" in schema:
            values = filter(self.validator.evolve(schema=schema).is_valid, _values(schema))
            if not (texts := [re.escape(_json(value)) for value in values]):
                raise InvalidRequest("no value of an enum is valid under the keywords beside it")
            return self.scalar("|".join(texts))
        kinds = _types(schema) or [
            "string",
            "number",
            "boolean",
            "null",
            *["array", "object"] * bool(depth),
        ]
        inner = depth if schema else depth - 1
        return {"anyOf": [self.typed(kind, schema, refs, inner) for kind in kinds]}

    def resolved(
        self, schema: Schema | bool, refs: tuple[str, ...]
    ) -> tuple[Schema, tuple[str, ...]]:
        """Give the schema without its notes, and with its references and allOf merged in."""
        if not isinstance(schema, dict):
            return ({}, refs) if schema is True else _refuse("a schema of false")
        if "$id" in schema and schema is not self.root:
            _refuse("$id below the top")
        own = {k: v for k, v in schema.items() if k not in _NOTES and not k.startswith("x-")}
        if own.get("uniqueItems") is False:
            del own["uniqueItems"]
        parts = [(each, "allOf", refs) for each in own.pop("allOf", [])]
        if (ref := own.pop("$ref", None)) is not None:
            if ref in refs:
                raise InvalidRequest(f"$ref {ref[:100]} is recursive, which is not supported")
            parts.append((self.look_up(ref), "$ref", (*refs, ref)))
        for part, keyword, via in parts:
            part, via = self.resolved(part, via)
            own, refs = _merged(own, part, keyword), (*refs, *via[len(refs) :])
        return own, refs

    def look_up(self, ref: str) -> Any:
        found: Any = self.root
        has_id = False
        origin, *steps = unquote(ref).split("/")
        try:
            for step in (s.replace("~1", "/").replace("~0", "~") for s in steps):
                found = found[int(step) if isinstance(found, list) else step]
                # An $id on the way would change what the references below it mean.
                has_id |= isinstance(found, dict) and isinstance(found.get("$id"), str)
            Draft202012Validator.check_schema(found)
        except (LookupError, TypeError, ValueError, SchemaError):
            origin = ""
        if origin != "#":
            raise InvalidRequest(
                f"$ref {ref[:100]} is no schema within this one, like #/$defs/Name"
            )
        return _refuse("$id below the top") if has_id else found

    def check_references(self, schema: Schema | bool, seen: set[str]) -> None:
        """Look up each reference that a reply's last check can meet, even where no regex does."""
        if not isinstance(schema, dict):
            return
        parts = list(DRAFT202012.subresources_of({k: schema[k] for k in schema.keys() - _NOTES}))
        if (ref := schema.get("$ref")) is not None and ref not in seen:
            seen.add(ref)
            parts.append(self.look_up(ref))
        for part in parts:
            self.check_references(part, seen)

    def typed(self, kind: str, schema: Schema, refs: tuple[str, ...], depth: int) -> Schema:
        if kind == "object":
            return self.object(schema, refs, depth)
        if kind == "array":
            return self.array(schema, refs, depth)
        if kind == "string":
            return self.string(schema)
        if kind in ("integer", "number"):
            return self.scalar(number_regex(schema, whole=kind == "integer"))
        return {"type": kind}

    def object(self, schema: Schema, refs: tuple[str, ...], depth: int) -> Schema:
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = schema.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        if not listed and others is not False:
            return {"type": "object", "additionalProperties": self.value(others, refs, depth)}
        names = {name: self.stand_in(Piece(re.escape(_json(name)))) for name in listed}
        properties = {names[name]: self.value(each, refs) for name, each in listed.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [names[n] for n in required],
        }

    def array(self, schema: Schema, refs: tuple[str, ...], depth: int) -> Schema:
        limits: Schema = {
            key: int(schema[key]) for key in ("minItems", "maxItems") if key in schema
        }
        least, most = limits.get("minItems", 0), limits.get("maxItems", 2**63)
        if least > most:
            raise InvalidRequest("minItems is above maxItems")
        if max(limits.values(), default=0) > 2**16:
            raise too_large()
        if "prefixItems" not in schema:
            items = self.value(schema.get("items", True), refs, depth)
            return {"type": "array", "items": items, **limits}
        if not least <= len(schema["prefixItems"]) <= most:
            _refuse("prefixItems with another length in minItems or maxItems")
        return {
            "type": "array",
            "prefixItems": [self.value(s, refs) for s in schema["prefixItems"]],
        }

    def string(self, schema: Schema) -> Schema:
        given = sorted(schema.keys() & _KEYWORDS["string"])
        if given == ["format"] and schema["format"] not in FORMATS:
            _refuse(f"format {schema['format'][:40]!r}")
        if given in (["format"], ["pattern"]):
            pattern = schema["pattern"] if "pattern" in schema else FORMATS[schema["format"]]
            return {"const": self.stand_in(Piece(pattern, quoted=True))}
        if "format" in given or "pattern" in given:
            _refuse(" together with ".join(given))
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if most is not None and least > most:
            raise InvalidRequest("minLength is above maxLength")
        return self.scalar(f'"{_CHARACTER}{{{least},{"" if most is None else int(most)}}}"')

    def scalar(self, regex: str) -> Schema:
        return {"const": self.stand_in(Piece(regex))}

    def stand_in(self, piece: Piece) -> str:
        character = chr(_STAND_INS + len(self.pieces))
        self.pieces[character] = piece
        return character

    def require_distinct(self, options: list[Schema]) -> None:
        """Refuse a oneOf unless no value is valid under two options, which makes it an anyOf."""
        if not all(self.are_distinct(*pair, look_inside=True) for pair in combinations(options, 2)):
            _refuse("oneOf with options that may overlap (anyOf is)")

    def are_distinct(self, a: Schema, b: Schema, look_inside: bool) -> bool:
        if _values(a) and _values(b):
            return not any(value in _values(b) for value in _values(a))
        if "type" not in a or "type" not in b:
            return False
        ours, theirs = ({kind.replace("integer", "number") for kind in _types(s)} for s in (a, b))
        if ours & theirs != {"object"} or not look_inside:
            return not ours & theirs
        tags = set(a.get("required", [])) & set(b.get("required", []))
        pairs = (
            [self.resolved(s.get("properties", {}).get(tag, True), ())[0] for s in (a, b)]
            for tag in tags
        )
        return any(self.are_distinct(x, y, look_inside=False) for x, y in pairs)


def _merged(a: Schema, b: Schema, keyword: str) -> Schema:
    """Merge two schemas, unless one changes what the other's keywords mean."""
    entangled = ({"properties", "additionalProperties"}, {"items", "prefixItems"})
    if any(a[key] != b[key] for key in a.keys() & b.keys()) or any(
        keys & a.keys() and keys & b.keys() for keys in entangled
    ):
        _refuse(f"{keyword} whose parts restrict the same thing")
    return a | b


def _types(schema: Schema) -> list[str]:
    if "type" in schema:
        return [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    return [kind for kind, keywords in _KEYWORDS.items() if keywords & schema.keys()]


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refuse(keyword: str) -> NoReturn:
    raise InvalidRequest(f"{keyword} is not supported", code="unsupported_value")
