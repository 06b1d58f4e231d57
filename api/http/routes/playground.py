"""These routes serve the web playground, which calls the same API as any other client."""

from __future__ import annotations

from pathlib import Path

from flask import Blueprint, Response, send_from_directory

routes = Blueprint("playground", __name__)

_FOLDER = Path(__file__).parents[1] / "static"
# Not left to the system's table: a browser refuses a module that has the wrong type.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # no string can become markup
)


@routes.get("/")
def page() -> Response:
    return file("index.html")


@routes.get("/static/<name>")
def file(name: str) -> Response:
    response = send_from_directory(_FOLDER, name, mimetype=_TYPES.get(Path(name).suffix))
    response.headers["Content-Security-Policy"] = _POLICY
    return response
