"""A JSON Schema as a graph of lazily built nodes, which validate complete values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

from engine.constraints.context import Context, Unsupported
from engine.constraints.dialects import KEYWORDS, Schema, is_well_formed
from engine.constraints.regex import Matcher, program_of
from engine.constraints.string_formats import FORMATS


class Container:
    """A parsed array or object. It caches each node's verdict, so no node validates it twice."""

    @cached_property
    def verdicts(self) -> dict[SchemaNode, bool]:
        return {}


class Object(Container, dict[str, Any]):
    pass


class Array(Container, list[Any]):
    pass


def type_of(value: Any) -> str:
    if isinstance(value, dict):
        return "object"
    if isinstance(value, list):
        return "array"
    scalar_types = {str: "string", bool: "boolean", int: "integer", float: "number"}
    return scalar_types.get(type(value), "null")


def canonical(value: Any) -> Hashable:
    """Return a hashable key for JSON equality, under which 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, canonical(member)) for key, member in value.items())
    if isinstance(value, list):
        return ("array", *map(canonical, value))
    return ("boolean", value) if isinstance(value, bool) else value


class Document:
    """Caches the nodes of one schema, and the matchers for its patterns."""

    def __init__(self, schema: Schema, context: Context) -> None:
        self.schema = schema
        self.context = context
        self._nodes: dict[int, SchemaNode] = {}
        self._matchers: dict[tuple[str, bool], Matcher] = {}
        self.root = self.node(schema.json, None)

    def node(self, json: Any, parent: SchemaNode | None, resolver: Any = None) -> SchemaNode:
        if id(json) not in self._nodes:
            self._nodes[id(json)] = SchemaNode(json, self, parent, resolver)
        return self._nodes[id(json)]

    def matcher(self, pattern: str, is_searched: bool = True) -> Matcher:
        key = pattern, is_searched
        if key not in self._matchers:
            program = program_of(pattern, is_searched)
            self.context.spend(len(program.instructions))
            self._matchers[key] = Matcher(program, self.context)
        return self._matchers[key]


class SchemaNode:
    """One schema object. Its `keywords` are normalized to the latest draft."""

    def __init__(
        self, json: Any, document: Document, parent: SchemaNode | None, resolver: Any
    ) -> None:
        self.json = json
        self.document = document
        self.keywords = _normalized_keywords(json, document.schema.draft)
        self._parent = parent
        self._given_resolver = resolver

    def child(self, json: Any) -> SchemaNode:
        return self.document.node(json, self)

    def children(self, keyword: str) -> list[SchemaNode]:
        return [self.child(schema) for schema in self.keywords.get(keyword, ())]

    @cached_property
    def _resolver(self) -> Any:
        """The `$ref` resolver for this node's base URI. It never fetches remote schemas."""
        from referencing import Registry, jsonschema  # imported late: most schemas have no $ref

        if self._given_resolver:
            return self._given_resolver
        draft = self.document.schema.draft
        name = {2019: "DRAFT201909", 2020: "DRAFT202012"}.get(draft, f"DRAFT{draft}")
        resource = getattr(jsonschema, name).create_resource(self.json)
        if self._parent:
            return self._parent._resolver.in_subresource(resource)
        return Registry().resolver_with_root(resource)

    @cached_property
    def included(self) -> list[SchemaNode]:
        """The other nodes that a value must satisfy: the targets of `$ref` and `allOf`."""
        for keyword in self.keywords.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise Unsupported(f"{keyword} is not supported")
        if "$ref" not in self.keywords:
            return self.children("allOf")
        reference = self.keywords["$ref"]
        try:
            found = self._resolver.lookup(reference)
        except Exception:  # a pointer can lead anywhere, and fail in any way
            found = None
        if not found or not is_well_formed(found.contents, self.document.schema.draft):
            raise Unsupported(f"$ref {reference[:100]} is no schema within this one")
        return [self.document.node(found.contents, None, found.resolver), *self.children("allOf")]

    @cached_property
    def listed(self) -> dict[Hashable, Any]:
        """The values of `enum`, by their canonical form."""
        return {canonical(value): value for value in self.keywords["enum"]}

    def patterns(self) -> list[Matcher]:
        """Return the matchers that a string must pass. `format` is not checked with an `enum`."""
        keywords = self.keywords
        matchers = [self.document.matcher(keywords["pattern"])] if "pattern" in keywords else []
        if keywords.get("format") in FORMATS and "enum" not in keywords:
            regexes = FORMATS[keywords["format"]].valid
            matchers += [self.document.matcher(regex, is_searched=False) for regex in regexes]
        return matchers

    def for_property(self, name: str) -> list[SchemaNode]:
        keywords = self.keywords
        schemas = [
            schema
            for pattern, schema in keywords.get("patternProperties", {}).items()
            if self.document.matcher(pattern).matches(name)
        ]
        if name in keywords.get("properties", ()):
            schemas.append(keywords["properties"][name])
        if not schemas and "additionalProperties" in keywords:
            schemas.append(keywords["additionalProperties"])
        return [self.child(schema) for schema in schemas]

    def for_item(self, index: int) -> list[SchemaNode]:
        if index < len(self.keywords.get("prefixItems", ())):
            return [self.child(self.keywords["prefixItems"][index])]
        return [self.child(self.keywords["items"])] if "items" in self.keywords else []

    def accepts(self, value: Any) -> bool:
        """Validate a value. Raise `Unsupported` if the result depends on something unsupported."""
        if not self.keywords:
            return self.json is not False
        if not isinstance(value, Container):
            return self._accepts(value)
        if self not in value.verdicts:
            value.verdicts[self] = self._accepts(value)
        return value.verdicts[self]

    def _accepts(self, value: Any) -> bool:
        keywords = self.keywords
        self.document.context.spend(4)
        kind = type_of(value)
        if kind == "number" and value.is_integer() and self.document.schema.draft > 4:
            kind = "integer"
        if "type" in keywords and kind not in keywords["type"]:
            return False
        if "enum" in keywords and canonical(value) not in self.listed:
            return False
        if kind in _CHECKS_BY_TYPE and not _CHECKS_BY_TYPE[kind](self, value):
            return False
        if "anyOf" in keywords and not any(self._accepting_options("anyOf", value)):
            return False
        if "oneOf" in keywords and sum(n.accepts(value) for n in self.children("oneOf")) != 1:
            return False
        if "not" in keywords and self.child(keywords["not"]).accepts(value):
            return False
        if not all(node.accepts(value) for node in self._applying_to(value)):
            return False
        if unevaluated_node := self._for_unevaluated(value):
            return all(unevaluated_node.accepts(value[key]) for key in self._unevaluated(value))
        return True

    def _accepting_options(self, keyword: str, value: Any) -> Iterator[SchemaNode]:
        """Yield the options under `keyword` that accept a value, skipping unsupported ones."""
        for option in self.children(keyword):
            try:
                if option.accepts(value):
                    yield option
            except Unsupported:
                continue

    def _applying_to(self, value: Any) -> list[SchemaNode]:
        """Return the other nodes that apply to this value itself, as opposed to its children."""
        keywords = self.keywords
        nodes = list(self.included)
        if "if" in keywords:
            if (test := self.child(keywords["if"])).accepts(value):
                nodes += [test, self.child(keywords.get("then", True))]
            else:
                nodes.append(self.child(keywords.get("else", True)))
        if isinstance(value, dict):
            dependent = keywords.get("dependentSchemas", {})
            nodes += [self.child(schema) for name, schema in dependent.items() if name in value]
        return nodes

    def _for_unevaluated(self, value: Any) -> SchemaNode | None:
        keyword = "unevaluatedProperties" if isinstance(value, dict) else "unevaluatedItems"
        is_used = isinstance(value, Container) and keyword in self.keywords
        return self.child(self.keywords[keyword]) if is_used else None

    def _unevaluated(self, value: Any) -> set[Any]:
        """Return the keys or indices that neither this node nor its subschemas have evaluated."""
        self.document.context.spend(len(value))
        if isinstance(value, dict):
            keys: set[Any] = {name for name in value if not self.for_property(name)}
        else:
            keys = {index for index in range(len(value)) if not self.for_item(index)}
            if "contains" in self.keywords:
                contains = self.child(self.keywords["contains"])
                keys = {index for index in keys if not contains.accepts(value[index])}
        options = [
            *self._accepting_options("anyOf", value),
            *self._accepting_options("oneOf", value),
        ]
        for node in (*self._applying_to(value), *options):
            keys &= set() if node._for_unevaluated(value) else node._unevaluated(value)
        return keys

    def _has_size(self, value: Any, noun: str) -> bool:
        minimum = self.keywords.get(f"min{noun}", 0)
        return minimum <= len(value) <= self.keywords.get(f"max{noun}", len(value))

    def _accepts_string(self, text: str) -> bool:
        return self._has_size(text, "Length") and all(p.matches(text) for p in self.patterns())

    def _accepts_number(self, number: float) -> bool:
        keywords = self.keywords
        if any(
            name in keywords and not compare(number, keywords[name]) for name, compare in _BOUNDS
        ):
            return False
        # Use exact arithmetic, because in floating point 19.99 is not a multiple of 0.01.
        return "multipleOf" not in keywords or not exact(number) % exact(keywords["multipleOf"])

    def _accepts_array(self, items: list[Any]) -> bool:
        keywords = self.keywords
        if not self._has_size(items, "Items"):
            return False
        if keywords.get("uniqueItems") and len(set(map(canonical, items))) < len(items):
            return False
        if "contains" in keywords:
            count = sum(map(self.child(keywords["contains"]).accepts, items))
            if not keywords.get("minContains", 1) <= count <= keywords.get("maxContains", count):
                return False
        return all(
            node.accepts(item) for index, item in enumerate(items) for node in self.for_item(index)
        )

    def _accepts_object(self, members: dict[str, Any]) -> bool:
        keywords = self.keywords
        if not self._has_size(members, "Properties") or self.missing_from(members):
            return False
        if not all(map(self.child(keywords.get("propertyNames", True)).accepts, members)):
            return False
        return all(
            node.accepts(value)
            for name, value in members.items()
            for node in self.for_property(name)
        )

    def missing_from(self, members: dict[str, Any]) -> list[str]:
        required = list(self.keywords.get("required", ()))
        for name, others in self.keywords.get("dependentRequired", {}).items():
            if name in members:
                required += others
        return [name for name in required if name not in members]


_CHECKS_BY_TYPE: dict[str, Callable[[SchemaNode, Any], bool]] = {
    "string": SchemaNode._accepts_string,
    "number": SchemaNode._accepts_number,
    "integer": SchemaNode._accepts_number,
    "array": SchemaNode._accepts_array,
    "object": SchemaNode._accepts_object,
}
_BOUNDS = (
    ("minimum", operator.ge),
    ("maximum", operator.le),
    ("exclusiveMinimum", operator.gt),
    ("exclusiveMaximum", operator.lt),
)


def exact(number: float) -> Fraction:
    """Return the exact decimal value of a number as written, instead of the nearest float."""
    return Fraction(repr(number))


def _normalized_keywords(json: Any, draft: int) -> dict[str, Any]:
    """Return the keywords that `draft` defines, translated to the latest draft."""
    if isinstance(json, bool):
        return {}
    if "$ref" in json and draft <= 7:  # these drafts ignore the siblings of $ref
        return {"$ref": json["$ref"]}
    keywords = {name: value for name, value in json.items() if name in KEYWORDS[draft]}
    if "type" in keywords:
        types = {json["type"]} if isinstance(json["type"], str) else set(json["type"])
        keywords["type"] = types | {"integer"} if "number" in types else types
    if "const" in keywords:
        only = canonical(keywords.pop("const"))
        listed = keywords.get("enum", [json["const"]])
        keywords["enum"] = [value for value in listed if canonical(value) == only]
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords["additionalItems"]
    for name, dependency in keywords.pop("dependencies", {}).items():
        modern = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
        keywords.setdefault(modern, {})[name] = dependency
    if draft == 4:
        for bound in ("minimum", "maximum"):
            exclusive = f"exclusive{bound.title()}"
            if keywords.pop(exclusive, False) and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
    return keywords
