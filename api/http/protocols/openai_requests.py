"""These models read the bodies of OpenAI's requests, and turn them into engine requests."""

from __future__ import annotations

import functools
import logging
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, create_model

from api.http.protocols.conversation import Answer, Conversation, Tool
from api.http.protocols.validation import Body, Json, checked
from engine import InvalidRequest, Reply, SamplingParams
from engine.params.fields import COUNT, DECODING_FIELDS, FIELDS, JSON_SCHEMA
from engine.params.kinds import BOOLEAN, TEXT, Kind, choice, integer, refuse
from engine.params.prompts import GAP, MESSAGES, PROMPT

log = logging.getLogger("unmask.api")

MAX_CHOICES = 64  # n times the number of prompts
DEFAULT_GAP = 16  # tokens before a suffix. A diffusion model must fill them all
_ENGINE_FIELDS = {*DECODING_FIELDS, "model", "stream", "json_schema", "regex"}
# What we cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "audio": (),
    "best_of": (1,),
}


class StreamOptions(Body):
    include_usage: Annotated[bool, checked(BOOLEAN)] = False


class NamedSchema(Body):
    schema_: Annotated[Json, checked(JSON_SCHEMA), Field(alias="schema")]


class ResponseFormat(Body):
    type: Annotated[str, checked(choice("text", "json_object", "json_schema"))]
    json_schema: NamedSchema | None = None

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        is_read = fields.get("type") == "json_schema"
        return fields | {"json_schema": fields.get("json_schema", {}) if is_read else None}

    def reply_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Function(Body):
    name: Annotated[str, checked(TEXT)]
    description: Annotated[str, checked(TEXT)] = ""
    parameters: Annotated[Json, checked(JSON_SCHEMA)] = Field({"additionalProperties": False})

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value or name == "name"}

    def as_tool(self) -> Tool:
        closed = {"additionalProperties": False} if self.parameters.get("properties") == {} else {}
        return Tool(self.name, self.description, {"type": "object"} | closed | self.parameters)


class FunctionTool(Body):
    function: Function


ToolChoice = Literal["auto", "none", "required"] | FunctionTool


def _check_tool_choice(value: Any) -> ToolChoice:
    """A plain union would report a fault once for each of its members."""
    if isinstance(value, dict):
        return FunctionTool.model_validate(value)
    if value not in ("auto", "none", "required"):
        refuse("", "auto, none, required or a function", value)
    return value


def _check_prompts(name: str, value: Any) -> list[Any]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > MAX_CHOICES:
            refuse(name, f"at most {MAX_CHOICES} prompts", len(value))
        return [PROMPT.check(name, prompt) for prompt in value]
    # An empty prompt may stand before a suffix. Anywhere else, the engine refuses it.
    return ["" if value == "" else PROMPT.check(name, value)]


_SEVERAL_PROMPTS = {"type": "array", "items": PROMPT.schema, "minItems": 1, "maxItems": MAX_CHOICES}
_PROMPTS = Kind({"anyOf": [PROMPT.schema, _SEVERAL_PROMPTS]}, _check_prompts)


def _from_table(name: str) -> Any:
    row = FIELDS[name]
    return Annotated[Any, checked(row["kind"])], Field(None, description=row["about"])


_EngineFields: Any = create_model(
    "EngineFields",
    __base__=Body,
    **{name: _from_table(name) for name in FIELDS if name in {*_ENGINE_FIELDS, "request_id"}},
)


class OpenAIRequest(_EngineFields):
    """Both routes take these fields, beside those that come from the engine's table."""

    n: Annotated[int, checked(integer(1, MAX_CHOICES))] = 1
    max_completion_tokens: Annotated[int | None, checked(COUNT)] = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    echo: Annotated[bool, checked(BOOLEAN)] = False
    suffix: Annotated[str, checked(TEXT)] = ""
    gap_tokens: Annotated[int, checked(GAP)] = DEFAULT_GAP

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        """Refuse what we cannot honour, and respell values that `/generate` would refuse."""
        for name, neutral in _UNSUPPORTED.items():
            # By type too: on /v1/completions, `logprobs: 0` asks for them and `false` does not.
            if name in fields and (type(fields[name]), fields[name]) not in [
                (type(value), value) for value in neutral
            ]:
                problem = f"this value of {name} is not supported; leave {name} out"
                raise InvalidRequest(problem, name, "unsupported_value")
        if type(seed := fields.get("seed")) is int and -(2**63) <= seed < 0:
            fields["seed"] = seed % 2**63
        if fields.get("top_k") == -1:
            fields["top_k"] = 0
        if isinstance(stop := fields.get("stop"), str | list):
            fields["stop"] = [s for s in ([stop] if isinstance(stop, str) else stop) if s != ""]
        if fields.get("response_format") == {}:
            del fields["response_format"]
        return fields

    def choices(self) -> list[SamplingParams]:
        """Make the engine's requests: n for the first prompt, then n for the next."""
        fields = {name: getattr(self, name) for name in self.model_fields_set & _ENGINE_FIELDS}
        if "json_schema" in fields and self.schema_field() != "json_schema":
            problem = f"give {self.schema_field()} or json_schema, not both"
            raise InvalidRequest(problem, "json_schema")
        if self.response_format and (schema := self.response_format.reply_schema()) is not None:
            fields["json_schema"] = schema
        limit = self.max_completion_tokens or self.max_tokens
        fields |= {"max_tokens": limit, "open_ended": True, "stream_mode": "block_append"}
        prompts = self._prompts(limit)
        if self.n * len(prompts) > MAX_CHOICES:
            problem = f"n times the number of prompts must be at most {MAX_CHOICES}"
            raise InvalidRequest(problem, "n")
        # The choices of one prompt differ, yet a seed fixes them all.
        seeds = [None if self.seed is None else (self.seed + i) % 2**63 for i in range(self.n)]
        return [SamplingParams(**fields | own | {"seed": s}) for own in prompts for s in seeds]

    def schema_field(self) -> str:
        """Name the field that gives the reply's JSON Schema."""
        is_set = self.response_format and self.response_format.type != "text"
        return "response_format" if is_set else "json_schema"

    def echoed(self, index: int) -> str:
        """Give the text that stands before the answer of the choice at `index`."""
        return ""

    def answer(self, reply: Reply) -> Answer:
        raise NotImplementedError

    def _prompts(self, max_tokens: int | None) -> list[Json]:
        """Give, for each prompt, the engine fields that are that prompt's own."""
        raise NotImplementedError


class ChatRequest(OpenAIRequest):
    """A chat request asks for the next turn of a conversation."""

    tool_choice: Annotated[
        ToolChoice, PlainValidator(_check_tool_choice, json_schema_input_type=ToolChoice)
    ] = "auto"
    tools: list[FunctionTool] = Field(default_factory=list, fail_fast=True)
    messages: Annotated[tuple[Json, ...], checked(MESSAGES)]

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        """Tools are read only when a call is forced. Otherwise they may be of any kind."""
        if fields.get("tool_choice", "auto") in ("auto", "none"):
            if fields.pop("tools", None) or fields.get("functions"):
                _warn_of_tools()
        elif not isinstance(fields.get("tools"), list):
            fields["tools"] = []  # which `conversation` refuses
        return super().normalize(fields)

    def conversation(self) -> Conversation:
        if self.tool_choice not in ("auto", "none") and not self.tools:
            raise InvalidRequest("tool_choice forces a call, but there are no tools", "tool_choice")
        tools = [tool.function.as_tool() for tool in self.tools]
        if isinstance(self.tool_choice, FunctionTool):
            name = self.tool_choice.function.name
            if not (tools := [tool for tool in tools if tool.name == name][:1]):
                refuse("tool_choice.function.name", "the name of one of tools", name)
        return Conversation(self.messages, tools)

    def schema_field(self) -> str:
        return "tools" if self.tools else super().schema_field()

    def answer(self, reply: Reply) -> Answer:
        return self.conversation().answer(reply)

    def _prompts(self, max_tokens: int | None) -> list[Json]:
        return [self.conversation().engine_fields()]


class CompletionRequest(OpenAIRequest):
    """A completion request continues one text or several, with no chat template."""

    prompt: Annotated[list[Any], checked(_PROMPTS)]

    def echoed(self, index: int) -> str:
        return self.prompt[index // self.n] if self.echo else ""

    def answer(self, reply: Reply) -> Answer:
        return Answer(reply.fills[0] if reply.fills else reply.text)

    def _prompts(self, max_tokens: int | None) -> list[Json]:
        is_text = all(isinstance(prompt, str) for prompt in self.prompt)
        if self.suffix:
            if self.echo or not is_text:
                raise InvalidRequest("suffix needs a prompt of text, and no echo", "suffix")
            gap = {"tokens": min(self.gap_tokens, max_tokens or self.gap_tokens)}
            infill = {"max_tokens": None, "open_ended": False, "stream": False}
            return [infill | {"parts": [text, gap, self.suffix]} for text in self.prompt]
        if self.echo and not is_text:
            raise InvalidRequest("echo needs a prompt of text, not of token ids", "echo")
        return [{"prompt": prompt, "raw": True} for prompt in self.prompt]


@functools.cache
def _warn_of_tools() -> None:
    log.warning("a client offers tools. Unless tool_choice forces a call, it gets text answers")
