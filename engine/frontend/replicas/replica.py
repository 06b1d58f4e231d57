"""A replica is an ordinary `LLMEngine`, wrapped as a Ray Serve deployment."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from engine.errors import EngineError
from engine.frontend.llm_engine import LLMEngine
from engine.frontend.requests.replies import Update
from engine.frontend.requests.request import Request, merged_events
from engine.frontend.status import unavailable
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.options import EngineOptions

LOAD_FAILED = str(unavailable("failed", ""))  # the prefix of a load failure's message
_STATUS_SECONDS = 0.2


class RequestStatus(NamedTuple):
    status: str
    nfe: int
    prompt_tokens: int


class Replica:
    def __init__(self, options: EngineOptions, log_level: int, name: str | None) -> None:
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("unmask").setLevel(log_level)
        self._threads = ThreadPoolExecutor(2 * options.request_limit)
        self._requests: dict[str, Request[Any]] = {}  # by ticket
        self._engine = LLMEngine(name=name, **vars(options))
        try:
            self._engine.__enter__()  # Serve sends nothing here until this returns
        except EngineError as error:
            raise RuntimeError(error) from None

    async def submit(
        self, ticket: str, request_id: str, params: SamplingParams | ScoreParams
    ) -> AsyncIterator[Any]:
        """Run a request. Yield its status whenever that changes, and its events or its error."""
        loop = asyncio.get_running_loop()
        request = None
        try:
            request = await loop.run_in_executor(
                self._threads, self._admit, ticket, request_id, params
            )
            events = merged_events([request], _STATUS_SECONDS)
            last_sent = RequestStatus("waiting", 0, request.prompt_tokens)
            yield last_sent
            while True:
                item = await loop.run_in_executor(self._threads, next, events)
                if item:
                    _, event = item
                    yield event
                    if not isinstance(event, Update):
                        return
                elif not request.outcome:
                    current = last_sent._replace(status=request.status, nfe=request.nfe)
                    if current != last_sent:
                        last_sent = current
                        yield current
        except EngineError as error:
            yield error  # yielded, not raised, so that Ray neither wraps nor logs it
        finally:
            self._requests.pop(ticket, None)
            if request and not request.outcome:
                # Cancelling builds a reply, so keep it off the event loop.
                self._threads.submit(request.cancel)

    async def cancel(self, ticket: str) -> None:
        if request := self._requests.get(ticket):
            self._threads.submit(request.cancel)

    async def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.to_thread(getattr(self._engine, method), *arguments)
        except EngineError as error:
            return error

    async def report(self) -> dict[str, Any]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "health": self._engine.health(),
            "stats": self._engine.stats(),
        }

    def __del__(self) -> None:  # Serve calls it before it stops a replica
        self._engine.stop()

    def _admit(self, ticket: str, request_id: str, params: Any) -> Request[Any]:
        request = self._requests[ticket] = self._engine.submit_request(request_id, params)
        return request
