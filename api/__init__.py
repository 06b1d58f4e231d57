"""The HTTP server, the gRPC service and the command line."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flask import Flask

    from engine import LLMEngine

__all__ = ["create_app"]


def create_app(engine: LLMEngine | None = None) -> Flask:
    """Build the WSGI app from the UNMASK_* variables. Start an engine if none is passed."""
    # Imported here so that `unmask bench` runs without Flask.
    from api.http.app import app_from_environment

    return app_from_environment(engine)
