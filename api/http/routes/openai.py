"""OpenAI's routes, and the shapes of their replies."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.exchange import Exchange, Json
from api.http.routes import openai_requests
from api.http.state import state_of
from engine import EngineUnavailable, InvalidRequest, Reply
from engine.frontend.requests.replies import Event

routes = Blueprint("openai", __name__)

_STARTED_AT = int(time.time())


@routes.get("/v1/models")
def models() -> Response:
    return jsonify(object="list", data=[_model()])


@routes.get("/v1/models/<path:name>")
def model(name: str) -> Response:
    return jsonify(_model())  # as in a request, any name means the one that is served


@routes.post("/v1/chat/completions")
def chat_completions() -> Response:
    return _Completion(chat=True).respond()


@routes.post("/completions")
@routes.post("/v1/completions")
def completions() -> Response:
    return _Completion(chat=False).respond()


def _model() -> Json:
    health = state_of().engine.health()
    if health["model"] is None:
        raise EngineUnavailable(
            f"the model is not known yet: {health['error']}", code=health["status"]
        )
    return {
        "id": health["model"],
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "unmask",
        "max_model_len": health["context_length"],
    }


class _Completion:
    def __init__(self, *, chat: bool) -> None:
        self.chat, self.call = chat, openai_requests.parse(read_object(), chat=chat)
        self.id = self.call.request_id or f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.created, self.model = int(time.time()), state_of().engine.health()["model"]
        self.begun: set[int] = set()
        self.replies: dict[int, Reply] = {}

    def respond(self) -> Response:
        limit = state_of().engine.request_limit
        if len(self.call.choices) > limit:  # a 429 would have the client try for ever
            raise InvalidRequest(
                f"n times the prompts is more than this server admits ({limit})", "n"
            )
        exchange = self._submit()
        if self.call.stream:
            response = exchange.stream(self._chunks, lambda error: {"error": error})
        else:
            self.replies = dict(enumerate(exchange.results()))
            choices = [
                self._choice(i, self.call.answer(reply), reply) for i, reply in self.replies.items()
            ]
            response = jsonify(self._envelope(choices) | {"usage": self._usage()})
        response.headers["X-Request-Id"] = self.id
        return response

    def _submit(self) -> Exchange:
        try:
            return Exchange(
                (f"{self.id[:120]}.{index}" if index else self.id, params)
                for index, params in enumerate(self.call.choices)
            )
        except InvalidRequest as error:  # name the field as the client knows it
            ours = error.param or ""
            if theirs := {"json_schema": self.call.schema_field, "parts": "suffix"}.get(ours):
                raise InvalidRequest(
                    str(error).replace(ours, theirs, 1), theirs, error.code
                ) from None
            raise

    def _chunks(self, index: int, event: Event) -> Iterator[Json]:
        if not isinstance(event, Reply):
            if event.text:
                yield self._envelope([self._choice(index, event.text)])
            return
        self.replies[index] = event
        unsent = "" if self.call.choices[index].stream else self.call.answer(event)
        yield self._envelope([self._choice(index, unsent, event)])
        if self.call.include_usage and len(self.replies) == len(self.call.choices):
            yield self._envelope([]) | {"usage": self._usage()}

    def _choice(self, index: int, text: str, reply: Reply | None = None) -> Json:
        is_first = index not in self.begun
        self.begun.add(index)
        # OpenAI has no `abort`, and its clients refuse words that they do not know.
        reason = reply and ("stop" if reply.finish_reason == "stop" else "length")
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reason}
        if not self.chat:
            echoed = str(self.call.choices[index].prompt) if self.call.echo and is_first else ""
            return choice | {"text": echoed + text}
        message: Json
        if self.call.tools and reason == "stop":
            call = self.call.tools.call(text) | ({"index": 0} if self.call.stream else {})
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
            choice["finish_reason"] = "tool_calls"
        elif is_first:
            message = {"role": "assistant", "content": text}
        else:
            message = {"content": text} if text else {}
        return choice | {"delta" if self.call.stream else "message": message}

    def _envelope(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.call.stream else "chat.completion"
        return {
            "id": self.id,
            "object": kind if self.chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        } | ({"usage": None} if self.call.include_usage else {})

    def _usage(self) -> Json:
        one_for_each_prompt = [reply for n, reply in self.replies.items() if n % self.call.n == 0]
        prompt = sum(reply.usage["prompt_tokens"] for reply in one_for_each_prompt)
        completion = sum(reply.usage["completion_tokens"] for reply in self.replies.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(reply.cached_tokens for reply in one_for_each_prompt)
            },
        }
