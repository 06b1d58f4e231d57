"""Routes for other servers' APIs, served through the adapters in `api.http.protocols`.

Each route imports its adapter lazily, so that importing pydantic does not delay startup.
"""

from __future__ import annotations

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.exchange import Exchange, Json
from api.http.state import state_of
from engine import EngineUnavailable, InvalidRequest

if TYPE_CHECKING:
    from api.http.protocols.adapter import Adapter, GenerationRequest

routes = Blueprint("protocols", __name__)

_STARTED_AT = int(time.time())


@routes.get("/v1/models")
def models() -> Response:
    return jsonify(object="list", data=[_model()], has_more=False)


@routes.get("/v1/models/<path:name>")
def model(name: str) -> Response:
    return jsonify(_model())  # as in a request, any name refers to the served model


@routes.post("/v1/chat/completions")
def chat_completions() -> Response:
    from api.http.protocols import openai_replies, openai_requests

    return _generate(openai_requests.ChatRequest, openai_replies.ChatCompletion)


@routes.post("/completions")
@routes.post("/v1/completions")
def completions() -> Response:
    from api.http.protocols import openai_replies, openai_requests

    return _generate(openai_requests.CompletionRequest, openai_replies.TextCompletion)


@routes.post("/v1/responses")
def responses() -> Response:
    from api.http.protocols import responses, responses_requests

    return _generate(responses_requests.ResponsesRequest, responses.Response)


@routes.get("/v1/responses/<response_id>")
def stored_response(response_id: str) -> Response:
    return jsonify(state_of().responses.response(response_id))


@routes.delete("/v1/responses/<response_id>")
def delete_response(response_id: str) -> Response:
    state_of().responses.delete(response_id)
    return jsonify(id=response_id, object="response", deleted=True)


@routes.post("/v1/messages")
def messages() -> Response:
    from api.http.protocols import anthropic

    return _generate(anthropic.MessagesRequest, anthropic.Message)


@routes.post("/v1/messages/count_tokens")
def count_tokens() -> Response:
    from api.http.protocols.anthropic import CountRequest

    request = CountRequest.read(read_object())
    with request.client_field_names():
        return jsonify(input_tokens=len(state_of().engine.tokenize(*request.choices())))


@routes.post("/tokenize")
def tokenize() -> Response:
    from api.http.protocols.tokens import TokenizeRequest

    engine = state_of().engine
    request = TokenizeRequest.parse(read_object())
    is_empty = request.prompt == "" and not request.messages
    ids = [] if is_empty else engine.tokenize(request.params(), request.add_special_tokens)
    token_strs = None
    if request.return_token_strs:
        texts = {id_: engine.detokenize([id_]) for id_ in set(ids)}
        token_strs = [texts[id_] for id_ in ids]
    return jsonify(
        count=len(ids),
        max_model_len=engine.health()["context_length"],
        tokens=ids,
        token_strs=token_strs,
    )


@routes.post("/detokenize")
def detokenize() -> Response:
    from api.http.protocols.tokens import DetokenizeRequest

    ids = DetokenizeRequest.parse(read_object()).tokens
    return jsonify(prompt=state_of().engine.detokenize(ids))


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
        # Anthropic's clients read these.
        "type": "model",
        "display_name": health["model"],
        "created_at": datetime.fromtimestamp(_STARTED_AT, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": health["context_length"],
    }


def _generate(request_type: type[GenerationRequest], adapter_type: type[Adapter]) -> Response:
    engine = state_of().engine
    request = request_type.read(read_object())
    adapter = adapter_type(request, engine.health()["model"])
    if len(adapter.choices) > engine.request_limit:  # on a 429, the client would retry forever
        problem = f"n times the prompts is more than this server admits ({engine.request_limit})"
        raise InvalidRequest(problem, "n")
    if request.trajectory and (request.stream or len(adapter.choices) > 1):
        problem = "trajectory needs one choice and no stream on this route"
        raise InvalidRequest(problem, "trajectory", "unsupported_value")
    with request.client_field_names():
        exchange = Exchange(adapter.request_id, adapter.choices)
    if request.stream:
        response = exchange.stream(
            adapter.chunks,
            adapter.failure,
            named_events=adapter.has_named_events,
            opening=adapter.started(exchange.requests[0].prompt_tokens),
            heartbeat=adapter.heartbeat,
        )
    else:
        replies = exchange.results()
        extras = {"trajectory": replies[0].trajectory} if request.trajectory else {}
        response = jsonify(adapter.full_response(replies) | extras)
    response.headers["X-Request-Id"] = adapter.request_id
    return response
