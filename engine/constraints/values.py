"""Frames that parse a value under a schema: as JSON, in Gemma's notation, or as XML parameters."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from engine.constraints.context import Context, Unsupported
from engine.constraints.dialects import Schema
from engine.constraints.frames import (
    Detour,
    Frame,
    Frames,
    Literal,
    Race,
    expect,
    spaced,
    step_all,
    win,
)
from engine.constraints.scalars import BareKey, Number, Quoting, String
from engine.constraints.schema import Array, Document, Object, canonical
from engine.constraints.shapes import Nodes, Shape, ShapeFinder, shortest_first
from engine.constraints.strings import OneOf, StringRule, rules_for

MAX_DEPTH = 400  # nesting of arrays and objects that common JSON parsers can still read
_WORDS = {b"null": None, b"true": True, b"false": False}
_PYTHON_WORDS = {b"None": None, b"True": True, b"False": False}  # as templates print them

# Takes a complete value and its JSON text, and returns the frames for what follows it.
OnValue = Callable[[Any, str], Frames]


class Notation(NamedTuple):
    quote: bytes = b'"'  # with any other quote, strings have no escapes and keys may be bare
    has_parameters: bool = False  # whether the outermost object is a list of XML elements

    @property
    def is_json(self) -> bool:
        return self.quote == b'"'


class ValueParser:
    def __init__(self, schema: Schema, notation: Notation, context: Context) -> None:
        self.finder = ShapeFinder(Document(schema, context))
        self.notation = notation
        self.context = context
        is_standard = notation == Notation()
        self.words = _WORDS if is_standard else _WORDS | _PYTHON_WORDS

    def root(self, on_value: OnValue, must_be_an_object: bool = False) -> Frames:
        root = self.finder.document.root
        nodes = (root, root.child({"type": "object"})) if must_be_an_object else (root,)

        def if_valid(value: Any, text: str) -> Frames:
            return on_value(value, text) if self.finder.accepts(nodes, value) else ()

        shapes = self.finder.shapes(nodes)
        if self.notation.has_parameters:
            return _Parameters(self, shortest_first(shapes), if_valid, depth=1).first()
        return spaced(Value(self, shapes, if_valid, depth=0))

    def string(self, closers: Sequence[bytes], then: Callable[[str], Frames]) -> Quoting:
        return Quoting(self.context, closers, then, has_escapes=closers == [b'"'])


@dataclass(slots=True)
class Value(Frame):
    """Expects the first byte of a value that has any of `shapes`."""

    parser: ValueParser
    shapes: Sequence[Shape]
    on_value: OnValue
    depth: int
    may_be_a_string: bool = True

    def step(self, byte: int) -> Frames:
        if byte in b"{[":
            is_object = byte == ord("{")
            kind = "object" if is_object else "array"
            container = _Members if is_object else _Items
            shapes = shortest_first(self._of_kind(kind))
            if not shapes or self.depth == MAX_DEPTH:
                return ()
            return container(self.parser, shapes, self.on_value, self.depth + 1).first()
        if byte in b"-0123456789":
            return step_all(self._number(), byte)
        words = [(word, value) for word, value in self.parser.words.items() if word[0] == byte]
        for word, value in words:
            if self._of_kind("null" if value is None else "boolean"):
                return Literal(word, partial(self.on_value, value, json.dumps(value))).step(byte)
        quote = self.parser.notation.quote
        if not self.may_be_a_string:
            return ()
        return Literal(quote, partial(self.string, [quote], self.on_value)).step(byte)

    def string(self, closers: Sequence[bytes], on_value: OnValue) -> Frames:
        def on_string(text: str) -> Frames:
            return on_value(text, json.dumps(text, ensure_ascii=False))

        rules = [rule for shape in self.shapes for rule in rules_for(shape)]
        return String.open(self.parser.string(closers, on_string), rules)

    def suggestions(self) -> Iterator[bytes]:
        kinds = [kind for shape in shortest_first(self.shapes) for kind in shape.kinds]
        starts = {
            "string": [self.parser.notation.quote],
            "array": [b"["],
            "object": [b"{"],
            "null": [b"null"],
            "boolean": [b"true", b"false"],
        }
        kinds = ["integer" if kind == "number" else kind for kind in kinds]
        for kind in dict.fromkeys(kinds):
            yield from starts.get(kind) or self._number()[0].suggestions()

    def _of_kind(self, kind: str) -> list[Shape]:
        self.parser.context.spend(len(self.shapes))
        return [shape for shape in self.shapes if kind in shape.kinds]

    def _number(self) -> Frames:
        shapes = self._of_kind("integer")  # every shape that allows "number" allows this too
        return (Number(shapes, self.on_value),) if shapes else ()


@dataclass(slots=True)
class _Container:
    """An open array or object, with the shapes that its contents so far still allow."""

    parser: ValueParser
    shapes: Sequence[Shape]
    on_value: OnValue
    depth: int
    texts: tuple[str, ...] = ()  # the JSON text of each item or member

    def value(self, nodes_by_shape: dict[Shape, Nodes], then: Callable[..., Frames]) -> Value:
        """Start a nested value. `then` gets the shapes that accept it, the value and its text."""
        finder = self.parser.finder

        def on_value(value: Any, text: str) -> Frames:
            pairs = nodes_by_shape.items()
            shapes = [shape for shape, nodes in pairs if finder.accepts(nodes, value)]
            return then(shapes, value, text) if shapes else ()

        self.parser.context.spend(4 * len(nodes_by_shape))
        value_shapes = (
            shape for nodes in nodes_by_shape.values() for shape in finder.shapes(nodes)
        )
        return Value(self.parser, list(dict.fromkeys(value_shapes)), on_value, self.depth)

    def close_or_continue(self, close: Frame, more: Frames, needs_more: bool) -> Frames:
        if needs_more:
            return spaced(*more, close)
        return spaced(close, Detour(more))


@dataclass(slots=True)
class _Items(_Container):
    items: tuple[Any, ...] = ()
    distinct: frozenset[Hashable] = frozenset()  # canonical items, if a shape has uniqueItems

    def first(self) -> Frames:
        return self._next(self._item())

    def _next(self, more: Frames) -> Frames:
        def close() -> Frames:
            return self.on_value(Array(self.items), f"[{', '.join(self.texts)}]")

        needs_more = len(self.items) < self.shapes[0].limits("Items")[0]
        return self.close_or_continue(Literal(b"]", close), more, needs_more)

    def _item(self) -> Frames:
        index = len(self.items)
        not_full = [shape for shape in self.shapes if index < shape.limits("Items")[1]]
        value = self.value({shape: shape.for_item(index) for shape in not_full}, self._add)
        for shape in not_full:  # suggest an item that satisfies `contains` first
            if contains := shape.children("contains"):
                value.shapes = [
                    *shape.finder.shapes(shape.for_item(index) + contains),
                    *value.shapes,
                ]
        return (value,) if value.shapes else ()

    def _add(self, shapes: list[Shape], item: Any, text: str) -> Frames:
        distinct = self.distinct
        if unique := [shape for shape in shapes if any(shape.each("uniqueItems"))]:
            if canonical(item) in distinct:
                shapes = [shape for shape in shapes if shape not in unique]
            distinct |= {canonical(item)}
        if not shapes:
            return ()
        texts = (*self.texts, text)
        items = (*self.items, item)
        after = _Items(
            self.parser,
            shapes,
            self.on_value,
            self.depth,
            texts=texts,
            items=items,
            distinct=distinct,
        )
        return after._next((Literal(b",", lambda: spaced(*after._item())),))


@dataclass(slots=True)
class _Members(_Container):
    members: tuple[tuple[str, Any], ...] = ()
    closer = b"}"

    def first(self) -> Frames:
        return self._next(self._key())

    def _later(self) -> Frames:
        return self._next((Literal(b",", lambda: spaced(*self._key())),))

    def _next(self, more: Frames) -> Frames:
        members = Object(self.members)

        def close() -> Frames:
            lacks_a_tag = all(set(shape.tags) - members.keys() for shape in self.shapes)
            if lacks_a_tag and self.parser.context.is_steered:
                return ()
            return self.on_value(members, f"{{{', '.join(self.texts)}}}")

        needs_more = all(
            shape.missing_from(members) or len(members) < shape.limits("Properties")[0]
            for shape in self.shapes
        )
        return self.close_or_continue(Literal(self.closer, close), more, needs_more)

    def _key(self) -> Frames:
        parser = self.parser
        quote = parser.notation.quote

        def after_quote(name: str) -> Frames:
            value = self._value(name)
            return expect(b":", then=lambda: value) if value else ()

        def quoted() -> Frames:
            return String.open(parser.string([quote], after_quote), self._key_rules())

        if parser.notation.is_json:
            return (Literal(quote, quoted),)
        bare = BareKey.open(parser.string([b":"], self._value), self._key_rules())
        return (*bare, Literal(quote, quoted))

    def _key_rules(self) -> list[StringRule]:
        members = dict(self.members)
        missing = [name for shape in self.shapes for name in shape.missing_from(members)]
        listed = [name for shape in self.shapes for name in shape.property_names]
        names = [name for name in dict.fromkeys([*missing, *listed]) if name not in members]
        self.parser.context.spend(len(listed) // 4)
        rules: list[StringRule] = [OneOf(names)] if names else []
        for shape in self.shapes:
            is_short = len(members) < shape.limits("Properties")[0]
            allows_unlisted = not shape.each("properties") or not shape.property_names or is_short
            allows_unlisted |= any(
                shape.each("patternProperties") + shape.each("additionalProperties")
            )
            if allows_unlisted or not self.parser.context.is_steered:
                rules += _rules_for_unlisted_keys(shape)
        return rules

    def _value(self, name: str) -> Frames:
        value = self._value_of(name, self._add)
        return spaced(value) if value else ()

    def _value_of(self, name: str, add: Callable[..., Frames]) -> Value | None:
        if any(name == earlier for earlier, _ in self.members):  # reject duplicate keys
            return None
        count = len(self.members)
        not_full = [shape for shape in self.shapes if count < shape.limits("Properties")[1]]
        found = {shape: shape.for_property(name) for shape in not_full}
        nodes_by_shape = {shape: nodes for shape, nodes in found.items() if nodes is not None}
        return self.value(nodes_by_shape, partial(add, name)) if nodes_by_shape else None

    def _add(self, name: str, shapes: list[Shape], value: Any, text: str) -> Frames:
        texts = (*self.texts, f"{json.dumps(name, ensure_ascii=False)}: {text}")
        members = (*self.members, (name, value))
        after = type(self)(
            self.parser, shapes, self.on_value, self.depth, texts=texts, members=members
        )
        return after._later()


class _Parameters(_Members):
    """Parses members written as `<parameter=NAME>`, the value on its own lines, `</parameter>`.

    Strings are unquoted, so a value is parsed both as JSON and as a raw string. JSON wins if both
    are valid.
    """

    closer = b"</function>"
    _CLOSERS = (b"\n</parameter>", b"</parameter>")

    def first(self) -> Frames:
        def name() -> Frames:
            return String.open(self.parser.string([b">"], self._value), self._key_rules())

        return self._next((Literal(b"<parameter=", name),))

    _later = first

    def _value(self, name: str) -> Frames:
        if not (value := self._value_of(name, self._add)):
            return ()

        def on_json(parsed: Any, text: str) -> Frames:
            after = value.on_value(parsed, text)
            return expect(self._CLOSERS[1], then=lambda: win(after)) if after else ()

        def raw_string() -> Frames:
            return value.string(self._CLOSERS, lambda raw, text: win(value.on_value(raw, text)))

        as_json = Value(self.parser, value.shapes, on_json, self.depth, may_be_a_string=False)
        return (Race((*spaced(as_json), _AfterAnyNewline(raw_string()))),)


@dataclass(slots=True)
class _AfterAnyNewline(Frame):
    frames: Frames

    def step(self, byte: int) -> Frames:
        return self.frames if byte == ord("\n") else step_all(self.frames, byte)

    def suggestions(self) -> Sequence[bytes]:
        return [b"\n"]


def _rules_for_unlisted_keys(shape: Shape) -> list[StringRule]:
    finder = shape.finder
    name_shapes = finder.shapes(shape.children("propertyNames"))
    rules = []
    patterns = [pattern for schemas in shape.each("patternProperties") for pattern in schemas]
    for pattern in patterns:
        try:
            matcher = finder.document.matcher(pattern)
        except Unsupported as error:
            finder.context.problem = str(error)
            continue
        rules += [rule for name_shape in name_shapes for rule in rules_for(name_shape, [matcher])]
    if not any(schema is False for schema in shape.each("additionalProperties")):
        rules += [rule for name_shape in name_shapes for rule in rules_for(name_shape)]
    return rules
