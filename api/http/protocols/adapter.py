"""Every protocol's request has the engine's own fields, and an adapter writes its reply."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, create_model

from api.http.protocols.client_tools import ClientTools
from api.http.protocols.spellings import Respelled
from api.http.protocols.validation import Body, Json, checked
from engine import InvalidRequest, Reply, SamplingParams
from engine.frontend.requests.replies import Append, Event
from engine.params.fields import DECODING_FIELDS, FIELDS

_COMMON = (*DECODING_FIELDS, "model", "stream", "json_schema", "regex")
_FOR_A_CHAT = (
    *("tools", "tool_choice", "parallel_tool_calls", "show_schema", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)


def from_table(model_name: str, base: type[Body], names: Iterable[str]) -> Any:
    """Make a model whose fields the engine's table checks and describes."""
    fields: dict[str, Any] = {
        name: (
            Annotated[Any, checked(FIELDS[name]["kind"])],
            Field(None, description=FIELDS[name]["about"]),
        )
        for name in names
    }
    return create_model(model_name, __base__=base, **fields)


_CommonFields: Any = from_table("CommonFields", Body, (*_COMMON, "request_id"))


class GenerationRequest(_CommonFields):
    _names: dict[str, str] = PrivateAttr()  # the client's, for the engine's fields
    _client_tools: Any = PrivateAttr()

    @classmethod
    def read(cls, body: Json) -> Self:
        given = Respelled(body)
        cls.respell(given)
        request = cls.parse(given.fields)
        request._names = given.names
        request._client_tools = given.client_tools
        return request

    @property
    def client_tools(self) -> ClientTools:
        return self._client_tools

    @classmethod
    def respell(cls, given: Respelled) -> None:
        """Put what is the protocol's own in the engine's words."""

    def choices(self) -> list[SamplingParams]:
        return [SamplingParams(**self.engine_fields())]

    def engine_fields(self) -> Json:
        fields = {name: getattr(self, name) for name in self.model_fields_set & {*_COMMON}}
        return fields | {"open_ended": True, "stream_mode": "block_append"}

    @contextmanager
    def in_its_own_words(self) -> Iterator[None]:
        """Name the field at fault as the client knows it."""
        try:
            yield
        except InvalidRequest as error:
            if not (theirs := self._names.get(ours := error.param or "")):
                raise
            message = str(error).replace(ours, theirs, 1)
            raise InvalidRequest(message, theirs.partition(".")[0], error.code) from None


_ChatFields: Any = from_table("ChatFields", GenerationRequest, _FOR_A_CHAT)


class ConversationRequest(_ChatFields):
    def conversation(self) -> list[Json]:
        raise NotImplementedError

    def engine_fields(self) -> Json:
        own = {name: getattr(self, name) for name in self.model_fields_set & {*_FOR_A_CHAT}}
        return (
            super().engine_fields() | {"messages": self.conversation(), "show_schema": True} | own
        )


class Adapter:
    """An adapter writes the replies to one request, either whole or as a stream."""

    id_prefix: ClassVar[str]
    names_its_events: ClassVar[bool] = False  # on a line of their own, with no [DONE] at the end

    def __init__(self, request: Any, model: str) -> None:
        self.request, self.choices = request, request.choices()
        self.id: str = request.request_id or self.id_prefix + uuid.uuid4().hex
        self.request_id = self.id  # by which the request is looked up or aborted
        self.created, self.model = int(time.time()), model

    def whole(self, replies: list[Reply]) -> Json:
        raise NotImplementedError

    def started(self, prompt_tokens: int) -> Iterable[Json]:
        """Give the chunks that open a stream, before any decoding."""
        return ()

    def heartbeat(self) -> Iterable[Json]:
        """Give the chunks that break a long silence. With none, a comment does."""
        return ()

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        """Give the chunks for one event of the choice at `index`."""
        raise NotImplementedError

    def failure(self, error: Exception) -> Iterable[Json]:
        """Give the chunks that end a stream whose request has failed."""
        raise NotImplementedError


def as_append(reply: Reply) -> Append:
    """Give all of a reply as one piece of a stream. Of an infill, that is the fill."""
    text = reply.fills[0] if reply.fills else reply.text
    asides = reply.reasoning, reply.tool_calls, reply.tokens
    return Append(reply.id, 0, text, reply.token_ids, reply.nfe, True, *asides)


def logprobs_of(append: Append) -> list[Json]:
    """Give the new tokens as both of OpenAI's chat protocols list them."""

    def entry(token: Json) -> Json:
        return {name: token[name] for name in ("token", "logprob", "bytes")}

    return [
        entry(token) | {"top_logprobs": list(map(entry, token["top_logprobs"]))}
        for token in append.tokens or ()
        if "logprob" in token  # which the given text of an infill lacks
    ]
