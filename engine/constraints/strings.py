"""A string rule validates a string character by character, and finds ways to complete it."""

from __future__ import annotations

import heapq
import itertools
import math
import string
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from engine.constraints.context import Context, Unsupported
from engine.constraints.regex import Matcher, State
from engine.constraints.shapes import Shape
from engine.constraints.string_formats import FORMATS

_LEGIBLE = "a0" + string.ascii_lowercase + string.digits + string.ascii_uppercase
_LEGIBLE += "-_. " + string.punctuation + "\n\t\ré中"
_MAX_VARIANTS = 300
_MAX_DIGITS = 9


class StringRule:
    """A state machine over characters. States are immutable, and None means invalid."""

    start: Any
    usual: Patterns | None = None  # a stricter rule that replaces this one while steering

    def step(self, state: Any, character: str) -> Any:
        raise NotImplementedError

    def accepts(self, state: Any) -> bool:
        raise NotImplementedError

    def endings(self, state: Any) -> Iterator[str]:
        """Yield suffixes that complete the string, best first."""
        raise NotImplementedError

    def next_characters(self, state: Any, lowest: str) -> Sequence[str]:
        """Return candidates for a partly written character, which is known to be >= `lowest`."""
        raise NotImplementedError


class OneOf(StringRule):
    """Matches one of a list of words. The state is the text so far."""

    start = ""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words  # in order of preference
        self._sorted = sorted(words)

    def _first_from(self, text: str) -> str | None:
        index = bisect_left(self._sorted, text)
        return self._sorted[index] if index < len(self._sorted) else None

    def step(self, state: str, character: str) -> str | None:
        text = state + character
        return text if (self._first_from(text) or "").startswith(text) else None

    def accepts(self, state: str) -> bool:
        return self._first_from(state) == state

    def endings(self, state: str) -> Iterator[str]:
        return (word[len(state) :] for word in self._words if word.startswith(state))

    def next_characters(self, state: str, lowest: str) -> Sequence[str]:
        return list(dict.fromkeys(ending[0] for ending in self.endings(state) if ending))


class NumberedOneOf(OneOf):
    """Matches one of a list of words, followed by a colon and a number."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__([f"{word}:" for word in words])

    def step(self, state: str, character: str) -> str | None:
        text = state + character
        return text if self.accepts(text) else super().step(state, character)

    def accepts(self, state: str) -> bool:
        word = state.rstrip(string.digits)
        return 0 < len(state) - len(word) <= _MAX_DIGITS and super().accepts(word)

    def endings(self, state: str) -> Iterator[str]:
        if self.accepts(state):
            return iter([""])
        return (f"{ending}0" for ending in super().endings(state))


Matching = tuple[int, tuple[State, ...]]  # the length so far, and the state of each matcher


class Patterns(StringRule):
    """Matches a string that is within length limits and matches all of the patterns."""

    def __init__(
        self,
        context: Context,
        matchers: Sequence[Matcher] = (),
        min_length: int = 0,
        max_length: float = math.inf,
    ) -> None:
        self.matchers = matchers
        self._context = context
        self._min_length = min_length
        self._max_length = max_length
        self._shortest: dict[Matching, str | None] = {}
        self.start = (0, tuple(matcher.start for matcher in matchers))

    def step(self, state: Matching, character: str) -> Matching | None:
        """Advance by one character, or by several at once if there are no matchers."""
        length, states = state
        length += len(character)
        pairs = zip(self.matchers, states, strict=True)
        states = tuple([matcher.step(matcher_state, character) for matcher, matcher_state in pairs])
        if length > self._max_length or not all(states):
            return None
        # Without a maximum, clamp the length at the minimum so that equivalent states compare
        # equal.
        if self._max_length == math.inf:
            length = min(length, self._min_length)
        return length, states

    def accepts(self, state: Matching) -> bool:
        length, states = state
        return length >= self._min_length and all(map(Matcher.accepts, self.matchers, states))

    def endings(self, state: Matching) -> Iterator[str]:
        """Yield the shortest ending, then variants for a string that must be unique."""
        if not self.can_end(state):
            return
        starts = [("", state)]
        for text, prefix_state in itertools.islice(starts, _MAX_VARIANTS):  # `starts` keeps growing
            if (ending := self.shortest_ending(prefix_state)) is None:
                continue
            yield text + ending
            if len(starts) >= _MAX_VARIANTS:
                continue
            for character in self._alphabet(_LEGIBLE):
                if after := self.step(prefix_state, character):
                    starts.append((text + character, after))

    def next_characters(self, state: Matching, lowest: str) -> Sequence[str]:
        return [lowest, *(character for character in self._alphabet("") if character > lowest)]

    def can_end(self, state: Matching) -> bool:
        return self.shortest_ending(state) is not None

    def shortest_ending(self, state: Matching) -> str | None:
        if state not in self._shortest:
            self._shortest[state] = self._search(state)
        return self._shortest[state]

    def _search(self, start: Matching) -> str | None:
        """Find the shortest ending by A* search, trying one character per equivalence class."""
        if not all(start[1]) or self._min_length > self._max_length:
            return None
        if not self.matchers:
            self._context.spend(self._min_length // 8)
            return "a" * (self._min_length - start[0])
        order = itertools.count()
        heap = [(0, 0, next(order), start, "")]
        seen = {start}
        while heap:
            *_, state, text = heapq.heappop(heap)
            if known := self._shortest.get(state):
                return text + known
            if self.accepts(state):
                return text
            for character in self._distinct_characters:
                self._context.spend(2)
                after = self.step(state, character)
                if not after or after in seen:
                    continue
                seen.add(after)
                length, states = after
                needed = max(
                    self._min_length - length, *map(Matcher.distance, self.matchers, states)
                )
                if length + needed <= self._max_length:
                    estimate = len(text) + needed
                    heapq.heappush(heap, (estimate, needed, next(order), after, text + character))
        return None

    def _alphabet(self, preferred: str) -> list[str]:
        classes = (class_ for matcher in self.matchers for class_ in matcher.program.classes)
        ranges = (bounds for class_ in classes for bounds in class_.ranges)
        edges = (code for low, high in ranges for code in (low, high + 1))
        codes = (code for code in edges if code < 0xD800 or 0xE000 <= code < 0x10FF00)
        return list(dict.fromkeys([*preferred, *map(chr, codes)]))

    @cached_property
    def _distinct_characters(self) -> list[str]:
        classes = [class_ for matcher in self.matchers for class_ in matcher.program.classes]
        by_classes: dict[tuple[bool, ...], str] = {}
        for character in self._alphabet(_LEGIBLE):
            self._context.spend(len(classes))
            by_classes.setdefault(tuple(class_.has(character) for class_ in classes), character)
        return list(by_classes.values())


def rules_for(shape: Shape, extra_matchers: Sequence[Matcher] = ()) -> list[StringRule]:
    """Return the alternative rules for a string of this shape, the most conventional first."""
    if extra_matchers:
        return _rules_for(shape, extra_matchers)
    if shape.string_rules is None:
        shape.string_rules = _rules_for(shape, ())
    return shape.string_rules


def _rules_for(shape: Shape, extra_matchers: Sequence[Matcher]) -> list[StringRule]:
    context = shape.finder.context
    if "string" not in shape.kinds:
        return []
    if shape.listed is not None:
        words = [value for value in shape.listed if isinstance(value, str)]
        return [OneOf(sorted(words, key=len))]
    try:
        matchers = [
            *extra_matchers,
            *(matcher for node in shape.nodes for matcher in node.patterns()),
        ]
    except Unsupported as error:
        context.problem = str(error)
        return []
    min_length, max_length = shape.limits("Length")
    valid = Patterns(context, matchers, min_length, max_length)
    formats = [FORMATS[name] for name in shape.each("format") if name in FORMATS]
    regexes = [format_.usual for format_ in formats if format_.usual]
    if not regexes:
        return [valid]
    narrowing = [shape.finder.document.matcher(regex, is_searched=False) for regex in regexes]
    usual = Patterns(context, [*matchers, *narrowing], min_length, max_length)
    valid.usual = usual
    return [usual, valid]
