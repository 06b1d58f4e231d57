"""Request models for Ollama's `/api/chat` and `/api/generate`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Self

from api.http.keep_alive import KEEP_ALIVE
from api.http.protocols.adapter import ConversationRequest, GenerationRequest, ModelField
from api.http.protocols.openai_requests import TOP_LOGPROBS
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Body, Json, checked
from engine import InvalidRequest, SamplingParams
from engine.params.content import IMAGES, images_before
from engine.params.conversation import JSON_SCHEMA, MESSAGES
from engine.params.kinds import BOOLEAN, OBJECT, TEXT, Kind, choice, entries, refuse
from engine.text.fill import markers

_LEVEL = choice("minimal", "low", "medium", "high", "max")
_THINK = Kind({"anyOf": [BOOLEAN.schema, _LEVEL.schema]}, BOOLEAN.check)
_FORMAT = Kind({"anyOf": [{"enum": ["", "json"]}, JSON_SCHEMA.schema]}, lambda _, value: value)
_BARE_TEMPLATES = ("{{ .Prompt }}", "{{.Prompt}}")


class ShowRequest(ModelField):
    """`name` is the older spelling of `model`."""

    name: Annotated[str | None, checked(TEXT)] = None


class LoadRequest(ModelField):
    """A chat with no messages, or an empty prompt, only loads or unloads its model."""

    keep_alive: Annotated[Any, checked(KEEP_ALIVE)] = None


class _Shared(Body):
    """The fields that both routes accept, in addition to those from the engine's table."""

    stream: Annotated[bool, checked(BOOLEAN)] = True
    options: Annotated[Json | None, checked(OBJECT)] = None
    format: Annotated[Any, checked(_FORMAT)] = None
    think: Annotated[Any, checked(_THINK)] = None
    keep_alive: Annotated[Any, checked(KEEP_ALIVE)] = None
    logprobs: Annotated[bool, checked(BOOLEAN)] = False
    top_logprobs: Annotated[int, checked(TOP_LOGPROBS)] = 0

    @classmethod
    def read(cls, body: Json) -> Self:
        """Lift `options` to the top level, where the other protocols have them."""
        options = _without_defaults(OBJECT.check("options", body.get("options") or {}))
        for name in options.keys() & body.keys():
            if body[name] not in (None, options[name]):
                raise InvalidRequest(f"give {name[:100]} or options.{name[:100]}, not both", name)
        fields = body | options
        if fields.get("stream") is None:
            fields["stream"] = True
        if isinstance(level := fields.get("think"), str):
            fields |= {"think": True, "reasoning_effort": _LEVEL.check("think", level)}
        return super().read(fields)  # type: ignore[misc]

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        require_neutral(body.fields, "_debug_render_only", False)
        format_ = body.fields.get("format")
        if format_ == "json":
            body.set("json_schema", {"type": "object"}, "format")
        elif isinstance(format_, dict):
            body.set("json_schema", format_, "format")
        elif format_ not in (None, ""):
            refuse("format", '"json" or a JSON Schema', format_)

    def logprob_fields(self) -> Json:
        return {"top_logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None}


def _without_defaults(options: Json) -> Json:
    """Drop the values with which Ollama means no limit, or a random seed."""
    least = {"num_predict": 1, "seed": 0}
    return {
        name: value
        for name, value in options.items()
        if value is not None and not (name in least and type(value) is int and value < least[name])
    }


class OllamaChat(_Shared, ConversationRequest):
    """`options` takes Ollama's sampling options, and any decoding field."""

    messages: Annotated[tuple[Json, ...], checked(MESSAGES)]
    continues_assistant: ClassVar[bool] = True

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        super().translate(body)
        listed = entries("messages", body.fields.get("messages"), "message")
        body.fields["messages"] = [_message(message) for _, message in listed]

    def conversation(self) -> list[Json]:
        return list(self.messages)

    def choices(self) -> list[SamplingParams]:
        return [SamplingParams(**self.engine_fields(), **self.logprob_fields())]


def _message(message: Json) -> Json:
    role = message.get("role")
    content = message.get("content")
    if content is None:  # the Python client leaves out an empty text
        content = ""
    return message | {
        "role": role.lower() if isinstance(role, str) else role,
        "content": content,
        "reasoning_content": message.get("thinking"),
        "name": message.get("tool_name") or message.get("name"),
    }


class OllamaGenerate(_Shared, GenerationRequest):
    """The prompt is one user message, unless it is `raw` or has a `suffix`."""

    prompt: Annotated[str, checked(TEXT)] = ""
    suffix: Annotated[str, checked(TEXT)] = ""
    system: Annotated[str, checked(TEXT)] = ""
    images: Annotated[tuple[str, ...], checked(IMAGES)] = ()
    raw: Annotated[bool, checked(BOOLEAN)] = False
    chat_template_kwargs: Annotated[Json | None, checked(OBJECT)] = None

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        super().translate(body)
        fields = body.fields
        require_neutral(fields, "context")
        require_neutral(fields, "tools")
        require_neutral(fields, "template", *_BARE_TEMPLATES)
        if fields.get("template"):
            fields["raw"] = True
        if fields.get("raw") or fields.get("suffix"):  # there is no template to read these
            require_neutral(fields, "system")
            require_neutral(fields, "images")
            require_neutral(fields, "think", False)
        body.names["messages"] = "images" if fields.get("images") else "prompt"

    def choices(self) -> list[SamplingParams]:
        return [SamplingParams(**self.engine_fields() | self.logprob_fields() | self._prompt())]

    def _prompt(self) -> Json:
        if self.suffix or self.raw:  # Ollama's Go client sends an empty suffix with every prompt
            fill = markers.fields_of(self.prompt, self.suffix or None)
            return fill or {"prompt": self.prompt, "raw": True}
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {
            "messages": [
                *system,
                {"role": "user", "content": images_before(self.prompt, self.images)},
            ],
            "show_schema": True,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
