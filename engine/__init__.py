"""The names in `__all__` are unmask's public Python interface: see docs/python.md."""

from typing import Any

from engine.errors import (
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    QueueFull,
    RemoteProposerError,
    RequestTimeout,
)
from engine.frontend.llm_engine import LLMEngine
from engine.frontend.requests.replies import Append, Reply, Score, Scores, Snapshot
from engine.frontend.requests.request import Request
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.resolution import validate_params
from engine.plugins import BlockView, register_rule
from engine.proposers.base import BlockProposal

__all__ = [
    "Append",
    "BlockProposal",
    "BlockView",
    "EngineError",
    "EngineUnavailable",
    "InvalidRequest",
    "LLMEngine",
    "QueueFull",
    "RemoteProposer",
    "RemoteProposerError",
    "Reply",
    "Request",
    "RequestTimeout",
    "SamplingParams",
    "Score",
    "ScoreParams",
    "Scores",
    "Snapshot",
    "register_rule",
    "validate_params",
]


def __getattr__(name: str) -> Any:
    if name != "RemoteProposer":
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    from engine.proposers.remote import RemoteProposer  # so that only its users need grpcio

    return RemoteProposer
