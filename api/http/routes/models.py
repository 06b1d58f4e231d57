"""Routes that list, load and unload the server's models, as llama.cpp's router has them."""

from __future__ import annotations

import time
from datetime import UTC, datetime
from typing import Any

from flask import Blueprint, Response, jsonify

from api.http.bodies import read_object
from api.http.keep_alive import KEEP_ALIVE
from api.http.state import state_of
from engine import EngineUnavailable
from engine.frontend.base import Engine
from engine.params.fields import FIELDS, check_fields

routes = Blueprint("models", __name__)

_CREATED = int(time.time())
STARTED_AT = datetime.fromtimestamp(_CREATED, UTC).isoformat()
UNLOAD_FIELDS = {"model": FIELDS["model"]}
LOAD_FIELDS = UNLOAD_FIELDS | {
    "keep_alive": {"kind": KEEP_ALIVE, "about": "How long the model stays loaded when idle."}
}


@routes.get("/models")
@routes.get("/v1/models")
def models() -> Response:
    entries = [_entry(engine) for engine in state_of().pool.engines]
    return jsonify(object="list", data=entries, has_more=False)


@routes.get("/v1/models/<path:name>")
def model(name: str) -> Response:
    return jsonify(_entry(state_of().pool.find(name)))


@routes.post("/models/load")
def load() -> Response:
    fields = check_fields(read_object(), LOAD_FIELDS)
    engine = state_of().pool.find(fields.get("model"))
    with engine.hold(fields.get("keep_alive")):
        return jsonify(success=True, model=engine.name)


@routes.post("/models/unload")
def unload() -> Response:
    engine = state_of().pool.find(check_fields(read_object(), UNLOAD_FIELDS).get("model"))
    engine.unload()
    return jsonify(success=True, model=engine.name)


def named_health(engine: Engine) -> dict[str, Any]:
    """Return the engine's report, once its model has a name."""
    health = engine.health()
    if health["model"] is None:
        cause = health.get("error", "it has not been loaded")
        raise EngineUnavailable(f"the model is not known yet: {cause}", code=health["status"])
    return health


def _entry(engine: Engine) -> dict[str, Any]:
    health = named_health(engine)
    return {
        "id": health["model"],
        "object": "model",
        "created": _CREATED,
        "owned_by": "unmask",
        "max_model_len": health["context_length"],
        # Anthropic's clients read these.
        "type": "model",
        "display_name": health["model"],
        "created_at": STARTED_AT,
        "lifecycle": "active",
        "max_input_tokens": health["context_length"],
        "device": health["device"],
        "memory": health["memory"],
        **engine.residence(),
    }
