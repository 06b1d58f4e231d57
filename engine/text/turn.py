"""A turn is a reply's text, its reasoning and its calls. The parser parts them as they come."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.constraints.checker import Checker
from engine.constraints.context import TooCostly
from engine.constraints.frames import Frames, Rest
from engine.constraints.grammar import CallTail, Constraint, Grammar, ParsedCall
from engine.text.formats import ThoughtFormat, as_bytes


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Aside(NamedTuple):
    """An aside is a piece of reasoning, or a call. `at` characters of text come before it."""

    at: int
    reasoning: str = ""
    call: Call | None = None


def in_order(text: str, asides: Iterable[Aside], offset: int = 0) -> list[str | Aside]:
    """Put asides between the pieces of a text, before which lie `offset` characters."""
    parts: list[str | Aside] = []
    start = 0
    for aside in asides:
        parts += [text[start : aside.at - offset], aside]
        start = aside.at - offset
    return [each for each in (*parts, text[start:]) if each]


@dataclass(frozen=True)
class TurnFormat:
    thought: ThoughtFormat | None = None
    is_thinking: bool = False  # whether the prompt has opened a thought
    constraint: Constraint | None = None  # which has any tools
    marker_texts: Mapping[str, str] = field(default_factory=dict)  # by mark

    @property
    def is_strict(self) -> bool:
        """Whether the text is held to a schema, so that markers in it are only text."""
        return bool(self.constraint and not self.constraint.is_free)


class CallReader:
    """This reads one call, from after its opener, with the checker that has held it."""

    def __init__(self, grammar: Grammar) -> None:
        self.text = b""  # all that it has been given
        self._grammar = grammar
        self._parsed: ParsedCall | None = None
        self._checker: Checker | None = Checker(grammar.call(self._on_call), grammar.context)

    def _on_call(self, call: ParsedCall) -> Frames:
        self._parsed = call
        return self._grammar.rest()

    @property
    def is_wrong(self) -> bool:
        return self._checker is None

    def feed(self, text: str, is_last: bool) -> tuple[Call, str] | None:
        """Once the call is whole, return it and the text after it."""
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

    def _call(self, parsed: ParsedCall) -> Call:
        constraint = self._grammar.constraint
        if not constraint.calls.arguments_key:
            return Call(parsed.name, parsed.arguments)
        as_written = _as_text(self.text[parsed.span]).strip()
        return Call(parsed.name, _spelled(as_written, constraint.marker_texts))


class TurnParser:
    """Its result is the same however the reply is cut into pieces."""

    def __init__(self, format_: TurnFormat) -> None:
        self.asides: list[Aside] = []
        self._format = format_
        constraint = format_.constraint
        self._grammar = Grammar(constraint) if constraint and constraint.tools else None
        self._call_opener = constraint.calls.opener if constraint and constraint.tools else ""
        self._pending = ""  # text that is not yet known for what it is
        self._shown: list[str] = []  # since the last call to `feed`
        self._length = 0  # of all that has been shown
        self._read = self._in_thought if format_.is_thinking else self._at_start
        self._is_fresh = format_.is_thinking  # whether white space is dropped here
        self._label = ""  # that may yet begin the thought
        self._call: CallReader | None = None
        self._is_opened = False  # whether that call had its opener
        self.feed(constraint.given if constraint else "")

    def feed(self, piece: str, is_last: bool = False) -> str:
        """Give the text that is now sure to be shown."""
        self._pending += piece
        while self._read(is_last):
            pass
        shown = "".join(self._shown)
        self._shown = []
        return shown

    # Each of these four takes what it can of the pending text, and says if another is to go on.

    def _at_start(self, is_last: bool) -> bool:
        """Gemma sometimes leaves out the opener of its thought, and begins with the label."""
        thought = self._format.thought
        if thought and thought.label and not self._format.is_strict:
            heading = f"{thought.label}\n"
            begins_so = heading.startswith(self._pending[: len(heading)])
            if begins_so and thought.closer not in self._pending and not is_last:
                return False
            if self._pending.startswith(heading) and thought.closer in self._pending:
                return self._open_thought()
            if self._pending.startswith(thought.closer):
                return self._open_thought()
        return self._after_thought()

    def _in_text(self, is_last: bool) -> bool:
        text = self._skip_fresh_space()
        thought = self._format.thought
        openers = [each for each in (thought and thought.opener, self._call_opener) if each]
        if self._format.is_strict:  # where one can only come first
            start = "" if self._length else text.lstrip()
            is_first = not self._length
            openers = [o for o in openers if is_first and start.startswith(o[: len(start)])]
        at, opener = _first_of(openers, text)
        if not opener:
            stop = len(text) if is_last else _before_start_of(openers, text)
            if is_last or self._length or text[:stop].strip():
                self._show(self._take(stop))
            return False
        before = self._take(at, opener)
        if self._length or before.strip():
            self._show(before)
        return (
            self._open_call(is_opened=True) if opener == self._call_opener else self._open_thought()
        )

    def _in_thought(self, is_last: bool) -> bool:
        assert self._format.thought
        closers = [self._format.thought.closer]
        if self._call_opener in self._format.marker_texts:  # a call's own token ends a thought too
            closers.append(self._call_opener)
        if self._label.startswith(self._pending) and not is_last:
            return False
        self._pending = self._pending.removeprefix(self._label)
        self._label = ""
        text = self._skip_fresh_space()
        stop, closer = _first_of(closers, text)
        if not closer:
            stop = len(text) if is_last else _before_start_of(closers, text)
        written = self._take(len(text[:stop].rstrip()))
        if reasoning := self._without_marks(written):
            self.asides.append(Aside(self._length, reasoning))
        if not closer:
            return False
        self._take(stop - len(written), closer)
        self._is_fresh = True
        return (
            self._open_call(is_opened=True)
            if closer == self._call_opener
            else self._after_thought()
        )

    def _in_call(self, is_last: bool) -> bool:
        reader = self._call
        assert reader
        if found := reader.feed(self._take(len(self._pending)), is_last):
            call, self._pending = found
            self.asides.append(Aside(self._length, call=call))
            self._is_fresh = True
        elif not reader.is_wrong and not is_last:
            return False
        elif (
            self._is_opened and not reader.is_wrong
        ):  # it was cut, and may hold what looks like one
            self._show(self._call_opener + _as_text(reader.text))
        else:
            self._show(self._call_opener if self._is_opened else "")
            self._pending = _as_text(reader.text)
        self._read = self._in_text
        return True

    def _open_thought(self) -> bool:
        assert self._format.thought
        self._label = self._format.thought.label
        self._is_fresh = True
        self._read = self._in_thought
        return True

    def _after_thought(self) -> bool:
        """Llama's calls have no opener, and Gemma sometimes leaves its own out here."""
        thought = self._format.thought
        is_gemmas = thought and thought.label and not self._format.is_strict
        if self._grammar and (not self._call_opener or is_gemmas):
            return self._open_call(is_opened=False)
        self._read = self._in_text
        return True

    def _open_call(self, is_opened: bool) -> bool:
        assert self._grammar
        self._call = CallReader(self._grammar)
        self._is_opened = is_opened
        self._is_fresh &= not is_opened
        self._read = self._in_call
        return True

    def _skip_fresh_space(self) -> str:
        if self._is_fresh:
            self._pending = self._pending.lstrip()
            self._is_fresh = not self._pending
        return self._pending

    def _take(self, count: int, marker: str = "") -> str:
        taken = self._pending[:count]
        self._pending = self._pending[count + len(marker) :]
        return taken

    def _show(self, text: str) -> None:
        format_ = self._format
        text = (
            _spelled(text, format_.marker_texts) if format_.is_strict else self._without_marks(text)
        )
        self._shown.append(text)
        self._length += len(text)

    def _without_marks(self, text: str) -> str:
        """A stray marker of a thought is dropped, and one of a call is spelled out."""
        texts = self._format.marker_texts
        dropped = {mark: "" for mark in self._format.thought or () if mark in texts}
        return _spelled(text, {**texts, **dropped})


def _as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _spelled(text: str, marker_texts: Mapping[str, str]) -> str:
    for mark, marker in marker_texts.items():
        text = text.replace(mark, marker)
    return text


def _first_of(markers: Iterable[str], text: str) -> tuple[int, str]:
    return min(((text.find(each), each) for each in markers if each in text), default=(-1, ""))


def _before_start_of(markers: Iterable[str], text: str) -> int:
    """Give the length of the text, less any end of it that may be the start of a marker."""
    longest = max(map(len, markers := list(markers)), default=0)
    starts = range(max(0, len(text) - longest + 1), len(text))
    return next((at for at in starts if any(m.startswith(text[at:]) for m in markers)), len(text))
