"""Error responses. Anthropic's and Ollama's routes use their formats, and all others OpenAI's."""

from __future__ import annotations

import logging
from typing import Any

from flask import Response, jsonify, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from engine import EngineError, EngineUnavailable, InvalidRequest, QueueFull, RequestTimeout
from engine.errors import RequestAborted, UnknownModel

log = logging.getLogger("unmask.api")

_STATUSES = {
    UnknownModel: 404,
    InvalidRequest: 400,
    QueueFull: 429,
    RequestAborted: 499,
    EngineUnavailable: 503,
    RequestTimeout: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return an error's HTTP status, and the value of `error` in the response's body."""
    if isinstance(error, EngineError):
        status = next(
            (mapped for kind, mapped in _STATUSES.items() if isinstance(error, kind)), 500
        )
        message = str(error)
        param = error.param
        code = error.code
    elif isinstance(error, HTTPException):
        status = error.code or 500
        message = error.description or error.name
        param = None
        code = error.name.lower().replace(" ", "_")
    else:
        log.error("a route failed", exc_info=error)
        status = 500
        message = "internal error; see the server's log"
        param = None
        code = "internal_error"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"message": message, "type": kind, "param": param, "code": code}


def as_anthropic(status: int, body: dict[str, Any]) -> dict[str, Any]:
    # Anthropic's agents compact their history when they see this exact phrase.
    prefix = "prompt is too long: " if body["code"] == "context_length_exceeded" else ""
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": body | {"type": kind, "message": prefix + body["message"]}}


def respond(error: Exception) -> Response:
    status, body = describe(error)
    if error is request.routing_exception:
        body["message"] = f"there is no {request.method} {request.path[:100]}; see /openapi.json"
    if request.path.startswith("/v1/messages"):
        response = jsonify(as_anthropic(status, body))
    elif request.path.startswith("/api/"):
        response = jsonify(error=body["message"])
    else:
        response = jsonify(error=body)
    response.status_code = status
    response.headers.update(_HEADERS.get(status, {}))
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    if "unmask.admitted" not in request.environ:  # the engine logs admitted requests itself
        # Do not log the message, since it may quote the prompt.
        log.info("refused %s %r: %d %s", request.method, request.path[:100], status, body["code"])
    return response
