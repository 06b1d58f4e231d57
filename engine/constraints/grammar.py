"""The frames of a whole reply: perhaps a thought, and then a value, calls, or text with calls."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from engine.constraints.checker import Checker
from engine.constraints.context import Context
from engine.constraints.dialects import Schema
from engine.constraints.frames import (
    END,
    Frames,
    Group,
    Literal,
    Race,
    Rest,
    Scanner,
    Then,
    Unsuggested,
    committed,
    expect,
    spaced,
    step_all,
    win,
)
from engine.constraints.regex import Matcher, program_of
from engine.constraints.scalars import Quoting, String
from engine.constraints.strings import OneOf, Patterns
from engine.constraints.values import Notation, ValueParser
from engine.text.formats import TAGGED, CallFormat, ThoughtFormat, as_bytes, is_mark

_ANY_OBJECT = Schema({"type": "object"}, 2020)


@dataclass(frozen=True)
class Constraint:
    """This says what a reply must be. It is plain data, which a job carries to the worker."""

    schema: Schema | None = None
    regex: str | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # their parameters, by name
    calls: CallFormat = TAGGED
    is_forced: bool = False  # whether the reply must be calls
    is_parallel: bool = True  # whether there may be several
    thought: ThoughtFormat | None = None  # if one may come first
    is_thinking: bool = False  # whether the prompt has opened it
    # If the thought must be empty, this many of its tokens do not count against max_tokens.
    empty_thought_tokens: int = 0
    given: str = ""  # the start of the reply, which is in the prompt
    marks: Mapping[int, str] = field(default_factory=dict)  # of the markers, by token
    marker_texts: Mapping[str, str] = field(default_factory=dict)  # by mark
    shortest: tuple[int, ...] = ()  # the tokens of one valid reply, unless it may be any text

    @property
    def is_free(self) -> bool:
        """Whether the reply may be any text, and is held only once a call has opened."""
        return not self.is_closable and not self.is_forced

    @property
    def is_closable(self) -> bool:
        """Whether a reply that runs out of room is completed for the model. A call never is."""
        return self.schema is not None or self.regex is not None

    def checker(self) -> Checker:
        """Return the state at the start of the reply."""
        grammar = Grammar(self)
        checker = Checker(grammar.reply(), grammar.context)
        return checker.feed(as_bytes(self.given)) or checker._replace(frames=())


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # in JSON, with our own spacing
    span: slice  # of the arguments, in the checker's bytes


@dataclass(slots=True)
class CallTail(Group):
    """A call is whole with its arguments, so a reply may end before what closes it."""

    call: ParsedCall

    def step(self, byte: int) -> Frames:
        return committed(step_all(self.frames, byte), partial(CallTail, call=self.call))

    @property
    def is_complete(self) -> bool:
        return True


OnCall = Callable[[ParsedCall], Frames]
Commit = Callable[[Frames], Frames]


class Grammar:
    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        texts = constraint.marker_texts
        self.context = Context({as_bytes(mark)[0]: text for mark, text in texts.items()})
        self._parsers: dict[str, ValueParser] = {}  # of the tools that have been named

    def reply(self) -> Frames:
        constraint = self.constraint
        thought = constraint.thought
        if constraint.is_thinking:
            return self._thought()
        if constraint.is_free or not thought:
            return self._answer()
        opener = Literal(as_bytes(thought.opener), self._thought)
        return (*self._answer(), opener)

    def _thought(self) -> Frames:
        constraint = self.constraint
        assert constraint.thought
        closer = as_bytes(constraint.thought.closer)

        def answer() -> Frames:
            return self._answer() if constraint.is_free else spaced(*self._answer())

        if constraint.empty_thought_tokens:
            return expect(as_bytes(constraint.thought.label), closer, then=answer)
        triggers = {closer: answer}
        if constraint.tools and is_mark(constraint.calls.opener):  # which ends the thought too
            triggers[as_bytes(constraint.calls.opener)] = self._held_call
        return (Scanner(triggers, may_end=constraint.is_free),)

    def _answer(self) -> Frames:
        constraint = self.constraint
        opener = as_bytes(constraint.calls.opener)
        if not constraint.is_free:
            frames = self._held_text()
            if constraint.tools:
                frames += expect(opener, then=self._held_call)
            return frames
        if opener:
            return self._free_text(self._held_call)
        # A call with no marker must begin the reply, and is not known as one before its arguments.
        return (Race((*self.call(self._after_call, commit=win), *self._free_text(None))),)

    def _held_text(self) -> Frames:
        constraint = self.constraint
        context = self.context
        if constraint.schema:
            parser = ValueParser(constraint.schema, Notation(), context)
            return parser.root(lambda *_: spaced(*END))
        if constraint.regex is None:
            return ()
        rule = Patterns(context, [Matcher(program_of(constraint.regex, False), context)])
        return String.open(Quoting(context, (), lambda _: END), [rule])

    def _free_text(self, on_call: Then | None) -> Frames:
        constraint = self.constraint
        triggers = {as_bytes(constraint.calls.opener): on_call} if on_call else {}
        if constraint.thought and on_call:
            triggers[as_bytes(constraint.thought.opener)] = self._thought
        return (Scanner(triggers, may_end=True),)

    def _held_call(self) -> Frames:
        if not self.constraint.is_closable:
            return self.call(self._after_call)
        # A reply that runs out of room is closed as a value, and never by ending a call.
        frames = self.call(self._after_call, commit_whole=win)
        return (Unsuggested(frames, applies=lambda: self.context.is_closing),)

    def _after_call(self, call: ParsedCall) -> Frames:
        constraint = self.constraint
        opener = as_bytes(constraint.calls.opener)
        if not constraint.is_free or not opener:
            another = [Literal(opener, self._held_call)] if constraint.is_parallel else []
            return spaced(*END, *another)
        return self._free_text(self._held_call if constraint.is_parallel else self.rest)

    def rest(self) -> Frames:
        return (Rest(self.context.position + 1),)

    def call(self, on_call: OnCall, commit: Commit = tuple, commit_whole: Commit = tuple) -> Frames:
        """Return the frames from after a call's opener to after its closer.

        `commit` is applied where the text can no longer be anything but a call, and
        `commit_whole` where its name and arguments are whole.
        """
        calls = self.constraint.calls

        def tail(call: ParsedCall) -> Frames:
            closers = [b"}" if calls.arguments_key else b"", as_bytes(calls.closer)]
            frames = expect(*closers, then=lambda: win(on_call(call)))
            return commit_whole((CallTail(frames, call),))

        def arguments(name: str) -> Frames:
            return self._arguments(name, tail)

        def after_brace(name: str) -> Frames:  # which ends the name, and also opens the arguments
            return step_all(arguments(name), ord("{"))

        def name() -> Frames:
            if calls.after_name:
                return self._name([as_bytes(calls.after_name)], arguments)
            return self._name([b"{", b" {"], after_brace)

        if calls.arguments_key:
            return self._call_in_json(tail, commit)
        return expect(as_bytes(calls.before_name), then=name)

    def _call_in_json(self, tail: OnCall, commit: Commit) -> Frames:
        key = json.dumps(self.constraint.calls.arguments_key).encode()

        def name_member(then: Callable[[str], Frames]) -> Frames:
            return expect(b'"name"', b":", b'"', then=lambda: self._name([b'"'], then))

        def after_name(name: str) -> Frames:
            return expect(b",", key, b":", then=lambda: commit(self._arguments(name, tail)))

        def arguments_first() -> Frames:
            """These are read as any object, and checked once their tool has been named."""
            start = self.context.position + 1

            def on_value(value: Any, text: str) -> Frames:
                span = slice(start, self.context.position + 1)

                def if_valid(name: str) -> Frames:
                    finder = self._parser(name).finder
                    if not finder.accepts([finder.document.root], value):
                        return ()
                    return win(commit(tail(ParsedCall(name, text, span))))

                return expect(b",", then=lambda: name_member(if_valid))

            return ValueParser(_ANY_OBJECT, Notation(), self.context).root(on_value)

        def members() -> Frames:
            return (*name_member(after_name), Unsuggested(expect(key, b":", then=arguments_first)))

        return expect(b"{", then=members)

    def _name(self, closers: Sequence[bytes], then: Callable[[str], Frames]) -> Frames:
        quoting = Quoting(self.context, closers, then, has_escapes=closers == [b'"'])
        return String.open(quoting, [self._names])

    @cached_property
    def _names(self) -> OneOf:
        return OneOf(list(self.constraint.tools))

    def _arguments(self, name: str, on_call: OnCall) -> Frames:
        start = self.context.position + 1

        def on_value(value: Any, text: str) -> Frames:
            return on_call(ParsedCall(name, text, slice(start, self.context.position + 1)))

        return self._parser(name).root(on_value, must_be_an_object=True)

    def _parser(self, name: str) -> ValueParser:
        """A tool's schema is first read here, when its name has been written."""
        if name not in self._parsers:
            calls = self.constraint.calls
            notation = Notation(as_bytes(calls.quote), calls.has_parameters)
            self._parsers[name] = ValueParser(self.constraint.tools[name], notation, self.context)
        return self._parsers[name]
