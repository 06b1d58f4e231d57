"""Ollama's routes. Like the other protocols' routes, they import their adapters lazily."""

from __future__ import annotations

import hashlib
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.framing import Json
from api.http.routes.models import STARTED_AT, named_health
from api.http.routes.protocols import answer
from api.http.state import state_of
from engine import InvalidRequest
from engine.frontend.base import Engine
from engine.version import VERSION

if TYPE_CHECKING:
    from api.http.protocols.ollama_replies import OllamaAdapter

routes = Blueprint("ollama", __name__, url_prefix="/api")

# Clients compare this with the release of Ollama that a feature needs.
_PROTOCOL_VERSION = "0.13.0"
_NEVER = timedelta(days=100 * 365)
# Continue completes code only with a model whose template reads .Suffix.
_INFILL_TEMPLATE = "{{ .Prompt }}{{ if .Suffix }}{{ .Suffix }}{{ end }}"


@routes.post("/chat")
def chat() -> Response:
    from api.http.protocols import ollama_replies, ollama_requests

    body = read_object()
    if body.get("messages") in (None, []):
        return _load_or_unload(body, ollama_replies.ChatReply)
    return _generate(ollama_requests.OllamaChat.read(body), ollama_replies.ChatReply)


@routes.post("/generate")
def generate() -> Response:
    from api.http.protocols import ollama_replies, ollama_requests

    body = read_object()
    if body.get("prompt") in (None, "") and not (body.get("suffix") or body.get("images")):
        return _load_or_unload(body, ollama_replies.GenerateReply)
    return _generate(ollama_requests.OllamaGenerate.read(body), ollama_replies.GenerateReply)


@routes.get("/version")
def version() -> Response:
    return jsonify(version=_PROTOCOL_VERSION, unmask=VERSION)


@routes.get("/tags")
def tags() -> Response:
    return jsonify(models=[_listing(named_health(engine)) for engine in state_of().pool.engines])


@routes.get("/ps")
def running() -> Response:
    models = []
    for engine in state_of().pool.engines:
        health = engine.health()
        if not health["model_loaded"]:
            continue
        seconds = engine.residence()["unloads_in"]
        time_left = _NEVER if seconds is None else timedelta(seconds=seconds)
        size = sum(health["memory"].values())
        in_memory = {
            "size": size,
            "size_vram": 0 if health["device"] == "cpu" else size,
            "expires_at": (datetime.now(UTC) + time_left).isoformat(),
            "context_length": health["context_length"],
        }
        models.append(_listing(health) | in_memory)
    return jsonify(models=models)


@routes.post("/show")
def show() -> Response:
    from api.http.protocols.ollama_requests import ShowRequest

    request = ShowRequest.parse(read_object())
    health = _description(state_of().pool.find(request.model or request.name))
    details = _details(health)
    architecture = details["family"]
    abilities = {"completion": True, "tools": True, "insert": True}
    abilities |= {"thinking": health["reasoning"], "vision": health["vision"]}
    return jsonify(
        modelfile="",
        license="",
        parameters="",
        template=_INFILL_TEMPLATE,
        details=details,
        model_info={
            "general.architecture": architecture,
            "general.basename": health["model"],
            f"{architecture}.context_length": health["context_length"],
        },
        capabilities=[name for name, is_present in abilities.items() if is_present],
        modified_at=STARTED_AT,
    )


def _generate(request: Any, adapter_type: type[OllamaAdapter]) -> Response:
    if request.think and not _description(state_of().pool.find(request.model))["reasoning"]:
        problem = "this model does not support thinking; leave think out"
        raise InvalidRequest(problem, "think", "unsupported_value")
    return answer(request, adapter_type, request.keep_alive)


def _load_or_unload(body: Json, adapter_type: type[OllamaAdapter]) -> Response:
    from api.http.protocols.ollama_replies import name_as_asked
    from api.http.protocols.ollama_requests import LoadRequest

    # Answering "load" to a question that is under the other route's name would pass for a reply.
    if body.get("messages") or body.get("prompt"):
        raise InvalidRequest("/api/chat takes messages, and /api/generate takes a prompt")
    request = LoadRequest.parse(body)
    engine = state_of().pool.find(request.model)
    if request.keep_alive == 0:
        engine.unload()
        done_reason = "unload"
    else:
        with engine.hold(request.keep_alive):
            done_reason = "load"
    model = name_as_asked(request.model, engine.name or "")
    return jsonify(adapter_type.without_text(model, done_reason))


def _description(engine: Engine) -> Json:
    """Only a worker can read a checkpoint, so this loads a model that has never been loaded."""
    if (health := engine.health())["context_length"]:
        return health
    with engine.hold():
        return engine.health()


def _listing(health: Json) -> Json:
    from api.http.protocols.ollama_replies import tagged

    name = tagged(health["model"])
    return {
        "name": name,
        "model": name,
        "modified_at": STARTED_AT,
        "size": health["memory"]["weights_bytes"] if health["memory"] else 0,
        "digest": hashlib.sha256(name.encode()).hexdigest(),  # the same before and after a load
        "details": _details(health),
    }


def _details(health: Json) -> Json:
    family = "".join(filter(str.isalnum, health["family"] or "")).lower()
    return {
        "parent_model": "",
        "format": "",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": "",
        "quantization_level": "",
    }
