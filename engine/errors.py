"""The errors with which a request can fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any


class EngineError(Exception):
    """The base class of all errors. Raised directly, it means the engine itself is at fault."""

    code = "internal_error"
    # Set by `Engine.generate`: the index of the first failed item, each item's reply (None if it
    # failed), and every error by index.
    index: int | None = None
    replies: Sequence[Any] = ()
    errors: Mapping[int, EngineError] = MappingProxyType({})

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code


class InvalidRequest(EngineError, ValueError):
    """The request is invalid. `param` names the offending field."""

    code = "invalid_value"


class UnknownModel(InvalidRequest):
    code = "model_not_found"


class RequestAborted(EngineError):
    """The request was aborted before it was admitted, so it has no reply."""

    code = "aborted"


class EngineUnavailable(EngineError):
    """The model is loading, restarting, failed or stopped."""

    code = "unavailable"


class QueueFull(EngineError):
    code = "queue_full"


class RequestTimeout(EngineError, TimeoutError):
    code = "timeout"


class RemoteProposerError(EngineError):
    """A call to a proposer failed. `code` is the name of the gRPC status, or WRONG_LENGTH."""


class RuleError(EngineError):
    """A plugin's rule failed in the worker. Only the request that uses the rule fails."""


class UnreadableImage(Exception):
    """Its message completes a sentence that begins with the image's name."""
