"""Render a conversation, its tools and its schema with the model's own chat template.

Templates are neither trusted nor recognized by name. Each is probed once with small conversations,
to learn how it formats a tool call and what content it would drop.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from engine.errors import InvalidRequest
from engine.messages import PlacedPicture
from engine.params.fields import SamplingParams, ScoreParams
from engine.text import formats, history
from engine.text.formats import CallFormat, ThoughtFormat
from engine.text.history import as_json
from engine.text.tokenizer import TemplateError, Tokenizer, replace_in_json
from engine.text.tool_display import for_display
from engine.text.typescript import declarations

Json = Mapping[str, Any]
Rewrite = Callable[[Sequence[Json]], Sequence[Json]]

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
_TYPESCRIPT_VARIABLE = "tools_ts_str"
_CALL = {
    "id": "functions.probe:0",
    "type": "function",
    "function": {"name": "probe", "arguments": {}},
}


class Opening(NamedTuple):
    """A tokenized prompt, and the state in which the reply starts."""

    ids: tuple[int, ...]
    thought: ThoughtFormat | None = None  # set if the reply may contain reasoning
    is_thinking: bool = False
    given: str = ""  # the prefilled start of a forced tool call
    empty_thought_tokens: int = 0  # the length of the reasoning block, if it must be empty
    pictures: tuple[PlacedPicture, ...] = ()


def as_messages(params: SamplingParams | ScoreParams) -> Sequence[Json]:
    return params.messages or [{"role": "user", "content": str(params.prompt or "")}]


class Chat:
    def __init__(self, tokenizer: Tokenizer, is_toy: bool = False) -> None:
        """A toy model cannot follow descriptions of tools or schemas, so it is shown none."""
        self._tokenizer = tokenizer
        self._is_toy = is_toy

    def _try_render(self, messages: Sequence[Json], **options: Any) -> str:
        try:
            return self._tokenizer.render(messages, **options)
        except TemplateError:
            return ""

    def _try_render_call(self, text: str) -> str:
        turn = {"role": "assistant", "content": text, "tool_calls": [_CALL]}
        return self._try_render(
            [_USER, turn], **self._tool_options([{"type": "function", "function": _PROBE}])
        )

    def _tool_options(self, tools: Sequence[Json]) -> dict[str, Any]:
        if _TYPESCRIPT_VARIABLE in self._tokenizer.template:
            return {"tools": tools, _TYPESCRIPT_VARIABLE: declarations(tools)}
        return {"tools": tools}

    @cached_property
    def _native_calls(self) -> CallFormat | None:
        """The template's tool call format, if it renders tools and calls in a format we know."""
        text = self._try_render_call("")
        known = [formats.TAGGED, formats.XML, formats.GEMMA, formats.BARE]
        if self._tokenizer.is_added(formats.KIMI.section_opener):
            known.append(formats.KIMI)
        if "PROBED" not in text:
            return None
        for format_ in known:
            if format_.opener + format_.padding + format_.head("probe") in text:
                return format_
        return None

    @cached_property
    def _shows_whole_schemas(self) -> bool:
        return "DEFINED" in self._try_render_call("")

    @cached_property
    def _shows_text_before_calls(self) -> bool:
        return "probe" in self._try_render_call("SAID").partition("SAID")[2]

    @cached_property
    def _native_thought(self) -> ThoughtFormat | None:
        tokenizer = self._tokenizer
        for format_ in (formats.THINK, formats.CHANNEL):
            if tokenizer.is_added(format_.closer) or format_.closer in tokenizer.template:
                return format_
        return None

    @cached_property
    def _has_system(self) -> bool:
        return "PROBED" in self._try_render([{"role": "system", "content": "PROBED"}, _USER])

    @cached_property
    def _turn_opener(self) -> str:
        """The first line of what the template writes to open the model's turn."""
        closed = self._try_render([_USER], add_generation_prompt=False)
        opened = self._try_render([_USER])
        added = opened.removeprefix(closed) if opened.startswith(closed) else ""
        return "".join(added.lstrip().partition("\n")[:2])

    @cached_property
    def marks(self) -> dict[str, str]:
        """Maps each marker that is a single token to its mark (see formats.py)."""
        thought = self._native_thought
        calls = self._native_calls
        markers = [thought.opener, thought.closer] if thought else []
        if calls:
            markers += [calls.opener, calls.closer, calls.quote, calls.after_name]
            markers += [calls.section_opener, calls.section_closer]
        tokens = [
            marker for marker in markers if len(marker) > 1 and self._tokenizer.is_added(marker)
        ]
        return {marker: chr(formats.FIRST_MARK + n) for n, marker in enumerate(tokens)}

    @cached_property
    def calls(self) -> CallFormat:
        return formats.with_marks(self._native_calls or formats.TAGGED, self.marks)

    @cached_property
    def thought(self) -> ThoughtFormat | None:
        return self._native_thought and formats.with_marks(self._native_thought, self.marks)

    @cached_property
    def shows_tools(self) -> bool:
        return bool(self._native_calls) or not self._is_toy

    def open(self, params: SamplingParams, finish: Rewrite = list) -> Opening:
        """`finish` is applied to the messages just before the template gets them."""
        options = dict(params.chat_template_kwargs or {}) | _ending_options(params)
        # A reply that is constrained from its first token only gets reasoning if the request asks
        # for it.
        is_constrained = params.is_forced or params.constraint_field
        if is_constrained and self.thought:
            options.setdefault("enable_thinking", False)
        ids = self._encode(params, options, finish)
        thought = self._native_thought
        is_thinking = self._is_thinking(ids)
        if not is_constrained or is_thinking or (thought and options["enable_thinking"]):
            return Opening(ids, self.thought, is_thinking)
        empty_thought = self._empty_thought(ids)
        if not params.is_forced:
            allowed_thought = self.thought if empty_thought else None
            return Opening(ids, allowed_thought, empty_thought_tokens=len(empty_thought))
        # Prefill the start of the call, so that max_tokens is spent only on what the model chooses.
        calls = self.calls
        first, *others = params.callable_tools
        prefill = calls.section_opener + calls.opener + calls.padding
        if not others:
            prefill += calls.head(first)
        if self.shows_tools:
            ids += empty_thought + self._encode_marked(prefill)
        return Opening(ids, given=prefill)

    def open_without_thinking(self, question: str) -> tuple[int, ...]:
        """Return the tokens of a chat up to where the text of the model's answer begins."""
        params = SamplingParams(prompt=question, chat_template_kwargs={"enable_thinking": False})
        ids = self.open(params).ids
        if self._native_thought and self._is_thinking(ids):  # the template always opens a thought
            return ids + self._tokenizer.encode(f"{self._native_thought.closer}\n", framed=False)
        return ids + self._empty_thought(ids)

    def _ends_with(self, ids: Sequence[int], text: str) -> bool:
        return self._tokenizer.decode(ids[-16:], specials=True).rstrip().endswith(text.rstrip())

    def _is_thinking(self, ids: Sequence[int]) -> bool:
        thought = self._native_thought
        return bool(thought and self._ends_with(ids, thought.opener + thought.label))

    def _empty_thought(self, ids: Sequence[int]) -> tuple[int, ...]:
        """With thinking off, Gemma still starts its turn with an empty reasoning block."""
        thought = self._native_thought
        if not (thought and thought.label and self._ends_with(ids, self._turn_opener)):
            return ()
        written = f"{thought.opener}{thought.label}\n{thought.closer}"
        return self._tokenizer.encode(written, framed=False)

    def _encode_marked(self, text: str) -> tuple[int, ...]:
        markers = {mark: marker for marker, mark in self.marks.items()}
        ids: tuple[int, ...] = ()
        for is_marks, run in groupby(text, markers.__contains__):
            if is_marks:
                ids += self._tokenizer.ids_of([markers[mark] for mark in run])
            else:
                ids += self._tokenizer.encode_part("".join(run))[0]
        return ids

    def _encode(
        self, params: SamplingParams, options: dict[str, Any], finish: Rewrite
    ) -> tuple[int, ...]:
        messages = [self._escape_message(message) for message in as_messages(params)]
        tools = [] if params.tool_choice == "none" else self._escape_tags(list(params.tools or ()))
        if params.show_schema and params.json_schema is not None and not self._is_toy:
            schema = _SCHEMA.format(schema=as_json(params.json_schema))
            messages = self._with_system(messages, schema)
        if (instruction := _VERBOSITY.get(str(options.get("verbosity")))) and not self._is_toy:
            messages = self._with_system(messages, instruction)
        if tools and self._native_calls:
            options = options | self._template_tool_options(tools)
        elif tools and self.shows_tools:
            described = "\n".join(as_json(tool["function"]) for tool in tools)
            messages = self._with_system(messages, _TOOLS.format(tools=described))
        try:
            return self._encode_native(messages, options, finish)
        except TemplateError:
            simplified = history.alternating(history.with_tools_as_text(messages), self._has_system)
            return self._tokenizer.encode_chat(finish(simplified), options)

    def _encode_native(
        self, messages: Sequence[Json], options: Json, finish: Rewrite
    ) -> tuple[int, ...]:
        calls = self._native_calls
        fence = secrets.token_hex(16)
        if not calls:
            if self.shows_tools:
                messages = history.with_tools_as_text(messages)
        elif options["add_generation_prompt"] or not messages[-1].get("tool_calls"):
            messages = history.with_calls_answered(messages)
            if calls.is_numbered:
                messages = history.with_ids_that_name_tools(messages, calls.before_name)
            if not calls.opener:  # without an opener, a call must be a whole turn
                messages = history.with_one_call_in_a_message(messages)
        if calls and calls.opener and not self._shows_text_before_calls:
            joined = history.with_consecutive_merged(messages, ["assistant"])
            messages = [_with_text_in_its_call(message, fence) for message in joined]
        patch = partial(
            self._patch_prompt, fence=fence, must_be_open=options["add_generation_prompt"]
        )
        return self._tokenizer.encode_chat(finish(messages), options, patch)

    def _patch_prompt(self, prompt: str, fence: str, must_be_open: bool) -> str:
        """Patch the rendered prompt: move fenced text before its call, and open the model's turn.

        `_with_text_in_its_call` put that text inside the call's name.
        """
        if fence in prompt and self._native_calls:
            start = re.escape(self._native_calls.opener)
            prompt = re.sub(f"(?s)({start}[^<]{{0,32}}?)<{fence}>(.*?)</{fence}>", r"\2\1", prompt)
            prompt = re.sub(f"(?s)<{fence}>.*?</{fence}>", "", prompt)
        end = self._tokenizer.decode(self._tokenizer.end_of_turn, specials=True)
        if end and self._native_calls == formats.GEMMA:
            # Gemma's early template ends the first of two assistant messages without starting a new
            # turn.
            opener = re.escape(self._turn_opener.partition(">")[0])
            prompt = re.sub(rf"{re.escape(end)}\n(?!{opener}|$)", "\n", prompt)
        if must_be_open and end and prompt.rfind(self._turn_opener) < prompt.rfind(end):
            prompt += self._turn_opener
        return prompt

    def _template_tool_options(self, tools: Sequence[Json]) -> dict[str, Any]:
        try:
            if not self._shows_whole_schemas:
                tools = [{**tool, "function": for_display(tool["function"])} for tool in tools]
            return self._tool_options(tools)
        except (AttributeError, TypeError, RecursionError):
            raise InvalidRequest("tools has a schema that is not valid", "tools") from None

    def _escape_message(self, message: Json) -> Json:
        if message["role"] == "tool":
            return self._escape_tags(message)
        if "tool_calls" in message and not self._native_calls:
            return {**message, "tool_calls": self._escape_tags(message["tool_calls"])}
        return message

    def _escape_tags(self, value: Any) -> Any:
        """Escape the tool tags that are not tokens, so that tool content cannot forge them."""

        def escaped(tag: re.Match[str]) -> str:
            is_token = self._native_calls and self._tokenizer.is_added(tag[0])
            return tag[0] if is_token else f"&lt;{tag[0][1:]}"

        return replace_in_json(value, _TAGS, escaped)

    def _with_system(self, messages: Sequence[Json], text: str) -> list[Json]:
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system or not self._tokenizer.template:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _with_text_in_its_call(message: Json, fence: str) -> Json:
    """Move a message's text into its first call's name, between fences, for `_patch_prompt`.

    Gemma's template would otherwise put the text after the calls' results, and then end the turn.
    """
    if not message.get("tool_calls") or not message["content"]:
        return message
    first, *others = message["tool_calls"]
    name = f"<{fence}>{message['content'].strip()}</{fence}>{first['function']['name']}"
    first = {**first, "function": {**first["function"], "name": name}}
    return {**message, "content": "", "tool_calls": [first, *others]}


def _ending_options(params: SamplingParams) -> dict[str, bool]:
    if params.continue_final_message:
        return {"add_generation_prompt": False, "continue_final_message": True}
    return {"add_generation_prompt": params.add_generation_prompt is not False}
