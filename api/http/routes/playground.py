"""Routes that serve the web playground, which calls the same API as any other client."""

from __future__ import annotations

from pathlib import Path

from flask import Blueprint, Response, jsonify, send_from_directory

from api.http.bodies import read_object
from engine.params.kinds import text

routes = Blueprint("playground", __name__)

_FOLDER = Path(__file__).parents[1] / "static"
# The system's MIME table may be wrong, and browsers reject a module with the wrong type.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_REPLY = text(0, 2**17)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # no string can become markup
)


@routes.post("/playground/markdown")
def markdown() -> Response:
    """Parse Markdown for the playground. This route is not part of the public API."""
    from api.http.markdown import trees_of

    return jsonify(trees_of(_REPLY.check("text", read_object().get("text"))))


@routes.get("/")
def page() -> Response:
    return file("index.html")


@routes.get("/favicon.ico")
def icon() -> Response:
    """Browsers request this when they open any other route, such as /health."""
    return file("icon.svg")


@routes.get("/static/<name>")
def file(name: str) -> Response:
    response = send_from_directory(_FOLDER, name, mimetype=_TYPES.get(Path(name).suffix))
    response.headers["Content-Security-Policy"] = _POLICY
    return response
