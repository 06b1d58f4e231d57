"""Ties engine requests to one HTTP request, so that they never outlive it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Response
from flask import request as http_request

from api.http import errors
from api.http.state import state_of
from engine import EngineError, Request
from engine.frontend.requests.replies import Event
from engine.frontend.requests.request import merged_events

KEEP_ALIVE_SECONDS = 5.0

Json = dict[str, Any]


class Exchange:
    """Submits all of its requests or none."""

    def __init__(self, submissions: Iterable[tuple[str | None, Any]]) -> None:
        self._state = state_of()
        self._connection = http_request.environ.get("gunicorn.socket")
        self.requests: list[Request] = []
        try:
            for request_id, params in submissions:
                self.requests.append(self._state.engine.submit_request(request_id, params))
        except Exception:
            self._cancel()
            raise
        http_request.environ["unmask.admitted"] = True
        if self._connection:
            self._state.disconnects.watch(self._connection, self._cancel)

    def results(self) -> list[Any]:
        try:
            return [request.result() for request in self.requests]
        finally:
            self._close()

    def stream(
        self,
        format_event: Callable[[int, Event], Iterable[Json]],
        format_error: Callable[[Json], Json],
    ) -> Response:
        """Server-sent events. `format_event` gets each event with its request's index."""

        def lines() -> Iterator[str]:
            yield ""  # sends the headers, whose id lets the client abort while it waits
            try:
                for item in merged_events(self.requests, KEEP_ALIVE_SECONDS):
                    yield "".join(map(_data, format_event(*item))) if item else ": keep-alive\n\n"
            except EngineError as error:
                yield _data(format_error(errors.describe(error)[1]))
            yield "data: [DONE]\n\n"

        response = Response(lines(), content_type="text/event-stream; charset=utf-8")
        response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        response.call_on_close(self._close)
        return response

    def _cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def _close(self) -> None:
        if self._connection:
            self._state.disconnects.forget(self._connection)
        self._cancel()
        for request in self.requests:
            self._state.metrics.observe(request)


def _data(payload: Json) -> str:
    # ASCII alone, because some clients also split lines at U+0085 and U+2028.
    return f"data: {json.dumps(payload, ensure_ascii=True)}\n\n"
