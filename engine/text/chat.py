"""This module puts a conversation, its tools and its schema through the model's own template.

No template is trusted, or known by its name. Each is tried once on small conversations, to learn
how it writes a call and what it would lose.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from engine.errors import InvalidRequest
from engine.params.fields import SamplingParams, ScoreParams
from engine.text import formats, history
from engine.text.formats import CallFormat, ThoughtFormat
from engine.text.history import as_json
from engine.text.tokenizer import TemplateError, Tokenizer, substituted
from engine.text.tool_display import for_display

Json = Mapping[str, Any]

_TOOLS = """You can call these tools:
<tools>
{tools}
</tools>
If the request needs one of them, reply with a call for each, in just this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
If no tool is needed, answer in plain words."""
_SCHEMA = "Answer with JSON that is valid under this JSON Schema:\n{schema}"
_VERBOSITY = {"low": "Keep your answers short.", "high": "Answer in full detail."}
_TAGS = re.compile(r"</?(tools|tool_call|tool_response)>")

_USER: Json = {"role": "user", "content": "a"}
_PROBE = {
    "name": "probe",
    "description": "PROBED",
    "parameters": {
        "type": "object",
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/B"}, {"type": "null"}]}},
        "$defs": {"B": {"type": "object", "properties": {"DEFINED": {"type": "string"}}}},
    },
}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "probe", "arguments": {}}}


class Opening(NamedTuple):
    """This is a prompt, and what is known of the reply that follows it."""

    ids: tuple[int, ...]
    thought: ThoughtFormat | None = None  # if one may come
    is_thinking: bool = False
    given: str = ""  # the start of a forced call
    empty_thought_tokens: int = 0  # if the thought must be empty


def as_messages(params: SamplingParams | ScoreParams) -> Sequence[Json]:
    return params.messages or [{"role": "user", "content": str(params.prompt or "")}]


class Chat:
    def __init__(self, tokenizer: Tokenizer, is_toy: bool = False) -> None:
        """A toy cannot follow a description, so it is given none."""
        self._tokenizer = tokenizer
        self._is_toy = is_toy

    def _tried(self, messages: Sequence[Json], **options: Any) -> str:
        try:
            return self._tokenizer.render(messages, **options)
        except TemplateError:
            return ""

    def _tried_with_a_call(self, text: str) -> str:
        turn = {"role": "assistant", "content": text, "tool_calls": [_CALL]}
        return self._tried([_USER, turn], tools=[{"type": "function", "function": _PROBE}])

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        """Give the template's format, if it shows both tools and calls, in a way that we know."""
        text = self._tried_with_a_call("")
        known = (formats.TAGGED, formats.XML, formats.GEMMA, formats.BARE)
        starts = {each: each.opener + each.padding + each.head("probe") for each in known}
        return next((each for each in known if "PROBED" in text and starts[each] in text), None)

    @cached_property
    def _shows_whole_schemas(self) -> bool:
        return "DEFINED" in self._tried_with_a_call("")

    @cached_property
    def _shows_text_before_calls(self) -> bool:
        return "probe" in self._tried_with_a_call("SAID").partition("SAID")[2]

    @cached_property
    def _own_thought(self) -> ThoughtFormat | None:
        tokenizer = self._tokenizer
        known = (formats.THINK, formats.CHANNEL)
        return next(
            (t for t in known if tokenizer.is_added(t.closer) or t.closer in tokenizer.template),
            None,
        )

    @cached_property
    def _has_system(self) -> bool:
        return "PROBED" in self._tried([{"role": "system", "content": "PROBED"}, _USER])

    @cached_property
    def _turn_opener(self) -> str:
        """The first line of what the template writes to open the model's turn."""
        closed = self._tried([_USER], add_generation_prompt=False)
        opened = self._tried([_USER])
        added = opened.removeprefix(closed) if opened.startswith(closed) else ""
        return "".join(added.lstrip().partition("\n")[:2])

    @cached_property
    def marks(self) -> dict[str, str]:
        """Give the mark of each marker that is a token."""
        thought = self._own_thought
        calls = self._own_calls
        markers = [thought.opener, thought.closer] if thought else []
        markers += [calls.opener, calls.closer, calls.quote] if calls else []
        tokens = [each for each in markers if len(each) > 1 and self._tokenizer.is_added(each)]
        return {marker: chr(formats.FIRST_MARK + n) for n, marker in enumerate(tokens)}

    @cached_property
    def calls(self) -> CallFormat:
        return formats.with_marks(self._own_calls or formats.TAGGED, self.marks)

    @cached_property
    def thought(self) -> ThoughtFormat | None:
        return self._own_thought and formats.with_marks(self._own_thought, self.marks)

    @cached_property
    def shows_tools(self) -> bool:
        return bool(self._own_calls) or not self._is_toy

    def open(self, params: SamplingParams) -> Opening:
        options = dict(params.chat_template_kwargs or {}) | _ending(params)
        # A reply that is held from its first token has no room for a thought that nobody asked for.
        is_held = params.is_forced or params.constraint_field
        if is_held and self.thought:
            options.setdefault("enable_thinking", False)
        ids = self._encode(params, options)
        tail = self._tokenizer.decode(ids[-16:], specials=True).rstrip()
        thought = self._own_thought
        is_thinking = bool(thought and tail.endswith(thought.opener + thought.label))
        if not is_held or is_thinking or (thought and options["enable_thinking"]):
            return Opening(ids, self.thought, is_thinking)
        # With thinking off, Gemma still opens its turn with an empty thought.
        empty_thought: tuple[int, ...] = ()
        if thought and thought.label and tail.endswith(self._turn_opener.rstrip()):
            written = f"{thought.opener}{thought.label}\n{thought.closer}"
            empty_thought = self._tokenizer.encode(written, framed=False)
        if not params.is_forced:
            may_come = self.thought if empty_thought else None
            return Opening(ids, may_come, empty_thought_tokens=len(empty_thought))
        # The call's start goes in the prompt, so that all of max_tokens is for what is still open.
        calls = self._own_calls or formats.TAGGED
        first, *others = params.callable_tools
        rest = calls.padding + ("" if others else calls.head(first))
        if self.shows_tools:
            ids += empty_thought + self._tokenizer.encode_after_marker(calls.opener, rest)
        return Opening(ids, given=self.calls.opener + rest)

    def _encode(self, params: SamplingParams, options: dict[str, Any]) -> tuple[int, ...]:
        messages = [self._inert_message(each) for each in as_messages(params)]
        tools = [] if params.tool_choice == "none" else self._inert(list(params.tools or ()))
        if params.show_schema and params.json_schema is not None and not self._is_toy:
            schema = _SCHEMA.format(schema=as_json(params.json_schema))
            messages = self._with_system(messages, schema)
        if (wish := _VERBOSITY.get(str(options.get("verbosity")))) and not self._is_toy:
            messages = self._with_system(messages, wish)
        if tools and self._own_calls:
            options = options | {"tools": self._for_the_template(tools)}
        elif tools and self.shows_tools:
            described = "\n".join(as_json(tool["function"]) for tool in tools)
            messages = self._with_system(messages, _TOOLS.format(tools=described))
        try:
            return self._encode_as_it_is(messages, options)
        except TemplateError:
            plainest = history.alternating(history.with_tools_as_text(messages), self._has_system)
            return self._tokenizer.encode_chat(plainest, options)

    def _encode_as_it_is(self, messages: Sequence[Json], options: Json) -> tuple[int, ...]:
        calls = self._own_calls
        fence = secrets.token_hex(16)
        if not calls:
            messages = history.with_tools_as_text(messages) if self.shows_tools else messages
        elif options["add_generation_prompt"] or not messages[-1].get("tool_calls"):
            messages = history.with_calls_answered(messages)
            if not calls.opener:  # so a call is a whole turn
                messages = history.with_one_call_in_a_message(messages)
        if calls and calls.opener and not self._shows_text_before_calls:
            joined = history.with_runs_joined(messages, ["assistant"])
            messages = [_with_text_in_its_call(each, fence) for each in joined]
        mend = partial(self._mended, fence=fence, must_be_open=options["add_generation_prompt"])
        return self._tokenizer.encode_chat(messages, options, mend)

    def _mended(self, prompt: str, fence: str, must_be_open: bool) -> str:
        """Move fenced text from a call's name to before that call, and open the model's turn."""
        if fence in prompt and self._own_calls:
            start = re.escape(self._own_calls.opener)
            prompt = re.sub(f"(?s)({start}[^<]{{0,32}}?)<{fence}>(.*?)</{fence}>", r"\2\1", prompt)
            prompt = re.sub(f"(?s)<{fence}>.*?</{fence}>", "", prompt)
        end = self._tokenizer.decode(self._tokenizer.end_of_turn, specials=True)
        if end and self._own_calls == formats.GEMMA:
            # Its early template ends the first of two assistant messages, and opens no new turn.
            opener = re.escape(self._turn_opener.partition(">")[0])
            prompt = re.sub(rf"{re.escape(end)}\n(?!{opener}|$)", "\n", prompt)
        if must_be_open and end and prompt.rfind(self._turn_opener) < prompt.rfind(end):
            prompt += self._turn_opener
        return prompt

    def _for_the_template(self, tools: Sequence[Json]) -> Sequence[Json]:
        if self._shows_whole_schemas:
            return tools
        try:
            return [{**tool, "function": for_display(tool["function"])} for tool in tools]
        except (AttributeError, TypeError, RecursionError):
            raise InvalidRequest("tools has a schema that is not valid", "tools") from None

    def _inert_message(self, message: Json) -> Json:
        if message["role"] == "tool":
            return self._inert(message)
        if "tool_calls" in message and not self._own_calls:
            return {**message, "tool_calls": self._inert(message["tool_calls"])}
        return message

    def _inert(self, value: Any) -> Any:
        """Escape the tags that are no tokens, since then nothing else tells ours from a tool's."""

        def escaped(tag: re.Match[str]) -> str:
            is_token = self._own_calls and self._tokenizer.is_added(tag[0])
            return tag[0] if is_token else f"&lt;{tag[0][1:]}"

        return substituted(value, _TAGS, escaped)

    def _with_system(self, messages: Sequence[Json], text: str) -> list[Json]:
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system or not self._tokenizer.template:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _with_text_in_its_call(message: Json, fence: str) -> Json:
    """Gemma's template puts a message's text after its calls' results, and then ends the turn."""
    if not message.get("tool_calls") or not message["content"]:
        return message
    first, *others = message["tool_calls"]
    name = f"<{fence}>{message['content'].strip()}</{fence}>{first['function']['name']}"
    first = {**first, "function": {**first["function"], "name": name}}
    return {**message, "content": "", "tool_calls": [first, *others]}


def _ending(params: SamplingParams) -> dict[str, bool]:
    if params.continue_final_message:
        return {"add_generation_prompt": False, "continue_final_message": True}
    return {"add_generation_prompt": params.add_generation_prompt is not False}
