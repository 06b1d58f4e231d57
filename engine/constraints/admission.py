"""Reject a malformed or unsatisfiable schema or regex before decoding starts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from engine.constraints.checker import WORK_PER_SEARCH, Checker
from engine.constraints.context import Context, TooCostly, Unsupported
from engine.constraints.dialects import Schema, read_schema
from engine.constraints.frames import END, Frames
from engine.constraints.grammar import Constraint
from engine.constraints.shapes import Nodes
from engine.constraints.values import Notation, Value, ValueParser
from engine.errors import InvalidRequest

_MAX_ENDINGS = 64  # endings to try when looking for one that fits max_tokens
_MAX_QUICK_CHECK_DEPTH = 12
# A schema with only these keywords is easy to satisfy with a value of the right type.
_SIMPLE_KEYWORDS = set(
    """
    type title description default examples $schema $defs definitions deprecated format nullable
    properties required additionalProperties items maxItems maxLength uniqueItems enum
    """.split()
)
_PYTHON_TYPES = {"string": str, "integer": int, "number": int, "boolean": bool}


def checked_schema(json: Mapping[str, Any], field: str, tool: str = "") -> Schema:
    """Validate a schema and check that some value satisfies it.

    `field` is the request field to name in errors. If the schema describes a tool's parameters,
    `tool` names that tool in them.
    """
    try:
        schema = read_schema(json)
        if not _is_trivially_satisfiable(json, json, depth=0) or (
            tool and json.get("type") != "object"
        ):
            _require_satisfiable(schema, must_be_an_object=bool(tool))
    except InvalidRequest as error:
        raise InvalidRequest(f"{tool or field}: {error}", field, error.code) from None
    return schema


def shortest_replies(constraint: Constraint, field: str) -> Iterator[bytes]:
    """Yield at least one valid reply, short ones first, without the `given` prefix."""
    try:
        checker = constraint.checker()
        endings = (ending for ending in checker.endings() if ending is not None)
        first = next(endings, None)
    except (Unsupported, TooCostly) as error:
        problem = str(error) or "it is too costly to check; simplify it"
        raise InvalidRequest(f"{field}: {problem}", field, "unsupported_value") from None
    if first is None:
        problem = checker.context.problem or "no text can match it"
        raise InvalidRequest(f"{field}: {problem}", field)
    return itertools.chain([first], itertools.islice(endings, _MAX_ENDINGS))


def is_valid(schema: Schema, text: str) -> bool:
    checker = Constraint(schema).checker().feed_all(text.encode())
    return bool(checker and checker.is_complete)


def _is_trivially_satisfiable(schema: Any, root: Mapping[str, Any], depth: int) -> bool:
    """Return True if a cheap check shows that the schema is satisfiable.

    Agents send hundreds of tools on every turn, and this saves a search for most of them.
    """
    if type(schema) is not dict or depth > _MAX_QUICK_CHECK_DEPTH:
        return schema is True
    others = schema.keys() - _SIMPLE_KEYWORDS
    if others == {"$ref"} and schema.keys().isdisjoint(("type", "enum", "required")):
        target = root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
        return "$schema" not in root and _is_trivially_satisfiable(target, root, depth + 4)
    if others == {"anyOf"} and schema.keys().isdisjoint(("type", "enum", "required", "format")):
        return any(_is_trivially_satisfiable(option, root, depth + 1) for option in schema["anyOf"])
    if "enum" in schema:
        listed = schema["enum"]
        is_typed = listed and type(listed[0]) is _PYTHON_TYPES.get(str(schema.get("type")))
        return bool(is_typed and not others and "maxLength" not in schema)
    if "format" in schema and (others or "maxLength" in schema):
        return False
    if others and not (len(others) == 1 and others < {"minimum", "maximum"}):
        return False
    properties = schema.get("properties", {})
    required = schema.get("required", ())
    return all(
        _is_trivially_satisfiable(properties.get(name), root, depth + 1) for name in required
    )


def _require_satisfiable(schema: Schema, must_be_an_object: bool) -> None:
    parser = ValueParser(schema, Notation(), Context())
    root = parser.finder.document.root
    nodes: Nodes = (root, root.child({"type": "object"})) if must_be_an_object else (root,)
    if _is_satisfiable(parser, nodes, WORK_PER_SEARCH):
        return
    path = "$"
    visited = {nodes}
    work_limit = parser.context.work + WORK_PER_SEARCH
    problem = parser.context.problem
    # Descend to the required part that is unsatisfiable, so that the error can name it.
    while parser.context.work < work_limit and (found := _unsatisfiable_part(parser, nodes)):
        step, nodes = found
        path += step
        problem = parser.context.problem or problem
        if nodes in visited:
            problem = problem or "it is recursive, with no way to end"
            break
        visited.add(nodes)
    if problem:
        raise InvalidRequest(f"{path[:300]}: {problem}", code="unsupported_value")
    keywords = dict.fromkeys(name for node in nodes for name in node.keywords)
    named = ", ".join(name for name in keywords if name not in ("title", "description"))
    raise InvalidRequest(f"{path[:300]}: no value was found that meets {named or 'false'}")


def _is_satisfiable(parser: ValueParser, nodes: Nodes, max_work: int) -> bool:
    context = parser.context
    finder = parser.finder
    context.problem = ""
    try:
        with context.limited_to(max_work):
            shapes = finder.shapes(nodes)
    except TooCostly:
        context.problem = "it is too costly to check"
        return False

    def if_valid(value: Any, text: str) -> Frames:
        return END if finder.accepts(nodes, value) else ()

    checker = Checker((Value(parser, shapes, if_valid, depth=0),), context)
    return any(ending is not None for ending in checker.endings(max_work))


def _unsatisfiable_part(parser: ValueParser, nodes: Nodes) -> tuple[str, Nodes] | None:
    parts = []
    try:
        with parser.context.limited_to(WORK_PER_SEARCH):
            for shape in parser.finder.shapes(nodes)[:1]:
                for name in shape.missing_from({}):
                    children = tuple(
                        child for node in shape.nodes for child in node.for_property(name)
                    )
                    parts.append((f".{name[:100]}", children))
                if shape.limits("Items")[0]:
                    parts.append(("[0]", shape.for_item(0)))
    except (TooCostly, Unsupported):
        return None
    max_work = WORK_PER_SEARCH // max(10, len(parts))
    return next((part for part in parts if not _is_satisfiable(parser, part[1], max_work)), None)
