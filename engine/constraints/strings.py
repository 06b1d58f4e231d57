"""A string rule follows a string character by character, and finds ways to end it."""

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
_MOST_VARIANTS = 300


class StringRule:
    """A rule's states are values, which nothing changes. None is that of a wrong string."""

    start: Any
    usual: Patterns | None = None  # a narrower rule, which takes over when we steer

    def step(self, state: Any, character: str) -> Any:
        raise NotImplementedError

    def accepts(self, state: Any) -> bool:
        raise NotImplementedError

    def endings(self, state: Any) -> Iterator[str]:
        """Yield texts that end the string, the best first."""
        raise NotImplementedError

    def next_characters(self, state: Any, lowest: str) -> Sequence[str]:
        """Return characters that are worth trying where one from `lowest` on has been begun."""
        raise NotImplementedError


class OneOf(StringRule):
    """The string is one of some words. A state is the text so far."""

    start = ""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words  # the best first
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


Matching = tuple[int, tuple[State, ...]]  # the length so far, and the state of each matcher


class Patterns(StringRule):
    """The string has a length within limits, and matches any number of patterns."""

    def __init__(
        self,
        context: Context,
        matchers: Sequence[Matcher] = (),
        least: int = 0,
        most: float = math.inf,
    ) -> None:
        self.matchers = matchers
        self._context = context
        self._least = least
        self._most = most
        self._shortest: dict[Matching, str | None] = {}
        self.start = (0, tuple(matcher.start for matcher in matchers))

    def step(self, state: Matching, character: str) -> Matching | None:
        """With no matchers, `character` may be several."""
        length, states = state
        length += len(character)
        pairs = zip(self.matchers, states, strict=True)
        states = tuple([matcher.step(own, character) for matcher, own in pairs])
        if length > self._most or not all(states):
            return None
        # Once the length can no longer matter, states that differ only in it are the same.
        return (min(length, self._least) if self._most == math.inf else length), states

    def accepts(self, state: Matching) -> bool:
        length, states = state
        return length >= self._least and all(map(Matcher.accepts, self.matchers, states))

    def endings(self, state: Matching) -> Iterator[str]:
        """After the shortest come others, for a string that must differ from earlier ones."""
        if not self.can_end(state):
            return
        starts = [("", state)]
        for text, own in itertools.islice(starts, _MOST_VARIANTS):  # which grows meanwhile
            if (ending := self.shortest_ending(own)) is None:
                continue
            yield text + ending
            for character in self._alphabet(_LEGIBLE) if len(starts) < _MOST_VARIANTS else ():
                if after := self.step(own, character):
                    starts.append((text + character, after))

    def next_characters(self, state: Matching, lowest: str) -> Sequence[str]:
        return [lowest, *(each for each in self._alphabet("") if each > lowest)]

    def can_end(self, state: Matching) -> bool:
        return self.shortest_ending(state) is not None

    def shortest_ending(self, state: Matching) -> str | None:
        if state not in self._shortest:
            self._shortest[state] = self._search(state)
        return self._shortest[state]

    def _search(self, start: Matching) -> str | None:
        """This is A*, over one character of each kind that the patterns tell apart."""
        if not all(start[1]) or self._least > self._most:
            return None
        if not self.matchers:
            self._context.spend(self._least // 8)
            return "a" * (self._least - start[0])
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
                needed = max(self._least - length, *map(Matcher.distance, self.matchers, states))
                if length + needed <= self._most:
                    priority = len(text) + needed, needed, next(order)
                    heapq.heappush(heap, (*priority, after, text + character))
        return None

    def _alphabet(self, usual: str) -> list[str]:
        classes = (each for matcher in self.matchers for each in matcher.program.classes)
        edges = (code for each in classes for low, high in each.ranges for code in (low, high + 1))
        codes = (code for code in edges if code < 0xD800 or 0xE000 <= code < 0x10FF00)
        return list(dict.fromkeys([*usual, *map(chr, codes)]))

    @cached_property
    def _distinct_characters(self) -> list[str]:
        classes = [each for matcher in self.matchers for each in matcher.program.classes]
        by_classes: dict[tuple[bool, ...], str] = {}
        for character in self._alphabet(_LEGIBLE):
            self._context.spend(len(classes))
            by_classes.setdefault(tuple(each.has(character) for each in classes), character)
        return list(by_classes.values())


def rules_for(shape: Shape, more: Sequence[Matcher] = ()) -> list[StringRule]:
    """Return the rules of which a string of that shape follows any. The first is the most usual."""
    if more:
        return _rules_for(shape, more)
    if shape.string_rules is None:
        shape.string_rules = _rules_for(shape, ())
    return shape.string_rules


def _rules_for(shape: Shape, more: Sequence[Matcher]) -> list[StringRule]:
    context = shape.finder.context
    if "string" not in shape.kinds:
        return []
    if shape.listed is not None:
        return [OneOf(sorted((each for each in shape.listed if isinstance(each, str)), key=len))]
    try:
        matchers = [*more, *(matcher for node in shape.nodes for matcher in node.patterns())]
    except Unsupported as error:
        context.problem = str(error)
        return []
    valid = Patterns(context, matchers, *shape.limits("Length"))
    formats = [FORMATS[name] for name in shape.each("format") if name in FORMATS]
    regexes = [each.usual for each in formats if each.usual]
    if not regexes:
        return [valid]
    narrowing = [shape.finder.document.matcher(each, is_searched=False) for each in regexes]
    usual = Patterns(context, [*matchers, *narrowing], *shape.limits("Length"))
    valid.usual = usual
    return [usual, valid]
