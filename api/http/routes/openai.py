"""These routes speak OpenAI's protocol, through its adapter in `api.http.protocols`."""

from __future__ import annotations

import time

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.exchange import Exchange, Json
from api.http.state import state_of
from engine import EngineUnavailable, InvalidRequest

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
    return _complete(chat=True)


@routes.post("/completions")
@routes.post("/v1/completions")
def completions() -> Response:
    return _complete(chat=False)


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


def _complete(*, chat: bool) -> Response:
    # These are imported on first use, so that pydantic does not delay the server's start.
    from api.http.protocols.openai_replies import Completion
    from api.http.protocols.openai_requests import ChatRequest, CompletionRequest

    engine = state_of().engine
    request = (ChatRequest if chat else CompletionRequest).parse(read_object())
    completion = Completion(request, engine.health()["model"])
    if len(completion.choices) > engine.request_limit:  # a 429 would have the client try for ever
        problem = f"n times the prompts is more than this server admits ({engine.request_limit})"
        raise InvalidRequest(problem, "n")
    try:
        exchange = Exchange(completion.id, completion.choices)
    except InvalidRequest as error:  # name the field as the client knows it
        ours = error.param or ""
        if theirs := {"json_schema": request.schema_field(), "parts": "suffix"}.get(ours):
            raise InvalidRequest(str(error).replace(ours, theirs, 1), theirs, error.code) from None
        raise
    if request.stream:
        response = exchange.stream(completion.chunks, lambda error: {"error": error})
    else:
        response = jsonify(completion.whole(exchange.results()))
    response.headers["X-Request-Id"] = completion.id
    return response
