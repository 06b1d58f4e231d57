"""Runs a batch's rows through the engine's feeder, and yields each row's result."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice

from api.cli.batch.rows import Json, Row, RowDefaults, Task
from api.http.errors import describe
from engine import EngineError, EngineUnavailable, InvalidRequest, Reply, SamplingParams
from engine.frontend.feeder import FedEngine, Feeder


def results(
    engine: FedEngine, rows: Iterable[tuple[int, Row]], common: RowDefaults
) -> Generator[tuple[int, Row, Json], None, None]:
    """Yield the results in row order. Raise `EngineUnavailable` if the model goes away."""
    pending: deque[tuple[int, Row, Task | None]] = deque()

    def requests() -> Iterator[SamplingParams | EngineError]:
        for number, row in rows:
            try:
                task = Task(row, number, common)
            except InvalidRequest as error:
                pending.append((number, row, None))
                yield error
            else:
                pending.append((number, row, task))
                yield from task.choices

    with closing(Feeder(engine).outcomes(requests())) as outcomes:
        for first in outcomes:
            number, row, task = pending.popleft()
            remaining = len(task.choices) - 1 if task else 0
            row_outcomes = [first, *islice(outcomes, remaining)]
            errors = [
                _as_row_error(outcome)
                for outcome in row_outcomes
                if isinstance(outcome, EngineError)
            ]
            if task and not errors:
                replies = [outcome for outcome in row_outcomes if isinstance(outcome, Reply)]
                yield number, row, task.result(replies)
            else:
                yield number, row, {"error": describe(errors[0])[1]}


def _as_row_error(error: EngineError) -> EngineError:
    """Return the error to record for a row, or raise it if the row did not cause it."""
    if not isinstance(error, EngineUnavailable):
        return error
    if error.code != "worker_lost":
        raise error
    cause = str(error).partition("; send")[0]
    return EngineError(f"each time that this row ran, {cause}", code=error.code)
