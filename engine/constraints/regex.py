"""This module compiles a regex in Python's syntax to the smallest automaton over UTF-8 bytes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from engine.errors import InvalidRequest

MOST_STATES = 20_000
DEAD = 0

Ranges = list[tuple[int, int]]  # both ends included
_SURROGATES: Ranges = [(0xD800, 0xDFFF)]
_NEED_ESCAPES: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]  # in a JSON string
_QUOTE: Ranges = [(0x22, 0x22)]
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_NAMES = {
    "ASSERT": "lookaround", "ASSERT_NOT": "lookaround", "FAILURE": "lookaround",
    "GROUPREF": "a back-reference", "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group", "POSSESSIVE_REPEAT": "a possessive repeat",
}  # fmt: skip


@dataclass(frozen=True)
class Piece:
    """A piece is a regex that one character of another regex stands for."""

    pattern: str
    quoted: bool = False  # it is what a JSON string holds, and may not end that string


@dataclass(frozen=True)
class ByteAutomaton:
    next: np.ndarray  # [state, kind of byte]
    kinds: list[int]  # of each byte
    start: int
    accepting: np.ndarray

    def shortest_text(self) -> str:
        order = sorted(
            range(256), key=lambda byte: (not 0x30 <= byte < 0x7F, byte)
        )  # legible first
        texts, frontier = {self.start: b""}, [self.start]
        for state in frontier:
            if self.accepting[state]:
                return texts[state].decode()
            for byte in order:
                if (after := int(self.next[state, self.kinds[byte]])) not in texts:
                    texts[after] = texts[state] + bytes([byte])
                    frontier.append(after)
        raise AssertionError("compile_regex refuses what nothing matches")


def compile_regex(pattern: str, pieces: Mapping[str, Piece] | None = None) -> ByteAutomaton:
    graph = _Graph()
    end = graph.add_piece(Piece(pattern), graph.new_state(), pieces or {})
    automaton = _minimized(graph.determinized(end))
    if automaton.start == DEAD:
        raise InvalidRequest("no text can match it")
    return automaton


@dataclass(frozen=True)
class _Scope:
    pieces: Mapping[str, Piece]
    banned: Ranges
    flags: int


class _Graph:
    """This is Thompson's construction. Each `add` goes on from a state, and gives the next."""

    def __init__(self) -> None:
        self.moves: list[list[tuple[int, int, int]]] = []  # (least byte, greatest, state)
        self.skips: list[list[int]] = []

    def new_state(self, *skipping_here: int) -> int:
        if len(self.moves) > 20 * MOST_STATES:
            raise too_large()
        self.moves.append([])
        self.skips.append([])
        for state in skipping_here:
            self.skips[state].append(len(self.moves) - 1)
        return len(self.moves) - 1

    def add_piece(self, piece: Piece, state: int, pieces: Mapping[str, Piece]) -> int:
        try:
            tree = _parser.parse(piece.pattern)
        except (re.error, OverflowError) as error:
            raise InvalidRequest(
                f"{piece.pattern[:80]!r} is no regular expression: {error}"
            ) from None
        scope = _Scope(pieces, _SURROGATES + _NEED_ESCAPES * piece.quoted, tree.state.flags)
        if not piece.quoted:
            return self.add_all(tree, state, scope, True, True)
        inside = self.add_all(tree, self.add_characters(_QUOTE, state), scope, True, True)
        return self.add_characters(_QUOTE, inside)

    def add_all(self, nodes: Any, state: int, scope: _Scope, first: bool, last: bool) -> int:
        """Add the nodes. For anchors, `first` and `last` say if they begin and end the text."""
        if scope.flags & re.IGNORECASE:
            raise InvalidRequest("the flag i is not supported; write [aA] for either case")
        for index, (kind, value) in enumerate(nodes):
            ends = first and index == 0, last and index == len(nodes) - 1
            state = self.add(kind.name, value, state, scope, *ends)
        return state

    def add(self, kind: str, value: Any, state: int, scope: _Scope, first: bool, last: bool) -> int:
        match kind:
            case "LITERAL" if chr(value) in scope.pieces:
                return self.add_piece(scope.pieces[chr(value)], state, {})
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return self.add_characters(
                    _without(_characters(kind, value, scope), scope.banned), state
                )
            case "SUBPATTERN":
                inner = _Scope(scope.pieces, scope.banned, (scope.flags | value[1]) & ~value[2])
                return self.add_all(value[3], state, inner, first, last)
            case "BRANCH":
                return self.new_state(
                    *[self.add_all(b, state, scope, first, last) for b in value[1]]
                )
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self.add_repeat(value[0], value[1], value[2], state, scope)
            case "AT" if (first and "BEGINNING" in value.name) or (last and "END" in value.name):
                return state
        name = _NAMES.get(kind, r"\b, or an anchor that is not at an end")
        raise InvalidRequest(f"a regular expression with {name} is not supported")

    def add_repeat(self, least: int, most: int, body: Any, state: int, scope: _Scope) -> int:
        def once(state: int) -> int:
            return self.add_all(body, self.new_state(state), scope, False, False)

        for _ in range(least):
            state = once(state)
        if most == _parser.MAXREPEAT:
            loop = self.new_state(state)
            self.skips[once(loop)].append(loop)
            return self.new_state(loop)
        exits = [state]
        for _ in range(most - least):
            exits.append(once(exits[-1]))
        return self.new_state(*exits)

    def add_characters(self, characters: Ranges, state: int) -> int:
        end = self.new_state()
        tails: dict[tuple[tuple[int, int], ...], int] = {(): end}  # shared, to keep it small
        for low, high in characters:
            for sequence in _utf8(low, high):
                for at in reversed(range(1, len(sequence))):
                    if sequence[at:] not in tails:
                        tails[sequence[at:]] = self.new_state()
                        self.moves[-1].append((*sequence[at], tails[sequence[at + 1 :]]))
                self.moves[state].append((*sequence[0], tails[sequence[1:]]))
        return end

    def determinized(self, end: int) -> ByteAutomaton:
        cuts = sorted({0, *(b for moves in self.moves for m in moves for b in (m[0], m[1] + 1))})
        kinds = (np.searchsorted(cuts, np.arange(256), "right") - 1).tolist()
        sets: list[frozenset[int]] = []
        numbers: dict[frozenset[int], int] = {}  # by a set of states, with or without its skips

        def number(states: frozenset[int]) -> int:
            if states not in numbers:
                if (closed := self._closure(states)) not in numbers:
                    numbers[closed] = len(sets)
                    sets.append(closed)
                numbers[states] = numbers[closed]
            return numbers[states]

        rows, (_, start) = [], (number(frozenset()), number(frozenset([0])))
        for states in sets:  # which grows meanwhile
            if len(sets) > 3 * MOST_STATES:
                raise too_large()
            after: dict[int, set[int]] = {}
            for low, high, target in (move for state in states for move in self.moves[state]):
                for kind in range(kinds[low], kinds[high] + 1):
                    after.setdefault(kind, set()).add(target)
            row = [DEAD] * (kinds[-1] + 1)
            for kind, targets in after.items():
                row[kind] = number(frozenset(targets))
            rows.append(row)
        return ByteAutomaton(np.array(rows), kinds, start, np.array([end in s for s in sets]))

    def _closure(self, states: Iterable[int]) -> frozenset[int]:
        found, pending = set(states), list(states)
        while pending:
            news = set(self.skips[pending.pop()]) - found
            found |= news
            pending += news
        return frozenset(found)


def too_large() -> InvalidRequest:
    return InvalidRequest(
        "it is too large to compile; loosen its limits on lengths, or simplify it"
    )


def _minimized(automaton: ByteAutomaton) -> ByteAutomaton:
    """Merge equivalent states by Moore's refinement, hashing each row. DEAD stays first."""
    table = automaton.next
    weights = np.random.default_rng(0).integers(2**64, size=1 + table.shape[1], dtype=np.uint64)
    group, count = automaton.accepting.astype(np.uint64), 0
    while True:
        rows = np.column_stack([group, group[table]]) @ weights  # 0 for DEAD and its like
        _, members, inverse = np.unique(rows, return_index=True, return_inverse=True)
        group = inverse.astype(np.uint64)
        if len(members) == count:
            break
        count = len(members)
    if count > MOST_STATES:
        raise too_large()
    merged = group[table[members]].astype(np.int16)
    start = int(group[automaton.start])
    return ByteAutomaton(merged, automaton.kinds, start, automaton.accepting[members])


def _characters(kind: str, value: Any, scope: _Scope) -> Ranges:
    everything = [(0, 0x10FFFF)]
    if kind == "ANY":
        return everything if scope.flags & re.DOTALL else _without(everything, [(10, 10)])
    if kind != "IN":
        return [(value, value)] if kind == "LITERAL" else _without(everything, [(value, value)])
    listed: Ranges = []
    for item, detail in value:
        if item.name == "CATEGORY":  # beyond ASCII, engines disagree on these
            everything = [(0, 0x7F)]
            pattern = _CATEGORIES[detail.name.rpartition("_")[2]]
            pattern = pattern.upper() if "NOT" in detail.name else pattern
            listed += [
                (n, n) for n in range(128) if re.match(pattern, chr(n), scope.flags & re.ASCII)
            ]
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
