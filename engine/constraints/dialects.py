"""Detect which draft of JSON Schema a schema uses, and reject a malformed schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from engine.errors import InvalidRequest
from engine.params.kinds import show

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
DRAFTS = (4, 6, 7, 2019, 2020)
_TRIED_IF_UNNAMED = (2020, 7, 4)
_NAMED = re.compile(r"https?://json-schema\.org/(?:draft-0(\d)|draft/(\d{4})-\d\d)/schema#?")


class Schema(NamedTuple):
    json: Mapping[str, Any]
    draft: int


class _Malformed(Exception):
    def __init__(self, expected: str, value: Any) -> None:
        super().__init__(f"it must be {expected}, not {show(value)}")
        self.path = ""


Check = Callable[[Any, int], None]  # validates a keyword's value under a draft


def _expecting(expected: str, is_valid: Callable[[Any], object]) -> Check:
    def check(value: Any, draft: int) -> None:
        if not is_valid(value):
            raise _Malformed(expected, value)

    return check


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) and value else [value]
    return all(name in TYPES for name in names)


_TEXT = _expecting("a string", lambda value: type(value) is str)
_BOOLEAN = _expecting("true or false", lambda value: type(value) is bool)
_LIST = _expecting("a list", lambda value: type(value) is list)
_NUMBER = _expecting("a number", _is_number)
_POSITIVE = _expecting("a number above 0", lambda value: _is_number(value) and value > 0)
_COUNT = _expecting("a whole number", lambda n: _is_number(n) and n >= 0 and n % 1 == 0)
_TYPE = _expecting(f"one of {', '.join(TYPES)}, or a list of them", _is_type)
_NAMES = _expecting(
    "a list of strings", lambda names: type(names) is list and all(type(n) is str for n in names)
)


def _anything(value: Any, draft: int) -> None:
    pass


def _schema(schema: Any, draft: int) -> None:
    if type(schema) is not dict:
        if type(schema) is not bool:
            raise _Malformed("a schema, which is an object", schema)
        return
    checks = KEYWORDS[draft]
    for keyword, value in schema.items():
        if keyword in checks:
            try:
                checks[keyword](value, draft)
            except _Malformed as error:
                error.path = f".{keyword}{error.path}"
                raise


def _list_of_schemas(schemas: Any, draft: int) -> None:
    if type(schemas) is not list or not schemas:
        raise _Malformed("a list of at least one schema", schemas)
    for index, schema in enumerate(schemas):
        try:
            _schema(schema, draft)
        except _Malformed as error:
            error.path = f"[{index}]{error.path}"
            raise


def _object_of(check_member: Check) -> Check:
    def check(members: Any, draft: int) -> None:
        if type(members) is not dict:
            raise _Malformed("an object", members)
        for name, member in members.items():
            try:
                check_member(member, draft)
            except _Malformed as error:
                error.path = f".{name}{error.path}"
                raise

    return check


def _schema_or(check_list: Check) -> Check:
    def check(value: Any, draft: int) -> None:
        if type(value) is list:
            check_list(value, draft)
        else:
            _schema(value, draft)

    return check


# Each row is (first draft, last draft, keywords, validator for their values).
_TABLE: list[tuple[int, int, str, Check]] = [
    (4, 2020, "type", _TYPE),
    (4, 2020, "enum", _LIST),
    (4, 2020, "$ref pattern format title description", _TEXT),
    (4, 2020, "minimum maximum", _NUMBER),
    (4, 2020, "multipleOf", _POSITIVE),
    (4, 2020, "minLength maxLength minItems maxItems minProperties maxProperties", _COUNT),
    (4, 2020, "uniqueItems", _BOOLEAN),
    (4, 2020, "required", _NAMES),
    (4, 2020, "not additionalProperties", _schema),
    (4, 2020, "allOf anyOf oneOf", _list_of_schemas),
    (4, 2020, "properties patternProperties definitions", _object_of(_schema)),
    (4, 2020, "discriminator", _anything),  # OpenAPI's, which pydantic writes
    (4, 4, "exclusiveMinimum exclusiveMaximum", _BOOLEAN),
    (4, 7, "dependencies", _object_of(_schema_or(_NAMES))),
    (4, 2019, "items", _schema_or(_list_of_schemas)),
    (4, 2019, "additionalItems", _schema),
    (6, 2020, "$id", _TEXT),
    (6, 2020, "const", _anything),
    (6, 2020, "exclusiveMinimum exclusiveMaximum", _NUMBER),
    (6, 2020, "contains propertyNames", _schema),
    (7, 2020, "if then else", _schema),
    (2019, 2019, "$recursiveRef", _TEXT),
    (2019, 2020, "$defs dependentSchemas", _object_of(_schema)),
    (2019, 2020, "dependentRequired", _object_of(_NAMES)),
    (2019, 2020, "minContains maxContains", _COUNT),
    (2019, 2020, "unevaluatedProperties unevaluatedItems", _schema),
    (2020, 2020, "$dynamicRef", _TEXT),
    (2020, 2020, "items", _schema),
    (2020, 2020, "prefixItems", _list_of_schemas),
]
KEYWORDS: dict[int, dict[str, Check]] = {
    draft: {
        keyword: check
        for first, last, keywords, check in _TABLE
        if first <= draft <= last
        for keyword in keywords.split()
    }
    for draft in DRAFTS
}


def read_schema(schema: Mapping[str, Any]) -> Schema:
    """Validate a schema. Without `$schema`, use the latest draft under which it is well formed."""
    drafts: tuple[int, ...] = _TRIED_IF_UNNAMED
    if "$schema" in schema and (named := _NAMED.fullmatch(str(schema["$schema"]))):
        drafts = (int(named[1] or named[2]),)
        if drafts[0] not in DRAFTS:
            problem = f"draft {drafts[0]} of JSON Schema is not supported"
            raise InvalidRequest(problem, code="unsupported_value")
    problems = []
    for draft in drafts:
        try:
            _schema(schema, draft)
        except _Malformed as error:
            problems.append(f"${error.path[:200]} is not valid: {error}")
        else:
            return Schema(schema, draft)
    raise InvalidRequest(problems[0])


def is_well_formed(schema: Any, draft: int) -> bool:
    try:
        _schema(schema, draft)
    except _Malformed:
        return False
    return True
