"""Ties engine requests to one HTTP request, so that they never outlive it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Response
from flask import request as http_request

from api.http import bodies
from api.http.state import state_of
from engine import EngineError
from engine.frontend.requests.replies import Event
from engine.frontend.requests.request import merged_events

KEEP_ALIVE_SECONDS = 5.0

Json = dict[str, Any]


class Exchange:
    """Submits one engine request per choice. If any is rejected, all are cancelled."""

    def __init__(self, request_id: str | None, choices: Iterable[Any]) -> None:
        self._state = state_of()
        self._connection = http_request.environ.get("gunicorn.socket")
        group = self._group = self._state.groups.open(request_id)
        self.requests = group.requests
        if self._connection:  # watch before submitting: a long prompt is slow to tokenize
            self._state.disconnects.watch(self._connection, group.cancel)
        try:
            for index, params in enumerate(choices):
                name = f"{self.requests[0].id[:120]}.{index}" if index else request_id
                self.requests.append(self._state.engine.submit_request(name, params))
        except Exception:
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
        named_events: bool = False,
        opening: Iterable[Json] = (),
        heartbeat: Callable[[], Iterable[Json]] = tuple,
    ) -> Response:
        """Return a server-sent events (SSE) response.

        `format_event` gets the choice index and the event. With `named_events`, each payload's
        `type` is also sent as its SSE event name, and the stream does not end with [DONE].
        """

        def encode(payloads: Iterable[Json]) -> str:
            return "".join(
                _event(payload, payload["type"] if named_events else None) for payload in payloads
            )

        def lines() -> Iterator[str]:
            # This also flushes the headers, so a queued client has the request id to abort with.
            yield encode(opening)
            try:
                for item in merged_events(self.requests, KEEP_ALIVE_SECONDS):
                    if item:
                        yield encode(format_event(*item))
                    else:
                        yield encode(heartbeat()) or ": keep-alive\n\n"
            except EngineError as error:
                yield encode(format_error(error))
            if not named_events:
                yield "data: [DONE]\n\n"

        response = Response(lines(), content_type="text/event-stream; charset=utf-8")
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
            self._state.metrics.observe(request)


def _event(payload: Json, name: str | None) -> str:
    # ASCII only, because some clients also split lines at U+0085 and U+2028.
    data = f"data: {json.dumps(payload, ensure_ascii=True)}\n\n"
    return f"event: {name}\n{data}" if name else data
