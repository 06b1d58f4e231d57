"""Refuse a schema or a regex that is malformed or cannot be met, before any decoding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from engine.constraints.checker import WORK_FOR_A_SEARCH, Checker
from engine.constraints.context import Context, TooCostly, Unsupported
from engine.constraints.dialects import Schema, read_schema
from engine.constraints.frames import END
from engine.constraints.grammar import Constraint
from engine.constraints.shapes import Nodes
from engine.constraints.values import Notation, Value, ValueParser
from engine.errors import InvalidRequest

_MOST_ENDINGS = 64  # that are tried for one which fits max_tokens
_DEEPEST_EXPLAINED = 12
# With no keywords but these, any value of the right type will do.
_HARMLESS = set(
    """
    type title description default examples $schema $defs definitions deprecated format nullable
    properties required additionalProperties items maxItems maxLength uniqueItems enum
    """.split()
)
_PYTHON_TYPES = {"string": str, "integer": int, "number": int, "boolean": bool}


def checked_schema(json: Mapping[str, Any], field: str, tool: str = "") -> Schema:
    """`field` is the one that errors name. `tool` names one whose parameters these are."""
    try:
        schema = read_schema(json)
        if not _is_plainly_met(json, json, depth=0) or (tool and json.get("type") != "object"):
            _require_a_value(schema, must_be_an_object=bool(tool))
    except InvalidRequest as error:
        raise InvalidRequest(f"{tool or field}: {error}", field, error.code) from None
    return schema


def shortest_replies(constraint: Constraint, field: str) -> Iterator[bytes]:
    """Yield at least one valid reply, from after what is `given`, and short ones first."""
    try:
        checker = constraint.checker()
        endings = (each for each in checker.endings() if each is not None)
        first = next(endings, None)
    except (Unsupported, TooCostly) as error:
        problem = str(error) or "it is too costly to check; simplify it"
        raise InvalidRequest(f"{field}: {problem}", field, "unsupported_value") from None
    if first is None:
        problem = checker.context.problem or "no text can match it"
        raise InvalidRequest(f"{field}: {problem}", field)
    return itertools.chain([first], itertools.islice(endings, _MOST_ENDINGS))


def is_valid(schema: Schema, text: str) -> bool:
    checker = Constraint(schema).checker().feed_all(text.encode())
    return bool(checker and checker.is_complete)


def _is_plainly_met(schema: Any, root: Mapping[str, Any], depth: int) -> bool:
    """Agents offer hundreds of tools at each turn, and most can be passed at a glance."""
    if type(schema) is not dict or depth > _DEEPEST_EXPLAINED:
        return schema is True
    others = schema.keys() - _HARMLESS
    if others == {"$ref"} and schema.keys().isdisjoint(("type", "enum", "required")):
        target = root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
        return "$schema" not in root and _is_plainly_met(target, root, depth + 4)
    if others == {"anyOf"} and schema.keys().isdisjoint(("type", "enum", "required", "format")):
        return any(_is_plainly_met(each, root, depth + 1) for each in schema["anyOf"])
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
    return all(_is_plainly_met(properties.get(name), root, depth + 1) for name in required)


def _require_a_value(schema: Schema, must_be_an_object: bool) -> None:
    parser = ValueParser(schema, Notation(), Context())
    root = parser.finder.document.root
    nodes: Nodes = (root, root.child({"type": "object"})) if must_be_an_object else (root,)
    if _has_a_value(parser, nodes, WORK_FOR_A_SEARCH):
        return
    path = "$"
    visited = {nodes}
    stop = parser.context.work + WORK_FOR_A_SEARCH
    problem = parser.context.problem
    # Go down to the required part that has no value, for the sake of the message.
    while parser.context.work < stop and (found := _part_with_no_value(parser, nodes)):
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


def _has_a_value(parser: ValueParser, nodes: Nodes, most_work: int) -> bool:
    context = parser.context
    finder = parser.finder
    context.problem = ""
    try:
        with context.limited_to(most_work):
            shapes = finder.shapes(nodes)
    except TooCostly:
        context.problem = "it is too costly to check"
        return False
    value = Value(parser, shapes, lambda value, _: END if finder.accepts(nodes, value) else (), 0)
    return any(each is not None for each in Checker((value,), context).endings(most_work))


def _part_with_no_value(parser: ValueParser, nodes: Nodes) -> tuple[str, Nodes] | None:
    parts = []
    try:
        with parser.context.limited_to(WORK_FOR_A_SEARCH):
            for shape in parser.finder.shapes(nodes)[:1]:
                for name in shape.missing_from({}):
                    own = tuple(each for node in shape.nodes for each in node.for_property(name))
                    parts.append((f".{name[:100]}", own))
                if shape.limits("Items")[0]:
                    parts.append(("[0]", shape.for_item(0)))
    except (TooCostly, Unsupported):
        return None
    most_work = WORK_FOR_A_SEARCH // max(10, len(parts))
    return next((part for part in parts if not _has_a_value(parser, part[1], most_work)), None)
