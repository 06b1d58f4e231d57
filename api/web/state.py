"""What the routes of one app share."""

from __future__ import annotations

from dataclasses import dataclass

from flask import Flask, current_app

from api.settings import ServerOptions
from api.web.disconnects import DisconnectWatcher
from api.web.metrics import Metrics
from engine.base import Engine


@dataclass(frozen=True)
class State:
    engine: Engine
    options: ServerOptions
    metrics: Metrics
    disconnects: DisconnectWatcher


def state_of(app: Flask = current_app) -> State:
    return app.extensions["unmask"]
