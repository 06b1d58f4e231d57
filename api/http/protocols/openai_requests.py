"""Request models for OpenAI's Chat Completions and Completions APIs."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from pydantic import Field

from api.http.protocols.adapter import ConversationRequest, GenerationRequest
from api.http.protocols.client_tools import ClientTools, with_custom_calls_as_functions
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Body, Json, checked
from engine import InvalidRequest, SamplingParams
from engine.params.conversation import JSON_SCHEMA, MESSAGES
from engine.params.fields import COUNT, FIELDS
from engine.params.kinds import BOOLEAN, TEXT, Kind, choice, integer, refuse
from engine.params.prompts import DEFAULT_GAP_TOKENS, GAP, PROMPT
from engine.text.fill import markers

MAX_CHOICES = 64  # n times the number of prompts
TOP_LOGPROBS = FIELDS["top_logprobs"]["kind"]


class StreamOptions(Body):
    include_usage: Annotated[bool, checked(BOOLEAN)] = False


class NamedSchema(Body):
    schema_: Annotated[Json, checked(JSON_SCHEMA), Field(alias="schema")]
    description: Annotated[str, checked(TEXT)] = ""

    def described(self) -> Json:
        return ({"description": self.description} if self.description else {}) | self.schema_


class ResponseFormat(Body):
    type: Annotated[str, checked(choice("text", "json_object", "json_schema"))]
    json_schema: NamedSchema | None = None

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        """Accept `schema` next to `type`, as llama.cpp, Anthropic and Responses send it."""
        if "schema" in fields and fields.get("type") != "text":
            return fields | {"json_schema": fields}
        has_schema = fields.get("type") == "json_schema"
        return fields | {"json_schema": fields.get("json_schema", {}) if has_schema else None}

    @classmethod
    def apply(cls, body: TranslatedFields, name: str, value: Any) -> None:
        """Constrain the reply to the format `value`, which came from the client's field `name`."""
        if value in (None, {}):
            return
        format_ = cls.parse(value, name)
        if format_.type != "text":
            schema = format_.json_schema.described() if format_.json_schema else {"type": "object"}
            body.set("json_schema", schema, name)


class Choices(Body):
    """The fields that both routes accept, in addition to those from the engine's table."""

    n: Annotated[int, checked(integer(1, MAX_CHOICES))] = 1
    max_completion_tokens: Annotated[int | None, checked(COUNT)] = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    @staticmethod
    def translate_format(body: TranslatedFields) -> None:
        ResponseFormat.apply(body, "response_format", body.fields.pop("response_format", None))

    def repeated(self, fields: Json, prompts: list[Json]) -> list[SamplingParams]:
        """Return the engine requests: n for the first prompt, then n for the next, and so on."""
        if self.n * len(prompts) > MAX_CHOICES:
            problem = f"n times the number of prompts must be at most {MAX_CHOICES}"
            raise InvalidRequest(problem, "n")
        fields["max_tokens"] = self.max_completion_tokens or fields.get("max_tokens")
        # Each choice of a prompt gets a different seed, derived from the request's seed.
        seed = fields.get("seed")
        seeds = [None if seed is None else (seed + i) % 2**63 for i in range(self.n)]
        choices: list[Json] = [
            fields | prompt | {"seed": choice_seed} for prompt in prompts for choice_seed in seeds
        ]
        return [SamplingParams(**choice) for choice in choices]


class ChatRequest(Choices, ConversationRequest):
    """A chat request asks for the next turn of a conversation."""

    messages: Annotated[tuple[Json, ...], checked(MESSAGES)]
    logprobs: Annotated[bool, checked(BOOLEAN)] = False
    top_logprobs: Annotated[int, checked(TOP_LOGPROBS)] = 0

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        cls.translate_format(body)
        for name in ("echo", "suffix", "add_special_tokens"):
            require_neutral(body.fields, name, False)
        if body.fields.get("tool_choice") == "none":  # unused tools are not validated
            body.fields.pop("tools", None)
        require_neutral(body.fields, "previous_response_id")
        body.client_tools = ClientTools(body.fields)
        messages = body.fields.get("messages")
        if isinstance(messages, list):
            body.fields["messages"] = [
                with_custom_calls_as_functions(message) for message in messages
            ]

    def conversation(self) -> list[Json]:
        return list(self.messages)

    def choices(self) -> list[SamplingParams]:
        top_logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self.repeated(self.engine_fields(), [{"top_logprobs": top_logprobs}])


def _check_prompts(name: str, value: Any) -> list[Any]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > MAX_CHOICES:
            refuse(name, f"at most {MAX_CHOICES} prompts", len(value))
        return [PROMPT.check(name, prompt) for prompt in value]
    # An empty prompt is valid with a suffix. Without one, the engine rejects it.
    return ["" if value == "" else PROMPT.check(name, value)]


_SEVERAL_PROMPTS = {"type": "array", "items": PROMPT.schema, "minItems": 1, "maxItems": MAX_CHOICES}
_PROMPTS = Kind({"anyOf": [PROMPT.schema, _SEVERAL_PROMPTS]}, _check_prompts)


class CompletionRequest(Choices, GenerationRequest):
    """A completion request continues one text or several, with no chat template."""

    prompt: Annotated[list[Any], checked(_PROMPTS)]
    logprobs: Annotated[int | None, checked(TOP_LOGPROBS)] = None
    echo: Annotated[bool, checked(BOOLEAN)] = False
    suffix: Annotated[str | None, checked(TEXT)] = None
    gap_tokens: Annotated[int | None, checked(GAP)] = None
    default_fill_tokens: ClassVar[int | None] = DEFAULT_GAP_TOKENS

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        cls.translate_format(body)
        require_neutral(body.fields, "add_special_tokens", True)
        require_neutral(body.fields, "top_logprobs", 0)
        require_neutral(body.fields, "tools")
        if isinstance(logprobs := body.fields.get("logprobs"), bool):
            body.fields["logprobs"] = 0 if logprobs else None

    def choices(self) -> list[SamplingParams]:
        if self.echo and self.logprobs is not None:
            problem = "logprobs cannot be used with echo; /score gives the likelihood of a text"
            raise InvalidRequest(problem, "logprobs", "unsupported_value")
        return self.repeated(
            self.engine_fields() | {"top_logprobs": self.logprobs}, self._prompts()
        )

    def _prompts(self) -> list[Json]:
        """Return the engine fields that are specific to each prompt."""
        is_text = all(isinstance(prompt, str) for prompt in self.prompt)
        if self.suffix is not None and (self.echo or not is_text):
            raise InvalidRequest("suffix needs a prompt of text, and no echo", "suffix")
        if self.echo and not is_text:
            raise InvalidRequest("echo needs a prompt of text, not of token ids", "echo")
        return [self._fields_of(prompt) for prompt in self.prompt]

    def _fields_of(self, prompt: str | tuple[int, ...]) -> Json:
        """A prompt that holds FIM markers is a fill, whichever model's markers they are."""
        may_be_fill = isinstance(prompt, str) and not self.echo
        fill = markers.fields_of(str(prompt), self.suffix) if may_be_fill else None
        if not fill:
            return {"prompt": prompt, "raw": True}
        has_limit = self.max_completion_tokens or self.max_tokens or self.gap_tokens
        if self.suffix is not None and not has_limit:
            fill["max_tokens"] = self.default_fill_tokens
        return fill | {"gap_tokens": self.gap_tokens}
