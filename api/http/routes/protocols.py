"""Routes for other servers' APIs, served through the adapters in `api.http.protocols`.

Each route imports its adapter lazily, so that importing pydantic does not delay startup.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.exchange import Exchange
from api.http.framing import Json
from api.http.state import state_of
from engine import InvalidRequest

if TYPE_CHECKING:
    from api.http.protocols.adapter import Adapter, GenerationRequest

routes = Blueprint("protocols", __name__)


@routes.post("/v1/chat/completions")
def chat_completions() -> Response:
    from api.http.protocols import openai_replies, openai_requests

    return _generate(openai_requests.ChatRequest, openai_replies.ChatCompletion)


@routes.post("/completions")
@routes.post("/v1/completions")
def completions() -> Response:
    from api.http.protocols import openai_replies, openai_requests

    return _generate(openai_requests.CompletionRequest, openai_replies.TextCompletion)


@routes.post("/v1/fim/completions")
def fim_completions() -> Response:
    from api.http.protocols import inception, openai_replies

    return _generate(inception.FimRequest, openai_replies.TextCompletion)


@routes.post("/v1/edit/completions")
def edit_completions() -> Response:
    from api.http.protocols import inception

    return _generate(inception.EditRequest, inception.EditCompletion)


def llama_cpp_infill(body: Json) -> Response:
    """Answer a body for `/infill` that is llama.cpp's, and not ours."""
    from api.http.protocols import llama_cpp

    request = llama_cpp.InfillRequest.read(body)
    if request.only_warms and not request.stream:
        attention = state_of().pool.find(request.model).health()["attention"]
        if attention == "full":  # such a model keeps nothing between requests
            return jsonify(content="", stop=True)
    return answer(request, llama_cpp.InfillReply)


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
    engine = state_of().pool.find(request.model)
    with request.client_field_names():
        return jsonify(input_tokens=len(engine.tokenize(*request.choices())))


@routes.post("/tokenize")
def tokenize() -> Response:
    from api.http.protocols.tokens import TokenizeRequest

    request = TokenizeRequest.parse(read_object())
    engine = state_of().pool.find(request.model)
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

    request = DetokenizeRequest.parse(read_object())
    return jsonify(prompt=state_of().pool.find(request.model).detokenize(request.tokens))


def _generate(request_type: type[GenerationRequest], adapter_type: type[Adapter]) -> Response:
    return answer(request_type.read(read_object()), adapter_type)


def answer(
    request: GenerationRequest, adapter_type: type[Adapter], keep_alive: float | None = None
) -> Response:
    engine = state_of().pool.find(request.model)
    adapter = adapter_type(request, engine.name or "")
    if len(adapter.choices) > engine.request_limit:  # on a 429, the client would retry forever
        problem = f"n times the prompts is more than this server admits ({engine.request_limit})"
        raise InvalidRequest(problem, "n")
    if request.trajectory and (request.stream or len(adapter.choices) > 1):
        problem = "trajectory needs one choice and no stream on this route"
        raise InvalidRequest(problem, "trajectory", "unsupported_value")
    with request.client_field_names():
        exchange = Exchange(engine, adapter.request_id, adapter.choices, keep_alive)
    if request.stream:
        response = exchange.stream(
            adapter.chunks,
            adapter.failure,
            framing=adapter.framing,
            opening=adapter.started(exchange.requests[0].prompt_tokens),
            heartbeat=adapter.heartbeat,
        )
    else:
        replies = exchange.results()
        extras = {"trajectory": replies[0].trajectory} if request.trajectory else {}
        response = jsonify(adapter.full_response(replies) | extras)
    response.headers["X-Request-Id"] = adapter.request_id
    return response
