"""Match a regex incrementally, one character at a time, in time linear in the text.

A pattern is parsed by Python's own parser and compiled to an NFA program (Thompson's construction).
A matcher runs all paths through the program at once, and caches each transition.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from engine.constraints.context import Context, Unsupported

_MAX_INSTRUCTIONS = 25_000
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_UNSUPPORTED = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}
# Python lacks \p{L} and its like, so each is parsed as one of these private-use characters.
_GENERAL_CATEGORIES = """
    L Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So Z Zs Zl Zp C Cc Cf
""".split()
_STAND_INS = dict(enumerate(_GENERAL_CATEGORIES, 0x10FF00))


class CharacterClass(NamedTuple):
    ranges: tuple[tuple[int, int], ...] = ()  # both ends included
    categories: tuple[str, ...] = ()  # such as \d
    is_negated: bool = False
    ignores_case: bool = False

    def has(self, character: str) -> bool:
        cases = {character.lower(), character.upper()} if self.ignores_case else ()
        codes = [ord(variant) for variant in (character, *cases) if len(variant) == 1]
        for low, high in self.ranges:
            if low == high and low in _STAND_INS:
                if unicodedata.category(character).startswith(_STAND_INS[low]):
                    return not self.is_negated
            elif any(low <= code <= high for code in codes):
                return not self.is_negated
        # Outside ASCII, Python and JavaScript disagree on these categories. A match requires both.
        verdicts = [
            any(re.match(category, character, flags) for category in self.categories)
            for flags in (re.ASCII, re.UNICODE)
        ]
        return not any(verdicts) if self.is_negated else all(verdicts)


_ANY = CharacterClass(is_negated=True)
_WORD = CharacterClass(categories=(r"\w",))
_NEWLINE = CharacterClass(((10, 10),))


class Instruction(NamedTuple):
    """One NFA instruction.

    `read` consumes a character, and `fork` continues at all of its targets. `ahead` continues only
    if the program at its second target matches what follows. `behind` continues only if the
    previous character is in its class.
    """

    kind: str
    targets: tuple[int, ...] = ()
    characters: CharacterClass = _ANY
    is_negated: bool = False


_MATCH = 0  # the first instruction


class Program:
    def __init__(self, pattern: str, is_searched: bool) -> None:
        """Compile a pattern. With `is_searched` it may match anywhere, as in JSON Schema."""
        self.instructions = [Instruction("match")]
        self._is_searched = is_searched
        tree = _parse(pattern)
        if is_searched:
            self.start = self._sequence(tree, tree.state.flags, _MATCH)
            if not re.match(r"\^[^|]*$", pattern) or tree.state.flags & re.MULTILINE:
                self.start = self._loop(lambda again: self._add("read", again), self.start)
        else:
            self.start = self._sequence(tree, tree.state.flags, self._not_before(_ANY, _MATCH))

    @functools.cached_property
    def classes(self) -> list[CharacterClass]:
        return list(dict.fromkeys(instruction.characters for instruction in self.instructions))

    @functools.cached_property
    def distances(self) -> dict[int, int]:
        """The fewest characters from each instruction to a match, if all lookarounds pass."""
        predecessors: list[list[int]] = [[] for _ in self.instructions]
        for number, (kind, targets, *_) in enumerate(self.instructions):
            for target in targets if kind == "fork" else targets[:1]:
                predecessors[target].append(number)
        distances = {_MATCH: 0}
        pending = [_MATCH]
        for target in pending:  # the list grows during iteration
            for number in predecessors[target]:
                distance = distances[target]
                if self.instructions[number].kind == "read":
                    distance += 1
                if distance < distances.get(number, _MAX_INSTRUCTIONS):
                    distances[number] = distance
                    pending.append(number)
        return distances

    # The methods below emit instructions that continue at `after`, and return the entry point.

    def _add(self, kind: str, *targets: int, **fields: Any) -> int:
        if len(self.instructions) == _MAX_INSTRUCTIONS:
            raise Unsupported("the regular expression is too large")
        self.instructions.append(Instruction(kind, targets, **fields))
        return len(self.instructions) - 1

    def _sequence(self, nodes: Any, flags: int, after: int) -> int:
        for kind, value in reversed(nodes):
            after = self._node(kind.name, value, flags, after)
        return after

    def _node(self, kind: str, value: Any, flags: int, after: int) -> int:
        if characters := self._class_of(kind, value, flags):
            return self._add("read", after, characters=characters)
        match kind:
            case "SUBPATTERN":
                _, added, removed, body = value
                return self._sequence(body, (flags | added) & ~removed, after)
            case "BRANCH":
                _, branches = value
                starts = [self._sequence(branch, flags, after) for branch in branches]
                return self._add("fork", *starts)
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_count, max_count, body = value
                return self._repeat(min_count, max_count, body, flags=flags, after=after)
            case "AT":
                return self._anchor(value.name, flags, after)
            case "FAILURE":
                return self._add("fork")
            case "ASSERT" | "ASSERT_NOT":
                direction, body = value
                is_negated = kind == "ASSERT_NOT"
                return self._lookaround(direction, body, is_negated, flags=flags, after=after)
        raise Unsupported(f"a regular expression with {_UNSUPPORTED[kind]} is not supported")

    def _loop(self, add_body: Any, after: int) -> int:
        again = self._add("fork")
        self.instructions[again] = Instruction("fork", (add_body(again), after))
        return again

    def _repeat(self, min_count: int, max_count: int, body: Any, *, flags: int, after: int) -> int:
        first = after
        if max_count == _parser.MAXREPEAT:
            first = self._loop(lambda again: self._sequence(body, flags, again), after)
        else:
            for _ in range(max_count - min_count):
                first = self._add("fork", self._sequence(body, flags, first), after)
        for _ in range(min(min_count, _MAX_INSTRUCTIONS)):
            first = self._sequence(body, flags, first)
        return first

    def _lookaround(
        self, direction: int, body: Any, is_negated: bool, *, flags: int, after: int
    ) -> int:
        if direction > 0:
            looked_for = self._sequence(body, flags, _MATCH)
            return self._add("ahead", after, looked_for, is_negated=is_negated)
        characters = len(body) == 1 and self._class_of(body[0][0].name, body[0][1], flags)
        if not characters:
            raise Unsupported("a lookbehind of more than one character is not supported")
        return self._add("behind", after, characters=characters, is_negated=is_negated)

    def _not_before(self, characters: CharacterClass, after: int) -> int:
        looked_for = self._add("read", _MATCH, characters=characters)
        return self._add("ahead", after, looked_for, is_negated=True)

    def _anchor(self, name: str, flags: int, after: int) -> int:
        if "BOUNDARY" in name:
            before_word = self._add("ahead", after, self._add("read", _MATCH, characters=_WORD))
            before_other = self._not_before(_WORD, after)
            is_boundary = name == "AT_BOUNDARY"
            return self._add(
                "fork",
                self._add("behind", before_word, characters=_WORD, is_negated=is_boundary),
                self._add("behind", before_other, characters=_WORD, is_negated=not is_boundary),
            )
        is_line_anchor = flags & re.MULTILINE and "STRING" not in name
        excluded = _NEWLINE._replace(is_negated=True) if is_line_anchor else _ANY
        if "END" in name:
            return self._not_before(excluded, after)
        return self._add("behind", after, characters=excluded, is_negated=True)

    def _class_of(self, kind: str, value: Any, flags: int) -> CharacterClass | None:
        if kind == "ANY":  # JavaScript's dot also excludes a carriage return
            breaks = ((10, 10), (13, 13)) if self._is_searched else ((10, 10),)
            return _ANY if flags & re.DOTALL else CharacterClass(breaks, is_negated=True)
        if kind == "IN":
            items = [(item.name, detail) for item, detail in value]
        elif kind in ("LITERAL", "NOT_LITERAL"):
            items = [("LITERAL", value)]
        else:
            return None
        ranges = [detail for item, detail in items if item == "RANGE"]
        ranges += [(detail, detail) for item, detail in items if item == "LITERAL"]
        return CharacterClass(
            ranges=tuple(ranges),
            categories=tuple(
                _category(detail.name) for item, detail in items if item == "CATEGORY"
            ),
            is_negated=kind == "NOT_LITERAL" or items[0][0] == "NEGATE",
            ignores_case=bool(flags & re.IGNORECASE),
        )


def _category(name: str) -> str:
    escape = _CATEGORIES[name.rpartition("_")[2]]
    return escape.upper() if "NOT" in name else escape


def _parse(pattern: str) -> Any:
    """Parse a pattern, translating JavaScript's Unicode property escapes and named groups."""
    codes = {name: chr(code) for code, name in _STAND_INS.items()}
    translated = re.sub(r"\\\\|\\p\{(\w+)\}", lambda found: codes.get(found[1], found[0]), pattern)
    try:
        return _parser.parse(re.sub(r"\(\?<\w+>", "(?:", translated))
    except (re.error, OverflowError, RecursionError) as error:
        raise Unsupported(f"{pattern[:80]!r} is no regular expression: {error}") from None


program_of = functools.lru_cache(maxsize=64)(Program)


class Thread(NamedTuple):
    """One path through a program, with the lookaheads on it that are still undecided."""

    instruction: int
    lookaheads: frozenset[tuple[bool, State]] = frozenset()  # (is_negated, state) pairs


State = frozenset[Thread]  # empty once no match is possible
_MATCHED: State = frozenset([Thread(_MATCH)])


class Matcher:
    def __init__(self, program: Program, context: Context) -> None:
        self.program = program
        self._context = context
        self._steps: dict[tuple[State, str], State] = {}
        self.start = self._follow([Thread(program.start)], "")

    def matches(self, text: str) -> bool:
        self._context.spend(len(text) // 4)
        state = self.start
        for character in text:
            state = self.step(state, character)
        return self.accepts(state)

    def accepts(self, state: State) -> bool:
        """Return whether the text may end here."""
        return any(
            thread.instruction == _MATCH
            and all(
                self.accepts(lookahead) != is_negated for is_negated, lookahead in thread.lookaheads
            )
            for thread in state
        )

    def distance(self, state: State) -> int:
        """Return a lower bound on the number of characters that a match still needs."""

        def of_thread(thread: Thread) -> int:
            awaited = [
                self.distance(lookahead)
                for is_negated, lookahead in thread.lookaheads
                if not is_negated
            ]
            return max([self.program.distances.get(thread.instruction, 0), *awaited])

        return min(map(of_thread, state))

    def step(self, state: State, character: str) -> State:
        if (state, character) not in self._steps:
            self._context.spend(4 * len(state))
            threads = [self._advance(thread, character) for thread in state]
            self._steps[state, character] = self._follow(filter(None, threads), character)
        return self._steps[state, character]

    def _advance(self, thread: Thread, character: str) -> Thread | None:
        instruction = self.program.instructions[thread.instruction]
        if not instruction.characters.has(character):
            return None
        advanced: Thread | None = Thread(instruction.targets[0] if instruction.targets else _MATCH)
        for is_negated, state in thread.lookaheads:
            advanced = advanced and _with_lookahead(
                advanced, is_negated, self.step(state, character)
            )
        return advanced

    def _follow(self, threads: Iterable[Thread], last_character: str) -> State:
        """Run each thread until it must read a character (the epsilon closure)."""
        pending = list(threads)
        seen = set()
        waiting = set()
        while pending:
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            self._context.spend(2)
            kind, targets, characters, is_negated = self.program.instructions[thread.instruction]
            onward = [Thread(target, thread.lookaheads) for target in targets]
            if kind == "fork":
                pending += onward
            elif kind == "behind":
                if bool(last_character and characters.has(last_character)) != is_negated:
                    pending += onward
            elif kind == "ahead":
                looked_for = self._follow([Thread(targets[1])], last_character)
                pending += filter(None, [_with_lookahead(onward[0], is_negated, looked_for)])
            else:
                waiting.add(thread)
        return _MATCHED if waiting >= _MATCHED else frozenset(waiting)


def _with_lookahead(thread: Thread, is_negated: bool, lookahead: State) -> Thread | None:
    """Add a lookahead to a thread. If it is already decided, return the thread or None instead."""
    if lookahead and lookahead != _MATCHED:
        return Thread(thread.instruction, thread.lookaheads | {(is_negated, lookahead)})
    return thread if bool(lookahead) != is_negated else None
