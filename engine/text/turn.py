"""A streaming parser that splits a reply into text, reasoning and tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.constraints.checker import Checker
from engine.constraints.context import TooCostly
from engine.constraints.frames import Frames, Rest
from engine.constraints.grammar import CallTail, Constraint, Grammar, ParsedCall
from engine.text.formats import TAGGED, ThoughtFormat, as_bytes


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class Aside(NamedTuple):
    """A piece of reasoning or a tool call, which comes after `at` characters of the text."""

    at: int
    reasoning: str = ""
    call: ToolCall | None = None


def in_order(text: str, asides: Iterable[Aside], offset: int = 0) -> list[str | Aside]:
    """Interleave asides with `text`, which starts `offset` characters into the reply's text."""
    parts: list[str | Aside] = []
    start = 0
    for aside in asides:
        parts += [text[start : aside.at - offset], aside]
        start = aside.at - offset
    return [part for part in (*parts, text[start:]) if part]


@dataclass(frozen=True)
class TurnFormat:
    thought: ThoughtFormat | None = None
    is_thinking: bool = False  # whether the prompt ends inside a reasoning block
    constraint: Constraint | None = None  # includes the tools, if there are any
    marker_texts: Mapping[str, str] = field(default_factory=dict)  # mark -> the marker's text

    @property
    def is_strict(self) -> bool:
        """Whether the text is constrained, in which case markers inside it are plain text."""
        return bool(self.constraint and not self.constraint.is_free)


class CallReader:
    """Parses one tool call, from after its opener, with the grammar that constrained it."""

    def __init__(self, grammar: Grammar) -> None:
        self.text = b""  # all input so far
        self._grammar = grammar
        self._parsed: ParsedCall | None = None
        self._checker: Checker | None = Checker(grammar.call(self._on_call), grammar.context)

    def _on_call(self, call: ParsedCall) -> Frames:
        self._parsed = call
        return self._grammar.rest()

    @property
    def is_invalid(self) -> bool:
        return self._checker is None

    def feed(self, text: str, is_last: bool) -> tuple[ToolCall, str] | None:
        """Consume more text. Once the call is complete, return it and the text that follows it."""
        self.text += as_bytes(text)
        try:
            self._checker = self._checker and self._checker.feed_all(as_bytes(text))
        except TooCostly:
            self._checker = None
        for frame in self._checker.frames if self._checker else ():
            if isinstance(frame, Rest) and self._parsed:
                return self._call(self._parsed), _as_text(self.text[frame.start :])
            if isinstance(frame, CallTail) and is_last:
                return self._call(frame.call), ""
        return None

    def _call(self, parsed: ParsedCall) -> ToolCall:
        constraint = self._grammar.constraint
        if not constraint.calls.arguments_key:
            return ToolCall(parsed.name, parsed.arguments)
        as_written = _as_text(self.text[parsed.span]).strip()
        return ToolCall(parsed.name, _expand_marks(as_written, constraint.marker_texts))


class TurnParser:
    """Parses a reply incrementally. The result does not depend on how the input is chunked."""

    def __init__(self, format_: TurnFormat) -> None:
        self.asides: list[Aside] = []
        self._format = format_
        constraint = format_.constraint
        self._grammar = Grammar(constraint) if constraint and constraint.tools else None
        self._call_opener = constraint.calls.opener if constraint and constraint.tools else ""
        calls = constraint.calls if constraint else TAGGED
        self._section_marks = list(filter(None, [calls.section_opener, calls.section_closer]))
        self._pending = ""  # input that has not been classified yet
        self._shown: list[str] = []  # text to return from the current `feed`
        self._length = 0  # the total length of the text shown so far
        self._state = self._in_thought if format_.is_thinking else self._at_start
        self._strips_space = format_.is_thinking  # whether to drop leading whitespace
        self._label = ""  # a label to strip if the reasoning starts with it
        self._call: CallReader | None = None
        self._is_opened = False  # whether the current call had an opener
        self.feed(constraint.given if constraint else "")

    def feed(self, piece: str, is_last: bool = False) -> str:
        """Consume more of the reply, and return the new text that is certain to be shown."""
        for mark in self._section_marks:
            piece = piece.replace(mark, "")
        self._pending += piece
        while self._state(is_last):
            pass
        shown = "".join(self._shown)
        self._shown = []
        return shown

    # The four parser states follow. Each consumes what it can of the pending text, and returns True
    # if it has switched to another state that should run next.

    def _at_start(self, is_last: bool) -> bool:
        """Handle Gemma omitting the reasoning opener and starting with the label."""
        thought = self._format.thought
        if thought and thought.label and not self._format.is_strict:
            heading = f"{thought.label}\n"
            may_be_heading = heading.startswith(self._pending[: len(heading)])
            if may_be_heading and thought.closer not in self._pending and not is_last:
                return False
            if self._pending.startswith(heading) and thought.closer in self._pending:
                return self._open_thought()
            if self._pending.startswith(thought.closer):
                return self._open_thought()
        return self._after_thought()

    def _in_text(self, is_last: bool) -> bool:
        text = self._skip_leading_space()
        thought = self._format.thought
        openers = [marker for marker in (thought and thought.opener, self._call_opener) if marker]
        if self._format.is_strict:  # a marker then only counts at the very start
            start = "" if self._length else text.lstrip()
            is_first = not self._length
            openers = [o for o in openers if is_first and start.startswith(o[: len(start)])]
        at, opener = _find_first(openers, text)
        if not opener:
            stop = len(text) if is_last else _safe_length(openers, text)
            if is_last or self._length or text[:stop].strip():
                self._show(self._consume(stop))
            return False
        before = self._consume(at, opener)
        if self._length or before.strip():
            self._show(before)
        if opener == self._call_opener:
            return self._open_call(is_opened=True)
        return self._open_thought()

    def _in_thought(self, is_last: bool) -> bool:
        assert self._format.thought
        closers = [self._format.thought.closer]
        # A tool call's opener token also ends reasoning.
        if self._call_opener in self._format.marker_texts:
            closers.append(self._call_opener)
        if self._label.startswith(self._pending) and not is_last:
            return False
        self._pending = self._pending.removeprefix(self._label)
        self._label = ""
        text = self._skip_leading_space()
        stop, closer = _find_first(closers, text)
        if not closer:
            stop = len(text) if is_last else _safe_length(closers, text)
        written = self._consume(len(text[:stop].rstrip()))
        if reasoning := self._without_marks(written):
            self.asides.append(Aside(self._length, reasoning))
        if not closer:
            return False
        self._consume(stop - len(written), closer)
        self._strips_space = True
        if closer == self._call_opener:
            return self._open_call(is_opened=True)
        return self._after_thought()

    def _in_call(self, is_last: bool) -> bool:
        reader = self._call
        assert reader
        if found := reader.feed(self._consume(len(self._pending)), is_last):
            call, self._pending = found
            self.asides.append(Aside(self._length, call=call))
            self._strips_space = True
        elif not reader.is_invalid and not is_last:
            return False
        elif self._is_opened and not reader.is_invalid:
            # The call was truncated. Show it without reparsing: it may contain call-like text.
            self._show(self._call_opener + _as_text(reader.text))
        else:
            self._show(self._call_opener if self._is_opened else "")
            self._pending = _as_text(reader.text)
        self._state = self._in_text
        return True

    def _open_thought(self) -> bool:
        assert self._format.thought
        self._label = self._format.thought.label
        self._strips_space = True
        self._state = self._in_thought
        return True

    def _after_thought(self) -> bool:
        """Try a call with no opener: Llama's have none, and Gemma sometimes omits it here."""
        thought = self._format.thought
        may_omit_opener = thought and thought.label and not self._format.is_strict
        if self._grammar and (not self._call_opener or may_omit_opener):
            return self._open_call(is_opened=False)
        self._state = self._in_text
        return True

    def _open_call(self, is_opened: bool) -> bool:
        assert self._grammar
        self._call = CallReader(self._grammar)
        self._is_opened = is_opened
        if is_opened:
            self._strips_space = False
        self._state = self._in_call
        return True

    def _skip_leading_space(self) -> str:
        if self._strips_space:
            self._pending = self._pending.lstrip()
            self._strips_space = not self._pending
        return self._pending

    def _consume(self, count: int, marker: str = "") -> str:
        taken = self._pending[:count]
        self._pending = self._pending[count + len(marker) :]
        return taken

    def _show(self, text: str) -> None:
        format_ = self._format
        if format_.is_strict:
            text = _expand_marks(text, format_.marker_texts)
        else:
            text = self._without_marks(text)
        self._shown.append(text)
        self._length += len(text)

    def _without_marks(self, text: str) -> str:
        """Drop stray reasoning marks, and turn stray tool call marks back into their text."""
        texts = self._format.marker_texts
        dropped = {mark: "" for mark in self._format.thought or () if mark in texts}
        return _expand_marks(text, {**texts, **dropped})


def _as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _expand_marks(text: str, marker_texts: Mapping[str, str]) -> str:
    for mark, marker in marker_texts.items():
        text = text.replace(mark, marker)
    return text


def _find_first(markers: Iterable[str], text: str) -> tuple[int, str]:
    return min(
        ((text.find(marker), marker) for marker in markers if marker in text), default=(-1, "")
    )


def _safe_length(markers: Iterable[str], text: str) -> int:
    """Return the length of the text, excluding any suffix that may be the start of a marker."""
    markers = list(markers)
    longest = max(map(len, markers), default=0)
    starts = range(max(0, len(text) - longest + 1), len(text))
    return next((at for at in starts if any(m.startswith(text[at:]) for m in markers)), len(text))
