"""This module compiles a regex in Python's syntax to the smallest automaton over UTF-8 bytes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from engine.constraints.graph import Fragment, Graph
from engine.constraints.text import MOST_IN_A_SCALAR, ByteAutomaton, TooLarge
from engine.errors import InvalidRequest

Ranges = list[tuple[int, int]]  # both ends included
_EVERYTHING: Ranges = [(0, 0x10FFFF)]
_SURROGATES: Ranges = [(0xD800, 0xDFFF)]
_NEED_ESCAPES: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]  # in a JSON string
_ESCAPES = dict(zip('"\\\b\f\n\r\t/', '"\\bfnrt/', strict=True))
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_NAMES = {
    "ASSERT": "lookaround", "ASSERT_NOT": "lookaround", "FAILURE": "lookaround",
    "GROUPREF": "a back-reference", "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group", "POSSESSIVE_REPEAT": "a possessive repeat",
}  # fmt: skip


@functools.lru_cache(maxsize=256, typed=True)
def compile_regex(pattern: str, escaped: bool = False) -> ByteAutomaton:
    """Match the whole text. If it is `escaped`, that is spelled as the inside of a JSON string."""
    tree = _parse(pattern)
    return _Builder(Graph(), tree.state.flags, escaped).automaton(tree).minimized()


@functools.lru_cache(maxsize=256, typed=True)
def compile_pattern(pattern: str, escaped: bool) -> ByteAutomaton:
    """Match the strings in which a schema's pattern is found, or as many as will compile."""
    tree = _parse(re.sub(r"\(\?<\w+>", "(?:", pattern))  # which is how JavaScript names a group

    def compiled(nodes: Any, opens: bool) -> ByteAutomaton:
        try:
            graph = Graph(4 * MOST_IN_A_SCALAR)
            found = _Builder(graph, tree.state.flags, escaped, True).automaton(nodes, opens)
            if len(found.next) > MOST_IN_A_SCALAR:
                raise TooLarge
            return found.minimized()
        except TooLarge:
            if not opens:
                raise
            return compiled(nodes, False)

    # A lookahead right after ^ is one more pattern that the string must have, or must lack.
    nodes, looks = list(tree), []
    is_anchored = bool(nodes) and nodes[0][0].name == "AT" and "BEGINNING" in nodes[0][1].name
    while is_anchored and nodes[1:] and "ASSERT" in nodes[1][0].name and nodes[1][1][0] == 1:
        looks.append(nodes.pop(1))
    automaton = compiled(nodes, True)
    for kind, (_, inner) in looks:
        if is_opposed := kind.name == "ASSERT_NOT":  # elsewhere, we match too little to negate
            automaton = automaton.meet(compile_regex("[ -~]*", escaped))
        automaton = automaton.meet(compiled(inner, False), is_opposed)
    return automaton


def _parse(pattern: str) -> Any:
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise InvalidRequest(f"{pattern[:80]!r} is no regular expression: {error}") from None


@dataclass(frozen=True)
class _Builder:
    """Each `add` goes on from a state, and gives the next."""

    graph: Graph
    flags: int
    escaped: bool
    closes: bool = False  # whether any text may follow a match that is not anchored
    opens: bool = False  # or come before it

    def automaton(self, nodes: Any, opens: bool = False) -> ByteAutomaton:
        start = self.graph.state()
        end = replace(self, opens=opens).add_all(nodes, start, True, True)
        return self.graph.determinized(Fragment(start, end))

    def add_all(self, nodes: Any, state: int, first: bool, last: bool) -> int:
        """Add the nodes. For anchors, `first` and `last` say if they begin and end the text."""
        if self.flags & re.IGNORECASE:
            raise InvalidRequest("the flag i is not supported; write [aA] for either case")
        for index, (kind, value) in enumerate(nodes):
            state = self.add(
                kind.name, value, state, first and not index, last and index == len(nodes) - 1
            )
        return self.add_anything(state) if last and self.closes and not nodes else state

    def add(self, kind: str, value: Any, state: int, first: bool, last: bool) -> int:
        match kind:
            case "SUBPATTERN":
                inner = replace(self, flags=(self.flags | value[1]) & ~value[2])
                return inner.add_all(value[3], state, first, last)
            case "BRANCH":
                return self.graph.state(*[self.add_all(b, state, first, last) for b in value[1]])
            case "AT" if first and "BEGINNING" in value.name:
                return self.add_anything(state) if last and self.closes else state
            case "AT" if last and "END" in value.name:
                return self.add_anything(state) if first and self.opens else state
        state = self.add_anything(state) if first and self.opens else state
        if kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            state = self.add_characters(self.characters(kind, value), state)
        elif kind in ("MAX_REPEAT", "MIN_REPEAT"):
            state = self.add_repeat(value[0], value[1], value[2], state)
        else:
            name = _NAMES.get(kind, r"\b, or an anchor that is not at an end")
            raise InvalidRequest(f"a regular expression with {name} is not supported")
        return self.add_anything(state) if last and self.closes else state

    def add_anything(self, state: int) -> int:
        loop = self.graph.state(state)
        self.graph.skip(self.add_characters(_EVERYTHING, loop), loop)
        return self.graph.state(loop)

    def add_repeat(self, least: int, most: int, body: Any, state: int) -> int:
        def once(state: int) -> int:
            return self.add_all(body, self.graph.state(state), False, False)

        for _ in range(least):
            state = once(state)
        if most == _parser.MAXREPEAT:
            loop = self.graph.state(state)
            self.graph.skip(once(loop), loop)
            return self.graph.state(loop)
        exits = [state]
        for _ in range(most - least):
            exits.append(once(exits[-1]))
        return self.graph.state(*exits)

    def add_characters(self, characters: Ranges, state: int) -> int:
        graph, plain = self.graph, _without(characters, _SURROGATES + _NEED_ESCAPES * self.escaped)
        sequences = [sequence for low, high in plain for sequence in _utf8(low, high)]
        for character, letter in _ESCAPES.items() if self.escaped else ():
            if any(low <= ord(character) <= high for low, high in characters):
                sequences.append(((0x5C, 0x5C), (ord(letter), ord(letter))))
        tails: dict[tuple[tuple[int, int], ...], int] = {(): graph.state()}  # shared, to be few
        for sequence in sequences:
            for at in reversed(range(1, len(sequence))):
                if sequence[at:] not in tails:
                    tails[sequence[at:]] = tail = graph.state()
                    graph.move(tail, *sequence[at], tails[sequence[at + 1 :]])
            graph.move(state, *sequence[0], tails[sequence[1:]])
        return tails[()]

    def characters(self, kind: str, value: Any) -> Ranges:
        if kind == "ANY":  # JavaScript's dot lacks a carriage return too
            breaks = [(10, 10), *[(13, 13)] * self.closes]
            return _EVERYTHING if self.flags & re.DOTALL else _without(_EVERYTHING, breaks)
        if kind != "IN":
            one = [(value, value)]
            return one if kind == "LITERAL" else _without(_EVERYTHING, one)
        listed, everything = list[tuple[int, int]](), _EVERYTHING
        for item, detail in value:
            if item.name == "CATEGORY":  # beyond ASCII, engines disagree on these
                everything = [(0, 0x7F)]
                pattern = _CATEGORIES[detail.name.rpartition("_")[2]]
                matcher = re.compile(
                    pattern.upper() if "NOT" in detail.name else pattern, self.flags & re.ASCII
                )
                others = [(n, n) for n in range(128) if not matcher.match(chr(n))]
                listed += _without(everything, others)
            elif item.name != "NEGATE":
                listed.append(detail if item.name == "RANGE" else (detail, detail))
        return _without(everything, listed) if value[0][0].name == "NEGATE" else listed


def _without(ranges: Ranges, holes: Sequence[tuple[int, int]]) -> Ranges:
    for start, stop in holes:
        parts = (((low, min(high, start - 1)), (max(low, stop + 1), high)) for low, high in ranges)
        ranges = [(low, high) for pair in parts for low, high in pair if low <= high]
    return ranges


def _utf8(low: int, high: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """Split the characters from `low` to `high` into sequences with a range for each byte."""
    cuts = [top for top in (0x7F, 0x7FF, 0xFFFF) if low <= top < high]
    for tail in (0x3F, 0xFFF, 0x3FFFF) if high > 0x7F else ():
        if low | tail != high | tail:
            cuts += [low | tail] * bool(low & tail) + [(high & ~tail) - 1] * (high & tail != tail)
    if cuts:
        yield from _utf8(low, cuts[0])
        yield from _utf8(cuts[0] + 1, high)
    else:
        yield tuple(zip(chr(low).encode(), chr(high).encode(), strict=True))
