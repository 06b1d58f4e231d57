"""`Engine` is what callers see, whether the model runs in one worker or on replicas."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterable, Sequence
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
    """An engine keeps the status and the requests. Its subclass runs them."""

    def __init__(self, options: EngineOptions, replicas: int = 1) -> None:
        self.options, self.request_limit = options, replicas * options.request_limit
        self.batch_limit = replicas * options.batch_limit
        self._status, self._keys = Status(), itertools.count()
        self._requests: Registry[Any] = Registry(self._status, options, self.request_limit)
        self.ready_event = self._status.ready_event

    def start(self) -> None:
        """Begin to load the model, and return at once. `ready_event` is set while it serves."""
        raise NotImplementedError

    def stop(self) -> None:
        """End all requests, and let go of the model."""
        self._status.set("stopped", "the engine was shut down")
        for request in self._requests.unfinished():
            request.end(EngineUnavailable("the engine was shut down before the request ended"))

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
        """Admit a request. With no id here or in `params`, one is made up."""
        self._requests.require_room()
        if request_id is None:
            request_id = params.request_id or f"req-{uuid.uuid4().hex}"
        request_id = REQUEST_ID.check("request_id", request_id)
        try:
            return self._submit(request_id, next(self._keys), params)
        except EngineError:
            raise
        except Exception as error:
            raise as_engine_error(request_id, error) from error

    def generate(self, batch: Iterable[SamplingParams]) -> list[Reply]:
        """Run any number of requests together, and give their replies in the same order.

        A request that fails does not stop the others. Once all have ended, the first failure is
        raised with its `index`, the `replies` of the others, and all the `errors`.
        """
        outcomes = list(Feeder(self).outcomes(batch))
        errors = {at: each for at, each in enumerate(outcomes) if isinstance(each, EngineError)}
        if not errors:
            return [each for each in outcomes if not isinstance(each, EngineError)]
        index, first = next(iter(errors.items()))
        more = f" ({len(errors) - 1} more of {len(outcomes)} failed)" if len(errors) > 1 else ""
        error = type(first)(f"batch[{index}]: {first}{more}", first.param, first.code)
        error.index, error.errors = index, errors
        error.replies = [None if at in errors else each for at, each in enumerate(outcomes)]
        raise error from first.__cause__

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> list[int]:
        """Give the prompt as the model would get it. `adds_specials` is for one that is `raw`."""
        raise NotImplementedError

    def detokenize(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def request_status(self, request_id: str) -> dict[str, Any] | None:
        """Describe a request that is under way or ended lately. Any other id gives None."""
        return self._requests.summary(request_id)

    def cancel_request(self, request_id: str) -> None:
        """Abort the request with this id, if it is under way."""
        if request := self._requests.by_id(request_id):
            request.cancel()

    def health(self) -> dict[str, Any]:
        with self._status.lock:
            status, serving = self._status, self._status.name == "ok"
            report = {"status": status.name, "model_loaded": serving, "model": self.options.model}
            report |= self._describe() | {"version": VERSION}
            return report | ({} if serving else {"error": status.cause})

    def stats(self) -> dict[str, float]:
        """Give the counters since the engine was made, and the gauges as they stand."""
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
        """Give what `health` says of the model. Each value is None until the model is known."""
        raise NotImplementedError
