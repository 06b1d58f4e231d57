"""This module builds a JSON Schema in a graph, so that every text of it is valid.

A schema may be narrowed, and never widened. A value must meet a list of parts and fail a list of
rivals. Where that cannot be built, an optional value is left out, and any other is impossible.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from engine.constraints import strings
from engine.constraints.drafts import Impossible, Part
from engine.constraints.graph import Fragment
from engine.constraints.notation import Notation
from engine.constraints.numbers import Bound, numbers
from engine.constraints.objects import ObjectBuilder
from engine.constraints.place import KEYWORDS, Parts, Place
from engine.constraints.regex import compile_regex
from engine.constraints.text import DEAD, TooLarge
from engine.errors import InvalidRequest
from engine.text.formats import BARE_KEY

_MOST_VALUES, _DEEPEST = 12_000, 40
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_REFUSED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems")

Option = tuple[Parts, Parts]  # what a value must then meet, and what it must fail


class Reach(NamedTuple):
    """A schema that is too large is tried again with less reach."""

    repeats: int  # of a recursive reference
    open_depth: int = 2  # of arrays and objects, in a value that the schema leaves open
    depth: int = _DEEPEST  # below which only what is required is written


REACHES = [Reach(8), Reach(4), Reach(2), Reach(1), Reach(1, 1), Reach(0, 1)]
REACHES += [Reach(0, 1, depth) for depth in (5, 4, 3, 2, 1)]


class SchemaBuilder:
    def __init__(self, notation: Notation, reach: Reach) -> None:
        self.notation, self.graph, self.reach, self._built = notation, notation.graph, reach, 0
        self.left_out: dict[str, str] = {}  # what we could not build, by its path

    def value(
        self, place: Place, new: Parts | None = None, choices: Sequence[list[Option]] = ()
    ) -> Fragment:
        """`new` has the parts that are not yet taken apart. By default that is all of them."""
        self._built += 1
        if self._built > _MOST_VALUES:
            raise TooLarge
        if new is None:
            place, new = replace(place, parts=()), place.parts
        try:
            with self.graph.attempt():
                return self._value(place, new, list(choices))
        except Impossible as error:
            error.path = error.path or place.path
            raise

    def _value(self, place: Place, new: Parts, choices: list[list[Option]]) -> Fragment:
        if place.depth > _DEEPEST:
            raise Impossible(f"it nests more than {_DEEPEST} deep", True)
        for part in self.included(new):
            if part.schema is False:
                raise Impossible("a schema of false has no value")
            for keyword in filter(part.has, _REFUSED):
                raise Impossible(f"{keyword} is not supported", True)
            if place.parts and part.get("unevaluatedProperties", True) is not True:
                raise Impossible("unevaluatedProperties is supported only outermost", True)
            rivals = (part.child(part.get("not")),) if part.has("not") else ()
            place = replace(place, parts=(*place.parts, part), rivals=(*place.rivals, *rivals))
            choices += self._choices(part)
        if (values := place.listed()) is not None:
            return self._constants(place, values)
        if choices:
            places = ((replace(place, rivals=(*place.rivals, *no)), yes) for yes, no in choices[0])
            return self._any_of(partial(self.value, *each, choices[1:]) for each in places)
        return self._any_of(partial(self._typed, place, kind) for kind in self._kinds(place))

    def included(self, parts: Iterable[Part]) -> list[Part]:
        return [each for part in parts for each in part.with_includes(self.reach.repeats)]

    def _choices(self, part: Part) -> Iterator[list[Option]]:
        if part.has("anyOf"):
            yield [((part.child(each),), ()) for each in part.get("anyOf")]
        if options := tuple(map(part.child, part.get("oneOf", ()))):
            yield [((own,), options[:n] + options[n + 1 :]) for n, own in enumerate(options)]
        if part.has("if"):
            test, then, else_ = (part.child(part.get(k, True)) for k in ("if", "then", "else"))
            yield [((test, then), ()), ((else_,), (test,))]
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, need in part.get(keyword, {}).items():
                present = part.child({"required": need} if isinstance(need, list) else need)
                options_: list[Option] = [
                    ((present,), ()),
                    ((), (part.child({"required": [name]}),)),
                ]
                # Each doubles the object, so one that is too large makes do with the first.
                yield options_ if self.reach.depth == _DEEPEST else options_[:1]

    def _any_of(self, makers: Iterable[Callable[[], Fragment]]) -> Fragment:
        fragments, errors = [], []
        for make in makers:
            try:
                with self.graph.attempt():
                    fragments.append(make())
            except Impossible as error:
                errors.append(error)
        if not fragments:
            raise max(
                errors, key=lambda e: e.is_ours, default=Impossible("its types exclude each other")
            )
        self.left_out |= {error.path: error.why for error in errors if error.is_ours and error.path}
        return fragments[0] if len(fragments) == 1 else self.graph.either(fragments)

    def optional(self, place: Place) -> Fragment | None:
        try:
            if place.depth > self.reach.depth:
                raise Impossible("the schema is too large", True)
            return self.value(place)
        except Impossible as error:
            if error.is_ours:
                self.left_out[error.path or place.path] = error.why
            return None

    def _constants(self, place: Place, values: Iterable[Any]) -> Fragment:
        if not (valid := place.valid(values)):
            raise Impossible("no value of an enum is valid under the keywords beside it")
        return self.notation.constants(valid)

    def _kinds(self, place: Place) -> list[str]:
        if not place.each("type"):
            hinted = [kind for kind, own in KEYWORDS.items() if any(map(place.each, own))]
            is_deepest = place.open_depth >= self.reach.open_depth
            return hinted or [k for k in _TYPES[: 5 if is_deepest else 7] if k != "integer"]
        kinds = [kind for kind in _TYPES if all(_allows(each, kind) for each in place.each("type"))]
        return [kind for kind in kinds if kind != "integer" or "number" not in kinds]

    def _typed(self, place: Place, kind: str) -> Fragment:
        if kind in ("boolean", "null"):
            return self._constants(place, [True, False] if kind == "boolean" else [None])
        place = replace(place, rivals=tuple(r for r in place.rivals if not self.never(r, kind)))
        if kind == "object":
            return ObjectBuilder(self).build(place)
        if kind == "array":
            return self._array(place)
        if place.rivals:
            raise Impossible(f"not, oneOf or if is not supported where two {kind}s overlap", True)
        try:
            return self.string(place) if kind == "string" else self._number(place, kind)
        except InvalidRequest as error:
            raise Impossible(str(error), True) from None

    def never(self, rival: Part, kind: str) -> bool:
        """Say whether every value of that type fails it."""
        for part in self.included([rival]):
            values = [part.get("const")] if part.has("const") else part.get("enum")
            wide = "number" if kind == "integer" else kind
            if (
                part.schema is False
                or not any(
                    _allows(part.get("type", k), k)
                    for k in (kind, kind.replace("number", "integer"))
                )
                or (values and not any(part.document.validator.is_type(v, wide) for v in values))
                or any(
                    all(self.never(part.child(o), kind) for o in part.get(k))
                    for k in ("anyOf", "oneOf")
                    if part.has(k)
                )
            ):
                return True
        return False

    def _number(self, place: Place, kind: str) -> Fragment:
        bounds: dict[str, list[Bound]] = {"minimum": [], "maximum": []}
        for part in place.parts:
            for name, found in bounds.items():
                exclusive = part.get(f"exclusive{name.title()}", False)  # a switch, in draft 4
                found += [Bound(part.get(name), exclusive is True)] * part.has(name)
                found += [Bound(exclusive, True)] * (not isinstance(exclusive, bool))
        low = max(bounds["minimum"], default=None)
        high = min(
            bounds["maximum"], key=lambda each: (each.value, not each.is_exclusive), default=None
        )
        try:
            automaton = numbers(kind == "integer", low, high, tuple(place.each("multipleOf")))
        except TooLarge:
            raise Impossible("its multipleOf has too many digits", True) from None
        if automaton.start == DEAD:
            raise Impossible("no number of up to 15 digits lies between its minimum and maximum")
        return self.notation.scalar(automaton)

    def string(self, place: Place, is_key: bool = False) -> Fragment:
        (least, limit), escaped = place.limits("Length"), self.notation.is_json
        most = None if limit > 2**31 else int(limit)
        patterns, formats = (tuple(place.each(keyword)) for keyword in ("pattern", "format"))
        is_unique = place.is_unique
        if is_unique:
            least = max(least, 1)
        try:
            inside = strings.strings(patterns, formats, least, most, escaped)
        except TooLarge:
            raise Impossible("its pattern or minLength is too large", True) from None
        if inside.start == DEAD or strings.fewest(inside, escaped)[inside.start] > limit:
            raise Impossible("no text can match its pattern and its lengths")
        if is_key and not escaped and most is None:
            return self.notation.scalar(inside.meet(compile_regex(BARE_KEY)))
        return self.notation.string(inside, most, is_unique)

    def _array(self, place: Place) -> Fragment:
        least, most = place.limits("Items")
        always = place.children("contains")  # which every item is made to meet
        if always:
            least = max(least, *(int(part.get("minContains", 1)) for part in place.parts))
            most = min([most, *place.each("maxContains")])
        rivals = tuple(map(self._rival_of_items, place.rivals))
        heads = max((len(_tuple_of(part)[0]) for part in place.parts), default=0)
        least = max(least, 1 if rivals else 0, int(min(heads, most)))
        if least > most:
            raise Impossible("it needs more items than it may have")

        def item(n: int) -> Place:
            own = (
                part.child([*first[n:], rest][0])
                for part in place.parts
                for first, rest in [_tuple_of(part)]
            )
            return place.inner(f"[{n}]", (*own, *always), rivals)

        if any(place.each("uniqueItems")) and most > 1:
            return self._set(item(0), least, most, is_tuple=heads > 0)
        items = [self.value(item(n)) for n in range(least)]
        repeats = least > heads  # or else the last item is one of the tuple's own
        if (
            not repeats
            and least < most
            and not (heads and all(p.schema is True for p in item(heads).parts))
        ):
            items += filter(None, [self.optional(item(least))])
            repeats = len(items) > least
        return self.notation.row_of("[]", items, least, most - len(items) if repeats else 0)

    def _rival_of_items(self, rival: Part) -> Part:
        for part in self.included([rival]):
            first, rest = _tuple_of(part)
            if not first and rest is not True:
                return part.child(rest)
        raise Impossible("not, oneOf or if is not supported where two arrays overlap", True)

    def _set(self, item: Place, least: int, most: float, is_tuple: bool) -> Fragment:
        whole = replace(item, parts=tuple(self.included(item.parts)))
        if least > 1 or is_tuple:
            raise Impossible("uniqueItems is not supported with minItems above 1, or a tuple", True)
        values = whole.listed()
        if values is not None and len(values) <= most:  # any of them, in their order
            valid = whole.valid(values)
            unlike = [value for n, value in enumerate(valid) if value not in valid[:n]]
            if least and not unlike:
                raise Impossible("no value of an enum is valid under the keywords beside it")
            members = [(self.notation.constants([value]), False) for value in unlike]
            return self.notation.some_of("[]", members, bool(least))
        # Only free text can always be changed so that it differs from the items before it.
        is_free = whole.each("type") == ["string"] and whole.limits("Length")[1] > 32
        is_free &= not any(
            map(whole.each, ("pattern", "format", "enum", "const", "anyOf", "oneOf"))
        )
        item = replace(item, is_unique=is_free)
        items = list(filter(None, [self.value(item) if least else self.optional(item)]))
        return self.notation.row_of(
            "[]", items, least, most - 1 if is_free else 0, not is_free, is_free
        )

    def is_possible(self, place: Place) -> bool:
        left_out = dict(self.left_out)
        try:
            with self.graph.attempt(keep=False):
                return bool(self.value(place))
        except Impossible:
            return False
        finally:
            self.left_out = left_out


def _allows(types: str | list[str], kind: str) -> bool:
    named = [types] if isinstance(types, str) else types
    return kind in named or (kind == "integer" and "number" in named)


def _tuple_of(part: Part) -> tuple[list[Any], Any]:
    """Give the schemas of an array's first items, and that of the rest."""
    items = part.get("items", True)
    if isinstance(items, list):  # as up to draft 2019
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
