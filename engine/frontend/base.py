"""`Engine` is the interface for callers, whether the model runs in one worker or on replicas."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, overload

from engine.errors import EngineError, EngineUnavailable
from engine.frontend.feeder import Feeder
from engine.frontend.registry import Registry
from engine.frontend.requests.replies import Reply, Scores
from engine.frontend.requests.request import Request, as_engine_error
from engine.frontend.status import Status
from engine.params.fields import REQUEST_ID, SamplingParams, ScoreParams
from engine.params.options import EngineOptions
from engine.version import VERSION


class Engine:
    """Tracks the status and the requests. Subclasses run the requests."""

    def __init__(self, options: EngineOptions, replicas: int = 1, name: str | None = None) -> None:
        self.options = options
        self._given_name = name
        self.request_limit = replicas * options.request_limit
        self.batch_limit = replicas * options.batch_limit
        self._status = Status()
        self._keys = itertools.count()
        self._requests: Registry[Any] = Registry(self._status, options, self.request_limit)
        self.ready_event = self._status.ready_event

    @property
    def name(self) -> str | None:
        """The name that the model is served under. A default model has none until it has loaded."""
        return self._given_name or self._describe().get("model", self.options.model)

    def start(self) -> None:
        """Start loading the model in the background. `ready_event` is set while it is serving."""
        raise NotImplementedError

    def stop(self) -> None:
        """Fail all unfinished requests and unload the model."""
        self._status.set("stopped", "the engine was shut down")
        for request in self._requests.unfinished():
            request.end(EngineUnavailable("the engine was shut down before the request ended"))

    def hold(
        self, keep_alive: float | None = None, is_cancelled: Callable[[], bool] = bool
    ) -> AbstractContextManager[None]:
        """Load the model if it is unloaded, and keep it loaded within a `with` block.

        `keep_alive` replaces the idle timeout until the model is next unloaded.
        """
        self._status.require_serving()
        return nullcontext()

    def unload(self) -> None:
        """Let the running requests end, then free the model's memory until the next request."""
        raise NotImplementedError

    def residence(self) -> dict[str, Any]:
        """Return whether the model is in memory, its requests, and when it will be unloaded."""
        status = self._status.name
        return {
            "state": "loaded" if status == "ok" else status,
            "detail": self._status.cause or None,
            "requests": len(self._requests.unfinished()),
            "unloads_in": None,
        }

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Wait for the model. Raise `EngineUnavailable` if the load fails or `timeout` passes."""
        self._status.require_serving(timeout)

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @overload
    def submit_request(self, request_id: str | None, params: SamplingParams) -> Request[Reply]: ...
    @overload
    def submit_request(self, request_id: str | None, params: ScoreParams) -> Request[Scores]: ...

    def submit_request(
        self,
        request_id: str | None,
        params: SamplingParams | ScoreParams,
    ) -> Request[Any]:
        """Validate and enqueue a request. With no id here or in `params`, one is generated."""
        if request_id is None:
            request_id = params.request_id or f"req-{uuid.uuid4().hex}"
        request_id = REQUEST_ID.check("request_id", request_id)
        with self.hold():
            self._requests.require_capacity()
            try:
                return self._submit(request_id, next(self._keys), params)
            except EngineError:
                raise
            except Exception as error:
                raise as_engine_error(request_id, error) from error

    def generate(self, batch: Iterable[SamplingParams]) -> list[Reply]:
        """Run any number of requests together, and return their replies in the same order.

        A request that fails does not stop the others. Once all have ended, the first failure is
        raised with its `index`, the `replies` of the others, and all the `errors`.
        """
        outcomes = list(Feeder(self).outcomes(batch))
        errors = {
            i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, EngineError)
        }
        if not errors:
            return [outcome for outcome in outcomes if not isinstance(outcome, EngineError)]
        index, first_error = next(iter(errors.items()))
        more = f" ({len(errors) - 1} more of {len(outcomes)} failed)" if len(errors) > 1 else ""
        error = type(first_error)(
            f"batch[{index}]: {first_error}{more}", first_error.param, first_error.code
        )
        error.index = index
        error.errors = errors
        error.replies = [None if i in errors else outcome for i, outcome in enumerate(outcomes)]
        raise error from first_error.__cause__

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> list[int]:
        """Return the prompt's token ids. `adds_specials` only applies to a `raw` prompt."""
        raise NotImplementedError

    def detokenize(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def request_status(self, request_id: str) -> dict[str, Any] | None:
        """Return the status of an unfinished or recently finished request, or else None."""
        return self._requests.summary(request_id)

    def submitted_at(self, request_id: str) -> float:
        return self._requests.submitted_at(request_id)

    def cancel_request(self, request_id: str) -> None:
        """Abort the request with this id, if it has not finished."""
        if request := self._requests.by_id(request_id):
            request.cancel()

    def health(self) -> dict[str, Any]:
        with self._status.lock:
            status = self._status
            serving = self._status.name == "ok"
            report = {"status": status.name, "model_loaded": serving, "model": None}
            report |= self._describe() | {"model": self.name, "version": VERSION}
            if not serving:
                report["error"] = status.cause
            return report

    def stats(self) -> dict[str, float]:
        """Return the counters since the engine was created, and the current gauges."""
        raise NotImplementedError

    def has_requests(self) -> bool:
        return bool(self._requests.unfinished())

    def _submit(
        self,
        id_: str,
        key: int,
        params: SamplingParams | ScoreParams,
    ) -> Request[Any]:
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """Return the model's fields for `health`. Each value is None until the model has loaded."""
        raise NotImplementedError
