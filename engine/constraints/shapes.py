"""A shape is one way to satisfy a schema: a list of nodes, with one option of each union chosen.

While a value is being written, the checker tracks the shapes that it can still have. Shapes reject
an invalid value early and suggest how to complete it. They can be too permissive, because they
ignore `not` and similar keywords, so the nodes validate the value once it is complete.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from engine.constraints.context import Unsupported
from engine.constraints.schema import Document, SchemaNode, type_of

# Types, shortest value first. A node with no `type` prefers the type that its keywords imply.
_KINDS = ("integer", "number", "string", "array", "object", "null", "boolean")
_HINTS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
}
_MAX_SHAPES = 64  # beyond this many, a value's remaining unions are not expanded
_SIZING_DEPTH = 5
_UNKNOWN_SIZE = 100

Nodes = tuple[SchemaNode, ...]
Shapes = tuple["Shape", ...]


class ShapeFinder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.context = document.context
        self._by_nodes: dict[Nodes, Shapes] = {}
        self._problems: dict[Nodes, str] = {}  # why an option of these nodes was dropped
        self._shapes: dict[frozenset[SchemaNode], Shape] = {}
        self._unions: dict[SchemaNode, list[list[Nodes]]] = {}

    def shapes(self, nodes: Nodes) -> Shapes:
        """Return the shapes that satisfy all of `nodes`."""
        if nodes not in self._by_nodes:
            self._by_nodes[nodes] = tuple(dict.fromkeys(self._expand(nodes)))
        self.context.problem = self._problems.get(nodes, self.context.problem)
        return self._by_nodes[nodes]

    def accepts(self, nodes: Iterable[SchemaNode], value: Any) -> bool:
        try:
            return all(node.accepts(value) for node in nodes)
        except Unsupported as error:
            self.context.problem = str(error)
            return False

    def _expand(self, nodes: Nodes) -> list[Shape]:
        found: list[Shape] = []
        # Each entry is (nodes chosen so far, nodes to add, unions still to expand).
        pending: list[tuple[Nodes, Nodes, list[list[Nodes]]]] = [((), nodes, [])]
        while pending:
            chosen, added, unions = pending.pop()
            try:
                new = _with_included(added, chosen)
            except Unsupported as error:
                self._problems[nodes] = str(error)
                continue
            chosen += new
            self.context.spend(4 + len(chosen))
            unions = unions + [union for node in new for union in self._unions_of(node)]
            shape = self._shapes.setdefault(frozenset(chosen), Shape(chosen, self))
            if not shape.kinds:
                continue
            if unions and len(found) < _MAX_SHAPES:
                pending += [(chosen, option, unions[1:]) for option in reversed(unions[0])]
            else:
                found.append(shape)
        return found

    def _unions_of(self, node: SchemaNode) -> list[list[Nodes]]:
        if node in self._unions:
            return self._unions[node]
        keywords = node.keywords
        options = [keywords[name] for name in ("anyOf", "oneOf") if name in keywords]
        if any(isinstance(value, dict | list) for value in keywords.get("enum", ())):
            options.append([self._schema_for_value(value) for value in keywords["enum"]])
        unions: list[list[Nodes]] = []
        for schemas in options:
            unions.append([(node.child(schema),) for schema in schemas])
        if "if" in keywords:
            test = node.child(keywords["if"])
            then = node.child(keywords.get("then", True))
            otherwise = node.child(keywords.get("else", True))
            unions.append([(test, then), (otherwise,)])
        for name, schema in keywords.get("dependentSchemas", {}).items():
            absent = node.child({"properties": {name: False}})
            unions.append([(absent,), (node.child(schema),)])
        self._unions[node] = unions
        return unions

    def _schema_for_value(self, value: Any) -> dict[str, Any]:
        """Return a schema that matches only `value`, in the document's own draft."""
        if isinstance(value, dict):
            members = {name: {"enum": [member]} for name, member in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            return {"type": "object", "properties": members} | closed
        if isinstance(value, list):
            keyword = "prefixItems" if self.document.schema.draft == 2020 else "items"
            items = [{"enum": [member]} for member in value]
            return {"type": "array", keyword: items, "minItems": len(value), "maxItems": len(value)}
        return {"enum": [value]}


def _with_included(nodes: Nodes, known: Nodes) -> Nodes:
    found = dict.fromkeys(known)
    pending = list(nodes)
    for node in pending:  # the list grows during iteration
        if node not in found:
            found[node] = None
            pending += node.included
    return tuple(found)[len(known) :]


class Shape:
    def __init__(self, nodes: Nodes, finder: ShapeFinder) -> None:
        self.nodes = nodes
        self.finder = finder
        self.string_rules: Any = None  # cached by `strings.rules_for`
        self._sizes: dict[int, float] = {}
        self._properties: dict[str, Nodes | None] = {}

    def each(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def children(self, keyword: str) -> Nodes:
        return tuple(n.child(n.keywords[keyword]) for n in self.nodes if keyword in n.keywords)

    def limits(self, noun: str) -> tuple[int, float]:
        minimum = max(self.each(f"min{noun}"), default=0)
        return int(minimum), min(self.each(f"max{noun}"), default=math.inf)

    @cached_property
    def listed(self) -> list[Any] | None:
        """The shortest of its enums, if it has any."""
        return min(self.each("enum"), key=len, default=None)

    @cached_property
    def kinds(self) -> list[str]:
        """The types that a value may have, in the order in which to try them."""
        if any(node.json is False for node in self.nodes):
            return []
        allowed = set(_KINDS).intersection(*self.each("type"))
        if self.listed is not None:
            listed = set(map(type_of, self.listed))
            if listed & {"integer", "number"}:
                listed |= {"integer", "number"}
            allowed &= listed
        keywords = {keyword for node in self.nodes for keyword in node.keywords}
        hinted = [kind for kind, hints in _HINTS.items() if hints & keywords]
        return [kind for kind in dict.fromkeys([*hinted, *_KINDS]) if kind in allowed]

    @cached_property
    def property_names(self) -> list[str]:
        names: list[str] = []
        for declared in self.each("properties") + self.each("required"):
            names += declared
        return list(dict.fromkeys([*names, *self.tags]))

    @cached_property
    def tags(self) -> list[str]:
        """The discriminator properties, by which clients such as pydantic pick a union option."""
        discriminators = [value for value in self.each("discriminator") if type(value) is dict]
        names = [discriminator.get("propertyName") for discriminator in discriminators]
        return [name for name in names if type(name) is str and self.for_property(name) is not None]

    def missing_from(self, members: dict[str, Any]) -> list[str]:
        tags = [name for name in self.tags if name not in members]
        return [*tags, *(name for node in self.nodes for name in node.missing_from(members))]

    def for_property(self, name: str) -> Nodes | None:
        """Return the nodes that a property's value must satisfy, or None if it is not allowed."""
        if name not in self._properties:
            finder = self.finder
            try:
                nodes = tuple(child for node in self.nodes for child in node.for_property(name))
                is_allowed = finder.accepts(self.children("propertyNames"), name)
            except Unsupported as error:
                finder.context.problem = str(error)
                is_allowed = False
            self._properties[name] = nodes if is_allowed and finder.shapes(nodes) else None
        return self._properties[name]

    def for_item(self, index: int) -> Nodes:
        return tuple(child for node in self.nodes for child in node.for_item(index))

    def size(self, depth: int = _SIZING_DEPTH) -> float:
        """Estimate the length of the shortest value, so that endings avoid recursive options."""
        if depth not in self._sizes:
            self._sizes[depth] = self._size_of(self.kinds[0], depth) if depth else _UNKNOWN_SIZE
        return self._sizes[depth]

    def _size_of(self, kind: str, depth: int) -> float:
        def min_size(nodes: Nodes | None) -> float:
            shapes = () if nodes is None else self.finder.shapes(nodes)
            return min((shape.size(depth - 1) for shape in shapes), default=math.inf)

        if kind == "object":
            names = self.missing_from({})
            return 2 + sum(len(name) + 4 + min_size(self.for_property(name)) for name in names)
        if kind == "array" and (count := self.limits("Items")[0]):
            return 2 + count * min_size(self.for_item(0))
        if kind in ("string", "array"):
            return 2 + self.limits("Length")[0]
        return 4


def shortest_first(shapes: Sequence[Shape]) -> Sequence[Shape]:
    return sorted(shapes, key=Shape.size) if len(shapes) > 1 else shapes
