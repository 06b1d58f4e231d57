"""Keeps the engine's queue full, and gives the results in the rows' order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from api.cli.batch.rows import Json, Row, Task
from api.http.errors import describe
from engine import (
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    LLMEngine,
    QueueFull,
    Reply,
    Request,
    SamplingParams,
)

WINDOW = 2048  # requests that may finish behind a slow one, and wait in memory
_TRIES = 3  # in company, before a request is suspected of killing the worker
_REFILL_SECONDS = 0.05  # how often the queue is topped up while the first row runs


@dataclass
class _Choice:
    params: SamplingParams
    request: Request[Reply] | None = None  # None until it is sent, or while it is to be sent again
    refusal: EngineError | None = None
    tries: int = 0

    @property
    def outcome(self) -> Reply | EngineError | None:
        return self.refusal or (self.request.outcome if self.request else None)


class _Pending(NamedTuple):
    row: Row
    task: Task | InvalidRequest
    choices: list[_Choice]


class Runner:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._base_seed = (engine.options.default_params or {}).get("seed", 0)
        self._pending: deque[_Pending] = deque()
        self._unsent: deque[_Choice] = deque()
        self._held = 0

    def results(
        self, rows: Iterable[Row], first_number: int
    ) -> Generator[tuple[Row, Json], None, None]:
        """Raises `EngineUnavailable` if the model is gone for good, which is no row's fault."""
        numbered = enumerate(rows, first_number)
        while True:
            while self._send() and self._held < WINDOW and (item := next(numbered, None)):
                self._add(*item)
            if not self._pending:
                return
            if self._first_is_done(_REFILL_SECONDS):
                yield self._take_first()
            while self._pending and self._first_is_done(0):
                yield self._take_first()

    def _add(self, number: int, row: Row) -> None:
        try:
            task = Task(row, number, self._base_seed)
            pending = _Pending(row, task, [_Choice(params) for params in task.choices])
        except InvalidRequest as error:
            pending = _Pending(row, error, [])
        self._pending.append(pending)
        self._unsent += pending.choices
        self._held += len(pending.choices) or 1

    def _send(self) -> bool:
        """Whether the engine took all that there is."""
        while self._unsent and self._submit(self._unsent[0]):
            self._unsent.popleft()
        return not self._unsent

    def _submit(self, choice: _Choice) -> bool:
        self._engine.wait_until_ready()
        try:
            choice.request = self._engine.submit_request(None, choice.params)
            choice.tries += 1
        except (QueueFull, EngineUnavailable):
            return False
        except EngineError as error:
            choice.refusal = error
        return True

    def _first_is_done(self, timeout: float) -> bool:
        for choice in self._pending[0].choices:
            if timeout:
                _await(choice, timeout)
            if isinstance(choice.outcome, EngineUnavailable):
                self._retry(choice)
            if not choice.outcome:
                return False
        return True

    def _retry(self, first: _Choice) -> None:
        everything = [choice for pending in self._pending for choice in pending.choices]
        if first.tries < _TRIES:
            for choice in reversed(everything):
                if isinstance(choice.outcome, EngineUnavailable) and choice.tries < _TRIES:
                    choice.request = None
                    self._unsent.appendleft(choice)
            return
        # Any request in the batch may be the cause. Alone, only the guilty one fails.
        for choice in everything:
            _await(choice)
        while not self._submit(first):
            pass
        _await(first)
        if isinstance(first.outcome, EngineUnavailable):
            cause = str(first.outcome).partition("; send")[0]
            first.refusal = EngineError(f"each time that this row ran, {cause}", code="worker_lost")

    def _take_first(self) -> tuple[Row, Json]:
        row, task, choices = self._pending.popleft()
        self._held -= len(choices) or 1
        outcomes = [choice.outcome for choice in choices]
        replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
        if isinstance(task, Task) and len(replies) == len(outcomes):
            return row, task.result(replies)
        error = next(each for each in (task, *outcomes) if isinstance(each, EngineError))
        return row, {"error": describe(error)[1]}


def _await(choice: _Choice, timeout: float | None = None) -> None:
    if choice.request:
        with suppress(TimeoutError, EngineError):
            choice.request.result(timeout)
    elif timeout and not choice.refusal:  # it waits for room in the queue
        time.sleep(timeout)
