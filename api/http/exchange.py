"""Ties engine requests to one HTTP request, so that they never outlive it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Response
from flask import request as http_request

from api.http import bodies
from api.http.framing import EVENTS, Framing, Json
from api.http.state import state_of
from engine import EngineError
from engine.errors import RequestAborted
from engine.frontend.base import Engine
from engine.frontend.requests.replies import Event
from engine.frontend.requests.request import merged_events

KEEP_ALIVE_SECONDS = 5.0


class Exchange:
    """Submits one engine request per choice. If any is rejected, all are cancelled."""

    def __init__(
        self,
        engine: Engine,
        request_id: str | None,
        choices: Iterable[Any],
        keep_alive: float | None = None,
    ) -> None:
        self._state = state_of()
        self._engine = engine
        self._connection = http_request.environ.get("gunicorn.socket")
        group = self._group = self._state.groups.open(request_id)
        self.requests = group.requests
        if self._connection:  # watch before submitting: a long prompt is slow to tokenize
            self._state.disconnects.watch(self._connection, group.cancel)

        def is_cancelled() -> bool:
            bodies.release_slot()  # waiting for one model must not hold up the others' requests
            return group.is_cancelled

        try:
            with engine.hold(keep_alive, is_cancelled):
                group.awaits_model = False
                for index, params in enumerate(choices):
                    name = f"{self.requests[0].id[:120]}.{index}" if index else request_id
                    self.requests.append(engine.submit_request(name, params))
        except Exception as error:
            group.awaits_model = isinstance(error, RequestAborted)
            self._release()
            raise
        group.is_admitting = False
        if group.is_cancelled:  # the abort came before the last choice was admitted
            group.cancel()
        http_request.environ["unmask.admitted"] = True
        bodies.release_slot()

    def results(self) -> list[Any]:
        try:
            return [request.result() for request in self.requests]
        finally:
            self._close()

    def stream(
        self,
        format_event: Callable[[int, Event], Iterable[Json]],
        format_error: Callable[[Exception], Iterable[Json]],
        framing: Framing = EVENTS,
        opening: Iterable[Json] = (),
        heartbeat: Callable[[], Iterable[Json]] = tuple,
    ) -> Response:
        """Return a streamed response. `format_event` gets the choice index and the event."""

        def encode(payloads: Iterable[Json]) -> str:
            return "".join(map(framing.encode, payloads))

        def lines() -> Iterator[str]:
            # This also flushes the headers, so a queued client has the request id to abort with.
            yield encode(opening)
            try:
                for item in merged_events(self.requests, KEEP_ALIVE_SECONDS):
                    if item:
                        yield encode(format_event(*item))
                    else:
                        yield encode(heartbeat()) or framing.filler
            except EngineError as error:
                yield encode(format_error(error))
            if framing.ending:
                yield framing.ending

        response = Response(lines(), content_type=framing.content_type)
        response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        response.call_on_close(self._close)
        return response

    def _release(self) -> None:
        if self._connection:
            self._state.disconnects.forget(self._connection)
        self._group.cancel()
        self._group.is_admitting = False
        self._state.groups.close(self._group)

    def _close(self) -> None:
        self._release()
        for request in self.requests:
            self._state.metrics.observe(self._engine, request)
