"""The compiler runs in helper processes, which can be killed, and keeps their results."""

from __future__ import annotations

import json
import logging
import pickle
import signal
import subprocess
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from engine.children import command_for
from engine.constraints.helper import MOST_SECONDS
from engine.constraints.task import Task
from engine.errors import EngineUnavailable, InvalidRequest, QueueFull

if TYPE_CHECKING:
    from engine.constraints.vocabulary import Vocabulary

log = logging.getLogger("unmask.engine")

_KEPT, _MOST_WAITING = 64, 32
_SMALL, _AT_ONCE = 8192, 2  # bytes of a task that has a queue of its own; helpers for each queue
_POLL_SECONDS = 0.05


class _Helper:
    def __init__(self) -> None:
        command, environment = command_for("engine.constraints.helper")
        self._process = process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        )
        self.kill, self.close = process.kill, weakref.finalize(self, _close, process)

    @property
    def has_run_out(self) -> bool:
        return self._process.returncode == -signal.SIGXCPU

    def ask(self, *messages: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"".join(map(pickle.dumps, messages)))
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def _close(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


@dataclass(eq=False)
class _Work:
    result: Future[Any] = field(default_factory=Future)
    callers: int = 0
    helper: _Helper | None = None


class Compiler:
    """A compiler blocks only its caller. Callers with the same task share one compilation.

    With no vocabulary, a result is the shortest text that the task allows.
    """

    def __init__(self, vocabulary: Callable[[], Vocabulary | None]) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._works: OrderedDict[str, _Work] = OrderedDict()
        self._slots = [threading.Semaphore(_AT_ONCE) for _ in ("small", "large")]
        self._idle: list[_Helper] = []  # one is kept, since it takes half a second to start
        self._unfinished: set[_Work] = set()

    def compile(self, task: Task, name: str, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """`name` is the field that errors name. Work that no caller still wants is stopped."""
        key = json.dumps(task)
        with self._lock:
            if not (work := self._works.get(key)):
                if len(self._unfinished) >= _MOST_WAITING:
                    raise QueueFull("too many schemas are being compiled; try again soon")
                self._unfinished.add(work := _Work())
                threading.Thread(target=self._run, args=(task, key, work), daemon=True).start()
            work.callers += 1
            self._works[key] = work
            self._works.move_to_end(key)
            if len(self._works) > _KEPT:
                self._works.popitem(last=False)
        try:
            while wait([work.result], _POLL_SECONDS).not_done:
                if not is_wanted():
                    raise EngineUnavailable("the request was aborted", code="aborted")
            return work.result.result()
        except InvalidRequest as error:
            problem = str(error) if error.param else f"{name}: {error}"
            raise InvalidRequest(problem, error.param or name, error.code) from None
        finally:
            self._leave(key, work)

    def close(self) -> None:
        with self._lock:
            for helper in self._idle:
                helper.close()
            self._idle.clear()
            for work in self._unfinished:
                if work.helper:
                    work.helper.kill()

    def _leave(self, key: str, work: _Work) -> None:
        with self._lock:
            work.callers -= 1
            # A failure is not kept, since it may go better next time.
            is_lost = not work.result.done() or work.result.exception()
            if not work.callers and is_lost:
                if self._works.get(key) is work:
                    del self._works[key]
                if work.helper:
                    work.helper.kill()

    def _run(self, task: Task, key: str, work: _Work) -> None:
        try:
            with self._slots[len(key) > _SMALL]:
                work.result.set_result(self._compiled(task, work))
        except Exception as error:
            work.result.set_exception(error)
        with self._lock:
            self._unfinished.discard(work)

    def _compiled(self, task: Task, work: _Work) -> Any:
        vocabulary = self._vocabulary()
        with self._lock:
            if not work.callers:
                return None
            kept = self._idle.pop() if self._idle else None
            work.helper = helper = kept or _Helper()
        try:
            outcome = helper.ask(task) if kept else helper.ask(vocabulary, task)
        except (OSError, EOFError, pickle.UnpicklingError):
            helper.close()
            if kept and not helper.has_run_out:  # something else had killed it while it was idle
                return self._compiled(task, work)
            limits = f"it did not compile within {MOST_SECONDS} s and its memory limit; simplify it"
            raise InvalidRequest(limits) from None
        with self._lock:
            work.helper = None
            if self._idle:
                helper.close()
            else:
                self._idle.append(helper)
        if len(outcome) == 3:
            raise InvalidRequest(*outcome)
        result, left_out = outcome
        for path, why in list(left_out.items())[:10]:
            log.warning("a reply will never have %r, because %r", path, why)
        return replace(result, vocabulary=vocabulary) if vocabulary else result
