"""The state that all routes of one app share."""

from __future__ import annotations

from dataclasses import dataclass

from flask import Flask, current_app

from api.http.disconnects import DisconnectWatcher
from api.http.groups import Groups
from api.http.metrics import Metrics
from api.http.response_store import ResponseStore
from api.settings import ServerOptions
from engine.frontend.pool import ModelPool


@dataclass(frozen=True)
class State:
    pool: ModelPool
    options: ServerOptions
    metrics: Metrics
    disconnects: DisconnectWatcher
    groups: Groups
    responses: ResponseStore


def state_of(app: Flask = current_app) -> State:
    return app.extensions["unmask"]
