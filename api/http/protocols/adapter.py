"""Base classes for every protocol: requests with the engine's fields, and reply adapters."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, create_model

from api.http import errors
from api.http.framing import EVENTS, Framing
from api.http.protocols.client_tools import ClientTools
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Body, Json, checked
from engine import InvalidRequest, Reply, SamplingParams
from engine.frontend.requests.replies import Append, Event
from engine.params.fields import DECODING_FIELDS, FIELDS

_COMMON = (*DECODING_FIELDS, "model", "stream", "json_schema", "regex", "trajectory", "prediction")
_CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "show_schema",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
)


def from_table(model_name: str, base: type[Body], names: Iterable[str]) -> Any:
    """Build a pydantic model whose validators and descriptions come from the engine's FIELDS."""
    fields: dict[str, Any] = {
        name: (
            Annotated[Any, checked(FIELDS[name]["kind"])],
            Field(None, description=FIELDS[name]["about"]),
        )
        for name in names
    }
    return create_model(model_name, __base__=base, **fields)


ModelField: Any = from_table("ModelField", Body, ["model"])
_CommonFields: Any = from_table("CommonFields", Body, (*_COMMON, "request_id"))


class GenerationRequest(_CommonFields):
    _names: dict[str, str] = PrivateAttr()  # engine field name -> the client's name for it
    _client_tools: Any = PrivateAttr()

    @classmethod
    def read(cls, body: Json) -> Self:
        translated = TranslatedFields(body)
        if "images" not in cls.model_fields:
            require_neutral(translated.fields, "images")
        cls.translate(translated)
        request = cls.parse(translated.fields)
        request._names = translated.names
        request._client_tools = translated.client_tools
        return request

    @property
    def client_tools(self) -> ClientTools:
        return self._client_tools

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        """Translate the fields that are specific to this protocol into the engine's."""

    def choices(self) -> list[SamplingParams]:
        return [SamplingParams(**self.engine_fields())]

    def engine_fields(self) -> Json:
        fields = {name: getattr(self, name) for name in self.model_fields_set & {*_COMMON}}
        return fields | {"open_ended": True, "stream_mode": "block_append"}

    @contextmanager
    def client_field_names(self) -> Iterator[None]:
        """Re-raise a validation error with the client's name for the offending field."""
        try:
            yield
        except InvalidRequest as error:
            name = error.param or ""
            client_name = self._names.get(name)
            if not client_name:
                raise
            message = str(error).replace(name, client_name, 1)
            raise InvalidRequest(message, client_name.partition(".")[0], error.code) from None


_ChatFields: Any = from_table("ChatFields", GenerationRequest, _CHAT_FIELDS)


class ConversationRequest(_ChatFields):
    continues_assistant: ClassVar[bool] = False  # whether a final assistant message is a prefill

    def conversation(self) -> list[Json]:
        raise NotImplementedError

    def engine_fields(self) -> Json:
        chat = {name: getattr(self, name) for name in self.model_fields_set & {*_CHAT_FIELDS}}
        messages = self.conversation()
        if self.continues_assistant and messages[-1]["role"] == "assistant":
            if messages[-1]["content"] or messages[-1].get("tool_calls"):
                chat.setdefault("continue_final_message", True)
            else:
                messages = messages[:-1]
        return super().engine_fields() | {"messages": messages, "show_schema": True} | chat


class Adapter:
    """Formats the replies to one request, as a single response or as a stream."""

    id_prefix: ClassVar[str]
    framing: ClassVar[Framing] = EVENTS

    def __init__(self, request: Any, model: str) -> None:
        self.request = request
        self.choices = request.choices()
        self.id: str = request.request_id or self.id_prefix + uuid.uuid4().hex
        self.request_id = self.id  # the id for status lookups and aborts
        self.created = int(time.time())
        self.model = model

    def full_response(self, replies: list[Reply]) -> Json:
        raise NotImplementedError

    def started(self, prompt_tokens: int) -> Iterable[Json]:
        """Return the chunks that open a stream, before any decoding."""
        return ()

    def heartbeat(self) -> Iterable[Json]:
        """Return keep-alive chunks for an idle stream. With none, an SSE comment is sent."""
        return ()

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        """Return the chunks for one event of the choice at `index`."""
        raise NotImplementedError

    def failure(self, error: Exception) -> Iterable[Json]:
        """Return the chunks that end a stream whose request has failed."""
        return [{"error": errors.describe(error)[1]}]


def as_append(reply: Reply) -> Append:
    """Return a whole reply as a single stream event."""
    return Append(
        id=reply.id,
        token_offset=0,
        text=reply.text,
        token_ids=reply.token_ids,
        nfe=reply.nfe,
        finished=True,
        reasoning=reply.reasoning,
        tool_calls=reply.tool_calls,
        tokens=reply.tokens,
    )


def logprobs_of(append: Append) -> list[Json]:
    """Return the new tokens' logprobs in the format of Chat Completions and Responses."""

    def entry(token: Json) -> Json:
        return {name: token[name] for name in ("token", "logprob", "bytes")}

    return [
        entry(token) | {"top_logprobs": list(map(entry, token["top_logprobs"]))}
        for token in append.tokens or ()
    ]
