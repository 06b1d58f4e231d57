"""unmask from Python. The names in `__all__` are the public surface: see docs/python.md."""

from engine.engine import LLMEngine
from engine.errors import (
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    QueueFull,
    RequestTimeout,
)
from engine.params import SamplingParams, ScoreParams
from engine.replies import Append, Reply, Score, Scores, Snapshot
from engine.request import Request
from engine.resolution import validate_params

__all__ = [
    "Append",
    "EngineError",
    "EngineUnavailable",
    "InvalidRequest",
    "LLMEngine",
    "QueueFull",
    "Reply",
    "Request",
    "RequestTimeout",
    "SamplingParams",
    "Score",
    "ScoreParams",
    "Scores",
    "Snapshot",
    "validate_params",
]
