"""Frames that parse strings and numbers."""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.constraints import numbers
from engine.constraints.context import Context
from engine.constraints.frames import WHITESPACE, Frame, Frames, Literal, expect, step_all
from engine.constraints.shapes import Shape
from engine.constraints.strings import OneOf, Patterns, StringRule

_PLAIN_RUN = re.compile(rb"[ !#-;=?-\[\]-~]+")  # ASCII that starts no closer or escape
_ESCAPE = re.compile(
    rb'\\(["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    rb"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_LOWEST_ESCAPES = (rb"\u0000", rb"\ud800\udc00")
_CHUNK = 256  # text is stored in chunks of this many characters, which frames share


class Quoting(NamedTuple):
    """How a string is delimited and escaped, and the continuation that receives it."""

    context: Context
    closers: Sequence[bytes]  # if empty, the string is the whole reply
    then: Callable[[str], Frames]
    has_escapes: bool = False


@dataclass(slots=True)
class String(Frame):
    quoting: Quoting
    states: Sequence[tuple[StringRule, Any]]  # (rule, state) for each rule that still matches
    chunks: tuple[str, ...] = ()
    tail: str = ""
    partial: bytes = b""  # an incomplete UTF-8 character or escape

    @classmethod
    def open(cls, quoting: Quoting, rules: Iterable[StringRule]) -> Frames:
        states = [(rule, rule.start) for rule in dict.fromkeys(rules)]
        return (cls(quoting, states),) if states else ()

    def step(self, byte: int) -> Frames:
        if self.partial:
            return self._continue_character(self.partial + bytes([byte]))
        closing = self._closing(byte)
        if self.quoting.has_escapes and (byte < 0x20 or byte == ord('"')):
            return closing
        if byte in self.quoting.context.marker_texts:
            return closing or self._add(self.quoting.context.marker_texts[byte])
        if byte >= 0x80 or (self.quoting.has_escapes and byte == ord("\\")):
            return closing + self._continue_character(bytes([byte]))
        text = self.tail[-32:] + chr(byte)
        if any(text.encode().endswith(closer) for closer in self.quoting.closers):
            return closing
        return closing + self._add(chr(byte))

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        rule, state = self.states[0]
        run = _PLAIN_RUN.match(data, start)
        is_unchecked = len(self.states) == 1 and isinstance(rule, Patterns) and not rule.matchers
        if not run or not is_unchecked or self.partial:
            return self, start
        text = run[0].decode()
        after = rule.step(state, text)
        return (self._with(text, [(rule, after)]), run.end()) if after else (self, start)

    @property
    def text(self) -> str:
        return "".join(self.chunks) + self.tail

    @property
    def is_complete(self) -> bool:
        return not self.quoting.closers and not self.partial and self._may_close()

    def suggestions(self) -> Iterator[bytes]:
        closer = self.quoting.closers[0] if self.quoting.closers else b""
        for rule, state in self.states:
            if self.partial:
                yield from self._character_completions(rule, state)
            else:
                yield from (self._encode(ending) + closer for ending in rule.endings(state))

    def _may_close(self) -> bool:
        return any(rule.accepts(state) for rule, state in self._active_states())

    def _active_states(self) -> Sequence[tuple[StringRule, Any]]:
        """Return the active rules. Steering enforces a format's usual form while it can match."""
        if len(self.states) == 1 or not self.quoting.context.is_steered:
            return self.states
        states = dict(self.states)

        def can_be_usual(usual: Patterns | None) -> bool:
            return usual is not None and usual in states and usual.can_end(states[usual])

        return [(rule, state) for rule, state in self.states if not can_be_usual(rule.usual)]

    def _close(self) -> Frames:
        return self.quoting.then(self.text) if self._may_close() else ()

    def _closing(self, byte: int) -> Frames:
        closers = [closer for closer in self.quoting.closers if closer[0] == byte]
        return step_all(tuple([Literal(closer, self._close) for closer in closers]), byte)

    def _add(self, text: str) -> Frames:
        states = self._active_states()
        for character in text:
            self.quoting.context.spend(len(states))
            stepped = [(rule, rule.step(state, character)) for rule, state in states]
            states = [(rule, state) for rule, state in stepped if state is not None]
        return (self._with(text, states),) if states else ()

    def _with(self, text: str, states: Sequence[tuple[StringRule, Any]]) -> String:
        tail = self.tail + text
        if len(tail) < 2 * _CHUNK:
            return type(self)(self.quoting, states, self.chunks, tail)
        return type(self)(self.quoting, states, (*self.chunks, tail[:-_CHUNK]), tail[-_CHUNK:])

    def _continue_character(self, partial: bytes) -> Frames:
        if (lowest := _lowest_character(partial)) is None:
            return ()
        character, length = lowest
        if length == len(partial):
            return self._add(character)
        return (type(self)(self.quoting, self.states, self.chunks, self.tail, partial),)

    def _character_completions(self, rule: StringRule, state: Any) -> Iterator[bytes]:
        lowest = _lowest_character(self.partial)
        assert lowest
        first = "\n" if self.partial == b"\\" else lowest[0]
        for character in rule.next_characters(state, first):
            units = character.encode("utf-16-be").hex(" ", 2).split()
            escaped = "".join(rf"\u{unit}" for unit in units).encode()
            for spelling in (self._encode(character), escaped):
                if spelling.lower().startswith(self.partial.lower()):
                    yield spelling[len(self.partial) :]

    def _encode(self, text: str) -> bytes:
        if self.quoting.has_escapes:
            return json.dumps(text, ensure_ascii=False)[1:-1].encode()
        return text.encode()


def _lowest_character(partial: bytes) -> tuple[str, int] | None:
    """Return the lowest character whose encoding starts with `partial`, and its encoded length."""
    if partial.startswith(b"\\"):
        for padding in _LOWEST_ESCAPES:
            if escape := _ESCAPE.match(partial + padding[len(partial) :]):
                return json.loads(b'"%b"' % escape[0]), escape.end()
        return None
    for padding in (b"\x80\x80\x80", b"\xa0\x80\x80", b"\x90\x80\x80"):
        character = codecs.decode(partial + padding, errors="surrogateescape")[0]
        if not "\ud800" <= character <= "\udfff":
            return character, len(character.encode())
    return None


class BareKey(String):
    """An unquoted key. A colon may end it or be part of it, so both parses continue."""

    def step(self, byte: int) -> Frames:
        if self.partial:
            return String.step(self, byte)
        if not self.tail and byte in b'"}':
            return ()
        closing: Frames = ()
        if byte in b":" + WHITESPACE:
            closing = step_all(expect(b":", then=self._close), byte)
        if byte >= 0x80:
            return self._continue_character(bytes([byte]))
        key: String = self
        if ":" in self.tail and byte in b"{}[],":  # this is a value, unless the key is a listed one
            key = self._with("", self._listed_states())
        return closing + key._add(chr(byte))

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        return self, start

    def suggestions(self) -> Iterator[bytes]:
        is_usual = re.fullmatch(r"[\w.$@ -]*", self.tail)
        key = self if is_usual else self._with("", self._listed_states())
        return (text for text in String.suggestions(key) if self.tail or text != b":")

    def _may_close(self) -> bool:
        is_padded = self.tail != self.tail.rstrip()
        states = self._listed_states() if is_padded else self.states
        return any(rule.accepts(state) for rule, state in states)

    def _listed_states(self) -> list[tuple[StringRule, Any]]:
        return [(rule, state) for rule, state in self.states if isinstance(rule, OneOf)]


_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_NUMBER_LENGTH = 1024


@dataclass(slots=True)
class Number(Frame):
    shapes: Sequence[Shape]
    then: Callable[[float, str], Frames]
    text: str = ""

    def step(self, byte: int) -> Frames:
        if byte not in b"0123456789+-.eE":
            return step_all(self._close(), byte)
        text = self.text + chr(byte)
        if len(text) > _MAX_NUMBER_LENGTH or not any(map(_NUMBER.fullmatch, (text, text + "0"))):
            return ()
        return (Number(self.shapes, self.then, text),)

    @property
    def is_complete(self) -> bool:
        return any(frame.is_complete for frame in self._close())

    def suggestions(self) -> Iterator[bytes]:
        for frame in self._close():
            yield from frame.suggestions()
        for shape in self.shapes:
            for ending in filter(None, numbers.endings(self.text, shape)):
                whole = Number(self.shapes, self.then, self.text + ending)
                if whole._close():
                    yield ending.encode()

    def _close(self) -> Frames:
        if not _NUMBER.fullmatch(self.text):
            return ()
        value = json.loads(self.text)
        return () if value in (math.inf, -math.inf) else self.then(value, self.text)
