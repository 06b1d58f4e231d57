"""unmask's native routes: generation, scoring, request status, health and metrics."""

from __future__ import annotations

from flask import Blueprint, Response, jsonify, request
from prometheus_client import CONTENT_TYPE_LATEST
from werkzeug.exceptions import NotFound

from api.http import errors
from api.http.bodies import read_object
from api.http.exchange import Exchange
from api.http.routes.protocols import llama_cpp_infill
from api.http.state import state_of
from engine import InvalidRequest, SamplingParams, ScoreParams
from engine.params.fields import SCORE_FIELDS, check_fields

routes = Blueprint("native", __name__)


@routes.post("/generate")
def generate() -> Response:
    return _answer(SamplingParams(**check_fields(read_object())))


@routes.post("/infill")
def infill() -> Response:
    body = read_object()
    if "input_prefix" in body or "input_suffix" in body:
        return llama_cpp_infill(body)
    params = SamplingParams(**check_fields(body))
    if params.parts is None:
        raise InvalidRequest('parts is required, such as ["It is ", {"tokens": 1}, "."]', "parts")
    return _answer(params)


@routes.post("/score")
def score() -> Response:
    params = ScoreParams(**check_fields(read_object(), SCORE_FIELDS))
    exchange = Exchange(state_of().pool.find(params.model), params.request_id, [params])
    response = jsonify(exchange.results()[0])
    response.headers["X-Request-Id"] = exchange.requests[0].id
    return response


def _answer(params: SamplingParams) -> Response:
    exchange = Exchange(state_of().pool.find(params.model), params.request_id, [params])
    request_id = exchange.requests[0].id
    if params.stream:
        response = exchange.stream(
            format_event=lambda _, event: [{"event": event.event, **vars(event)}],
            format_error=lambda error: [
                {"event": "error", "id": request_id, **errors.describe(error)[1]}
            ],
        )
    else:
        response = jsonify(vars(exchange.results()[0]))
    response.headers["X-Request-Id"] = request_id
    return response


@routes.get("/requests/<request_id>")
def request_status(request_id: str) -> Response:
    status = state_of().groups.status(request_id)
    if status is None:
        raise NotFound("no request with this id is under way, or has ended lately")
    return jsonify(status)


@routes.delete("/requests/<request_id>")
def abort_request(request_id: str) -> Response:
    state_of().groups.cancel(request_id)
    return request_status(request_id)


@routes.get("/health")
def health() -> tuple[Response, int]:
    pool = state_of().pool
    name = request.args.get("model")
    report = pool.health() if name is None else pool.find(name).health()
    return jsonify(report), 200 if report["status"] == "ok" else 503


@routes.get("/metrics")
def metrics() -> Response:
    return Response(state_of().metrics.render(), content_type=CONTENT_TYPE_LATEST)


@routes.get("/openapi.json")
def schema() -> Response:
    from api.http.openapi import document  # imported lazily, since it imports pydantic

    return jsonify(document())


@routes.after_app_request
def count(response: Response) -> Response:
    state_of().metrics.count_response(response.status_code)
    return response
