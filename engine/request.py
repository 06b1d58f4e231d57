"""A request in the parent: the engine writes its canvas, and the caller reads events from it.

Events are made as they are read, from the canvas as it then is. So a slow reader gets fewer and
larger ones, and nothing piles up.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from engine.errors import EngineError
from engine.messages import OPEN, Job, ModelInfo, Progress
from engine.params import DECODING_FIELDS
from engine.replies import Append, Event, Reply, Snapshot
from engine.tokenizer import Decode
from engine.transcript import Passage, Transcript


class Request:
    """Made by `LLMEngine.submit_request`. It ends exactly once: in a reply or in an error."""

    def __init__(
        self,
        id_: str,
        job: Job,
        params: Mapping[str, Any],
        decode: Decode,
        info: ModelInfo,
        on_end: Callable[[Request], None],
    ) -> None:
        self.id, self.job = id_, job
        self._params, self._model, self._on_end = params, info.name, on_end
        stops = (*params["stop"], *(() if params["ignore_eos"] else info.stop_strings))
        self._transcript = Transcript(
            decode, info.mask_id or 0, job.max_tokens, job.stop_ids, stops
        )
        self._canvas: list[int] = []  # replaced whole, so a reader can keep it outside the lock
        self._changed = threading.Condition()
        self._listeners: list[threading.Event] = []
        self._is_read = True
        self._appended = Passage([], "")
        self.nfe = self._cached_tokens = 0
        self.outcome: Reply | EngineError | None = None
        self.left_worker = False  # whether the worker is known to be done with it
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.first_text_at: float | None = None

    # ---- For the caller

    @property
    def status(self) -> str:
        """waiting, running, completed, cancelled or failed."""
        if self.outcome is None:
            return "waiting" if self.started_at is None else "running"
        if isinstance(self.outcome, EngineError):
            return "failed"
        return "cancelled" if self.outcome.finish_reason == "abort" else "completed"

    def result(self, timeout: float | None = None) -> Reply:
        """Wait for the reply. After `timeout` this raises TimeoutError, and decoding goes on."""
        with self._changed:
            outcome = self._changed.wait_for(lambda: self.outcome, timeout)
        if outcome is None:
            raise TimeoutError(f"request {self.id} is still {self.status}")
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def cancel(self) -> None:
        """End it now. Its reply has the text so far, and `finish_reason` abort."""
        self._finish(aborted=True)

    def __iter__(self) -> Iterator[Event]:
        """With `stream`, updates as they come. Then the reply, or its error is raised."""
        return (event for _, event in filter(None, merged_events([self])))

    # ---- For the engine

    def update(self, progress: Progress) -> None:
        canvas = [*self._canvas[: progress.offset], *progress.tokens]
        with self._changed:
            if self.outcome:
                return
            self._canvas, self.nfe, self.left_worker = canvas, progress.nfe, progress.finished
            self._cached_tokens = progress.cached_tokens
        if self.first_text_at is None and canvas[0] != OPEN:
            self.first_text_at = time.monotonic()
        may_stop = self._transcript.stop_strings
        if progress.finished or (may_stop and self._transcript.answer(canvas, final=False).stopped):
            self._finish()
        elif self._params["stream"]:
            with self._changed:
                self._is_read = False
                self._wake()

    def end(self, outcome: Reply | EngineError) -> None:
        with self._changed:
            if self.outcome:
                return
            self.outcome = outcome
            # Before the caller wakes, so that it finds the id and the place in the queue free.
            self._on_end(self)
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        for listener in self._listeners:
            listener.set()

    def _finish(self, aborted: bool = False) -> None:
        with self._changed:  # so that no newer canvas is streamed than the reply holds
            if not self.outcome:
                self.end(self._reply(self._canvas, aborted))

    def _reply(self, canvas: list[int], aborted: bool) -> Reply:
        answer, now = self._transcript.answer(canvas), time.monotonic()
        decoded = [token for token in canvas if token != OPEN]
        started_at, prompt_tokens = self.started_at or now, len(self.job.prompt)
        seconds = now - started_at
        return Reply(
            id=self.id,
            model=self._model,
            text=answer.text,
            token_ids=answer.ids,
            full_text=self._transcript.decode(decoded, specials=True),
            full_token_ids=decoded,
            nfe=self.nfe,
            cached_tokens=self._cached_tokens,
            finish_reason="abort" if aborted else "stop" if answer.stopped else "length",
            usage={
                "prompt_tokens": prompt_tokens,
                "completion_tokens": len(answer.ids),
                "total_tokens": prompt_tokens + len(answer.ids),
            },
            timings={
                "queue_s": round(started_at - self.submitted_at, 6),
                "generate_s": round(seconds, 6),
                "tokens_per_second": round(len(answer.ids) / seconds, 2) if seconds else 0.0,
            },
            params={name: self._params[name] for name in DECODING_FIELDS}
            | {"stop": list(self._params["stop"])},
        )

    def _read(self) -> list[Event]:
        """What is new since the last call."""
        with self._changed:
            outcome, canvas, nfe = self.outcome, self._canvas, self.nfe
            is_new, self._is_read = not self._is_read, True
        if isinstance(outcome, EngineError):
            raise outcome
        if not self._params["stream"] or not (is_new or outcome):
            return [outcome] if outcome else []

        last = Passage(outcome.token_ids, outcome.text) if outcome else None
        events: list[Event] = []
        if self._params["stream_mode"] == "denoise":
            shown, start = last or self._transcript.picture(canvas), len(self.job.prompt)
            end = start + len(shown.ids)
            events.append(Snapshot(self.id, 0, shown.text, shown.ids, nfe, bool(last), start, end))
        else:
            before, now = self._appended, last or self._transcript.certain(canvas)
            if last or len(now.text) > len(before.text):
                text, ids = now.text[len(before.text) :], now.ids[len(before.ids) :]
                events.append(Append(self.id, len(before.ids), text, ids, nfe, bool(last)))
                self._appended = now
        return [*events, outcome] if outcome else events


def merged_events(
    requests: list[Request], silence: float | None = None
) -> Iterator[tuple[int, Event] | None]:
    """Each event with its request's index, and None after each `silence` seconds without one."""
    woken, unfinished = threading.Event(), dict(enumerate(requests))
    for request in requests:
        request._listeners.append(woken)
    spoke_at = time.monotonic()
    while unfinished:
        woken.clear()
        for index, request in list(unfinished.items()):
            for event in request._read():
                yield index, event
                spoke_at = time.monotonic()
                if isinstance(event, Reply):
                    del unfinished[index]
        if silence is not None and unfinished and time.monotonic() >= spoke_at + silence:
            yield None
            spoke_at = time.monotonic()
        if unfinished:
            woken.wait(None if silence is None else spoke_at + silence - time.monotonic())
