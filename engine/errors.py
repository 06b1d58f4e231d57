"""These errors are the ways in which a request can fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any


class EngineError(Exception):
    """This is the base of all errors. By itself it means a fault in the engine, not the request."""

    code = "internal_error"
    # `Engine.generate` sets these: the item at fault, each item's reply or None, and every failure.
    index: int | None = None
    replies: Sequence[Any] = ()
    errors: Mapping[int, EngineError] = MappingProxyType({})

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code


class InvalidRequest(EngineError, ValueError):
    """The request is at fault, and `param` names the field."""

    code = "invalid_value"


class EngineUnavailable(EngineError):
    """The model is loading, restarting, failed or stopped."""

    code = "unavailable"


class QueueFull(EngineError):
    code = "queue_full"


class RequestTimeout(EngineError, TimeoutError):
    code = "timeout"


class RemoteProposerError(EngineError):
    """A call to a proposer failed. `code` is gRPC's status by name, or WRONG_LENGTH."""
