"""The grammar of a whole reply: optional reasoning, then a value, tool calls, or text and calls."""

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
    FrameGroup,
    Frames,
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
from engine.constraints.strings import NumberedOneOf, OneOf, Patterns
from engine.constraints.values import Notation, ValueParser
from engine.text.formats import TAGGED, CallFormat, ThoughtFormat, as_bytes, is_mark

_ANY_OBJECT = Schema({"type": "object"}, 2020)


@dataclass(frozen=True)
class Constraint:
    """What a reply must match. It is plain data that a job carries to the worker."""

    schema: Schema | None = None
    regex: str | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameter schemas, by tool name
    calls: CallFormat = TAGGED
    is_forced: bool = False  # whether the reply must be tool calls
    is_parallel: bool = True  # whether there may be several calls
    thought: ThoughtFormat | None = None  # set if reasoning may come first
    is_thinking: bool = False  # whether the prompt has already opened the reasoning block
    # If the reasoning block must be empty, its token count, which does not count against
    # max_tokens.
    empty_thought_tokens: int = 0
    given: str = ""  # the start of the reply, which is in the prompt
    marks: Mapping[int, str] = field(default_factory=dict)  # each marker token's mark, by id
    marker_texts: Mapping[str, str] = field(default_factory=dict)  # each marker's text, by mark
    shortest: tuple[int, ...] = ()  # the tokens of one valid reply, unless it may be any text

    @property
    def is_free(self) -> bool:
        """Whether the reply may be any text, and is constrained only inside a tool call."""
        return not self.is_closable and not self.is_forced

    @property
    def is_closable(self) -> bool:
        """Whether we complete a reply that hits its token limit. Tool calls are never completed."""
        return self.schema is not None or self.regex is not None

    def checker(self) -> Checker:
        """Return the state at the start of the reply."""
        grammar = Grammar(self)
        checker = Checker(grammar.reply(), grammar.context)
        return checker.feed(as_bytes(self.given)) or checker._replace(frames=())


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # as JSON, with normalized spacing
    span: slice  # of the arguments, in the checker's bytes


@dataclass(slots=True)
class CallTail(FrameGroup):
    """Parses the closers after a call's arguments. The call is complete, so they are optional."""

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
        self._parsers: dict[str, ValueParser] = {}  # by tool name, built on first use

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
        if constraint.tools and is_mark(constraint.calls.opener):  # a call also ends the reasoning
            triggers[as_bytes(constraint.calls.opener)] = self._constrained_call
        return (Scanner(triggers, may_end=constraint.is_free),)

    def _answer(self) -> Frames:
        constraint = self.constraint
        opener = as_bytes(constraint.calls.opener)
        if not constraint.is_free:
            frames = self._constrained_text()
            if constraint.tools:
                section = as_bytes(constraint.calls.section_opener)
                frames += expect(section, opener, then=self._constrained_call)
            return frames
        if opener:
            return self._free_text(self._constrained_call)
        # A call without an opening marker must start the reply. Until its arguments begin, it could
        # also be plain text, so parse both.
        return (Race((*self.call(self._after_call, commit=win), *self._free_text(None))),)

    def _constrained_text(self) -> Frames:
        constraint = self.constraint
        context = self.context
        if constraint.schema:
            parser = ValueParser(constraint.schema, Notation(), context)
            return parser.root(lambda *_: spaced(*END))
        if constraint.regex is None:
            return ()
        rule = Patterns(context, [Matcher(program_of(constraint.regex, False), context)])
        return String.open(Quoting(context, closers=(), then=lambda _: END), [rule])

    def _free_text(self, on_call: Then | None) -> Frames:
        constraint = self.constraint
        triggers = {as_bytes(constraint.calls.opener): on_call} if on_call else {}
        if constraint.thought and on_call:
            triggers[as_bytes(constraint.thought.opener)] = self._thought
        return (Scanner(triggers, may_end=True),)

    def _constrained_call(self) -> Frames:
        if not self.constraint.is_closable:
            return self.call(self._after_call)
        # At the token limit, complete the reply as a value, never by finishing a tool call.
        frames = self.call(self._after_call, commit_whole=win)
        return (Unsuggested(frames, applies=lambda: self.context.is_closing),)

    def _after_call(self, call: ParsedCall) -> Frames:
        constraint = self.constraint
        opener = as_bytes(constraint.calls.opener)
        if not constraint.is_free or not opener:
            following = [Literal(opener, self._constrained_call)] if constraint.is_parallel else []
            if closer := as_bytes(constraint.calls.section_closer):
                following.append(Literal(closer, lambda: spaced(*END)))
            return spaced(*END, *following)
        return self._free_text(self._constrained_call if constraint.is_parallel else self.rest)

    def rest(self) -> Frames:
        return (Rest(self.context.position + 1),)

    def call(self, on_call: OnCall, commit: Commit = tuple, commit_whole: Commit = tuple) -> Frames:
        """Return the frames that parse a call, from after its opener through its closer.

        `commit` is applied once the text can only be a call, and `commit_whole` once the call's
        name and arguments are complete.
        """
        calls = self.constraint.calls

        def tail(call: ParsedCall) -> Frames:
            closers = [b"}" if calls.arguments_key else b"", as_bytes(calls.closer)]
            frames = expect(*closers, then=lambda: win(on_call(call)))
            return commit_whole((CallTail(frames, call),))

        def arguments(name: str) -> Frames:
            tool = name.rpartition(":")[0] if calls.is_numbered else name
            return self._arguments(tool, tail)

        def after_brace(name: str) -> Frames:  # the brace ends the name and opens the arguments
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
            """Parse arguments that precede the name as any object, and validate them later."""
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
        rule = NumberedOneOf if self.constraint.calls.is_numbered else OneOf
        return rule(list(self.constraint.tools))

    def _arguments(self, name: str, on_call: OnCall) -> Frames:
        start = self.context.position + 1

        def on_value(value: Any, text: str) -> Frames:
            return on_call(ParsedCall(name, text, slice(start, self.context.position + 1)))

        return self._parser(name).root(on_value, must_be_an_object=True)

    def _parser(self, name: str) -> ValueParser:
        """Return the parser for a tool's arguments. Its schema is not read until it is called."""
        if name not in self._parsers:
            calls = self.constraint.calls
            notation = Notation(as_bytes(calls.quote), calls.has_parameters)
            self._parsers[name] = ValueParser(self.constraint.tools[name], notation, self.context)
        return self._parsers[name]
