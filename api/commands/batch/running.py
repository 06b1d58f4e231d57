"""Keeps the engine's batch full, and gives the results in the rows' order."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from api.commands.batch.rows import Json, Row, Task
from api.web.errors import describe
from engine import EngineError, EngineUnavailable, InvalidRequest, LLMEngine, Reply, SamplingParams

WINDOW = 2048  # requests that may finish behind a slow one, and wait in memory
_TRIES = 3  # in company, before a request is suspected of killing the worker


class _Pending(NamedTuple):
    row: Row
    task: Task | InvalidRequest
    futures: list[Future[Reply]]


class Runner:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine, options = engine, engine.options
        # Twice the batch, so that the worker has the next request at hand when one ends.
        self._pool = ThreadPoolExecutor(min(2 * options.batch_limit, options.request_limit))
        self._base_seed = (options.default_params or {}).get("seed", 0)
        self._pending: deque[_Pending] = deque()
        self._held = 0

    def results(
        self, rows: Iterable[Row], first_number: int
    ) -> Generator[tuple[Row, Json], None, None]:
        """Raises `EngineUnavailable` if the model is gone for good, which is no row's fault."""
        try:
            for number, row in enumerate(rows, first_number):
                self._submit(row, number)
                while self._held >= WINDOW or self._first_is_done():
                    yield self._take_first()
            while self._pending:
                yield self._take_first()
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _submit(self, row: Row, number: int) -> None:
        try:
            task = Task(row, number, self._base_seed)
        except InvalidRequest as error:
            self._pending.append(_Pending(row, error, []))
        else:
            futures = [self._pool.submit(self._generate, each, _TRIES) for each in task.choices]
            self._pending.append(_Pending(row, task, futures))
        self._held += len(self._pending[-1].futures) or 1

    def _first_is_done(self) -> bool:
        return bool(self._pending) and all(future.done() for future in self._pending[0].futures)

    def _take_first(self) -> tuple[Row, Json]:
        row, task, futures = self._pending[0]
        try:
            if isinstance(task, InvalidRequest):
                raise task
            result = task.result(list(map(self._reply, futures, task.choices)))
        except EngineUnavailable:
            raise
        except EngineError as error:
            result = {"error": describe(error)[1]}
        self._pending.popleft()
        self._held -= len(futures) or 1
        return row, result

    def _reply(self, future: Future[Reply], params: SamplingParams) -> Reply:
        try:
            return future.result()
        except _KeptDying:
            # Any request in the batch may be the cause. Alone, only the guilty one fails.
            wait([future for pending in self._pending for future in pending.futures])
            return self._generate(params, tries=1)

    def _generate(self, params: SamplingParams, tries: int) -> Reply:
        while True:
            self._engine.wait_until_ready()
            try:
                return self._engine.submit_request(None, params).result()
            except EngineUnavailable as error:
                if error.code == "worker_lost" and not (tries := tries - 1):
                    cause = str(error).partition("; send")[0]
                    raise _KeptDying(f"each time that this row ran, {cause}") from None


class _KeptDying(EngineError):
    code = "worker_lost"
