"""The compiler runs in helper processes, which can be killed, and keeps their results."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from engine.constraints.helper import MOST_SECONDS
from engine.errors import InvalidRequest, QueueFull
from engine.params.fields import SamplingParams

_KEPT, _AT_ONCE, _MOST_WAITING = 64, 2, 32


def constraint_field(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return "json_schema"
    return None if params.regex is None else "regex"


class Compiler:
    """A compiler blocks only its caller. Callers with the same constraint share a compilation."""

    def __init__(
        self, spellings: Callable[[], Sequence[bytes] | None], stop_ids: Sequence[int]
    ) -> None:
        self._spellings, self._stop_ids = spellings, stop_ids
        self._results: OrderedDict[str, Future[Any]] = OrderedDict()
        self._lock, self._slots = threading.Lock(), threading.Semaphore(_AT_ONCE)
        self._waiting = 0

    def compile(self, field: str, source: Any) -> Any:
        key, mine = json.dumps(source), Future[Any]()
        with self._lock:
            if key not in self._results and self._waiting >= _MOST_WAITING:
                raise QueueFull("too many schemas are being compiled; try again soon")
            future = self._results.setdefault(key, mine)
            self._waiting += future is mine
            self._results.move_to_end(key)
            if len(self._results) > _KEPT:
                self._results.popitem(last=False)
        if future is mine:
            try:
                mine.set_result(self._run(source))
            except BaseException as error:
                mine.set_exception(error)
            with self._lock:
                self._waiting -= 1
                if mine.exception():  # it may go better another time
                    self._results.pop(key, None)
        try:
            result = future.result()
        except InvalidRequest as error:
            result = error
        if isinstance(result, InvalidRequest):
            raise InvalidRequest(f"{field}: {result}", field, result.code)
        return result

    def _run(self, source: Any) -> Any:
        task = pickle.dumps((source, self._spellings(), self._stop_ids))
        with self._slots:
            try:
                output = subprocess.run(
                    [sys.executable, "-m", "engine.constraints.helper"],
                    input=task,
                    capture_output=True,
                    check=True,
                    timeout=3 * MOST_SECONDS,
                    cwd=Path(__file__).parents[2],
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                ).stdout
            except subprocess.SubprocessError:
                raise InvalidRequest(
                    f"it did not compile within {MOST_SECONDS} s and its memory limit; simplify it"
                ) from None
        return pickle.loads(output)


def violation(schema: Mapping[str, Any], text: str) -> str | None:
    """Say how a reply breaks its schema, if it does. Patterns are skipped, as `re` can hang."""
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    checker = validators.extend(Draft202012Validator, {"pattern": lambda *_: None})
    plain = {key: value for key, value in schema.items() if key != "$schema"}
    try:
        checker(plain, registry=Registry()).validate(json.loads(text))
    except (ValueError, ValidationError) as error:
        return str(error).partition("\n")[0][:200]
    return None
