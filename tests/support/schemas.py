"""Schemas of the kinds that people send. The tests use them too."""

import json
from typing import Any

from tests.support.fixtures import CONFIGS

Schema = dict[str, Any]

STRING, INTEGER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "boolean"))


def record(*optional: str, **properties: Any) -> Schema:
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array(items: Schema, **limits: Any) -> Schema:
    return {"type": "array", "items": items, **limits}


PERSON = record(name=STRING, age=INTEGER | {"minimum": 0, "maximum": 120}, city=STRING)
_ADDRESS = record("zip", street=STRING, zip=STRING | {"pattern": r"^\d{5}$"})
_PETS = {"Cat": record(kind={"const": "cat"}, lives=INTEGER), "Dog": record(kind={"const": "dog"})}

SCHEMAS: dict[str, Schema] = {
    "person": PERSON,
    "nested": record(a=record(b=record(c=BOOLEAN)), d=INTEGER),
    "all optional": record("a", "b", "c", a=STRING, b=INTEGER, c=BOOLEAN),
    "enum": {"enum": ["red", "green", 'a "quoted" one', "grün"]},
    "enum of prefixes": {"enum": [1, 10, 100, None, [1], {"a": 1.5}]},
    "typed enum": {"type": "string", "enum": ["a", 1, None]},
    "integers": array(INTEGER, minItems=2, maxItems=5),
    "people": array(PERSON, minItems=1, maxItems=2),
    "matrix": array(array({"type": "number"}, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "tuple": {"type": "array", "prefixItems": [STRING, BOOLEAN], "minItems": 2, "maxItems": 2},
    "pydantic": record(
        "work",
        home={"$ref": "#/$defs/Address"},
        work={"anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}], "default": None},
    )
    | {"$defs": {"Address": _ADDRESS}, "title": "User"},
    "tagged union": {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in _PETS], "$defs": _PETS},
    "allOf": {"allOf": [{"$ref": "#/definitions/P"}], "definitions": {"P": PERSON}},
    "nullable": record(note={"type": ["string", "null"], "maxLength": 5}),
    "lengths": STRING | {"minLength": 3, "maxLength": 40},
    "loose pattern": record(code=STRING | {"pattern": r".[^a]\S+"}),
    "formats": record(day=STRING | {"format": "date"}, mail=STRING | {"format": "email"}),
    "uuid": STRING | {"format": "uuid"},
    "probability": record(p={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    "negative": INTEGER | {"minimum": -273, "exclusiveMaximum": -17},
    "dictionary": {"type": "object", "additionalProperties": INTEGER, "required": ["total"]},
    "odd names": record(**{'a"b': BOOLEAN, "c\\.*": BOOLEAN, "名前\n": STRING}),
    "searched pattern": record(city=STRING | {"pattern": r"\S"}),
    "price": {"type": "number", "minimum": 0.01, "maximum": 99.5, "multipleOf": 0.25},
    "long text": record(text=STRING | {"maxLength": 2000}, link=STRING | {"format": "uri"}),
    "tree": record(value=INTEGER, children=array({"$ref": "#"})),
    "set": array({"enum": ["a", "b", "c"]}, uniqueItems=True),
    "own keys": record(code=STRING | {"format": "iban", "_format": 1}) | {"self": {}, "id": "a"},
    "condition": record("b", a=BOOLEAN, b=INTEGER)
    | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}},
    "any object": {"type": "object"},
    "anything": {},
}


def collected(name: str) -> dict[str, Schema]:
    """Return other people's schemas, which are no part of this repository."""
    import pytest

    path = CONFIGS.parent / "schemas" / f"{name}.json"
    if not path.exists():
        pytest.skip("needs the collected schemas")
    return json.loads(path.read_text())


def realistic_tools(count: int) -> list[Schema]:
    """Return tools as a coding agent and its MCP servers offer them. No two are the same."""
    verbs = "read write list search create update delete move".split()
    tools = []
    for number in range(count):
        verb = verbs[number % len(verbs)]
        noun = f"resource_{number // len(verbs)}"
        parameters = record(
            *("limit", "mode", "tags", "since"),
            path=STRING | {"description": f"The path of the {noun}, from the project's root."},
            options={"type": "object", "description": "Any further options, by name."},
            since=STRING | {"format": "date-time", "description": "Leave out what is older."},
            limit=INTEGER | {"minimum": 1, "description": f"At most this many. {number} if unset."},
            mode={"type": "string", "enum": ["brief", "full", verb]},
            tags={"anyOf": [array(STRING), {"type": "null"}], "default": None},
        )
        about = f"Use this to {verb} a {noun}. It returns JSON, and fails if the path is unknown."
        tools.append({"name": f"{verb}_{noun}", "description": about, "parameters": parameters})
    return tools
