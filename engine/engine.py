"""The engine as its callers see it: submit, events, cancel and health."""

from __future__ import annotations

import atexit
import itertools
import logging
import threading
import time
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, overload

from engine.admission import make_job, make_score_job
from engine.errors import EngineError, EngineUnavailable, InvalidRequest, QueueFull, RequestTimeout
from engine.generation import Generation
from engine.messages import Abort, Failed, Levels, ModelInfo, Started, Tick, Totals
from engine.mock import MockTokenizer
from engine.options import EngineOptions
from engine.params import REQUEST_ID, SamplingParams, ScoreParams
from engine.process import WorkerProcess
from engine.replies import Reply, Scores
from engine.request import Request
from engine.resolution import default_values, resolve, resolve_score, unused_fields
from engine.scoring import Scoring
from engine.supervisor import Supervisor
from engine.tokenizer import Tokenizer

log = logging.getLogger("unmask.engine")

_REMEMBERED = 1024  # ended requests whose status can still be asked


class LLMEngine:
    """A model in a supervised worker process. Any number of threads may share it.

    The keywords are the fields of `EngineOptions`, which are the command line's flags.
    """

    def __init__(self, model: str | None = None, *, is_mock: bool = False, **options: Any) -> None:
        options.setdefault("mock", is_mock)
        self.options = EngineOptions(model=model, **options)
        self.ready_event = threading.Event()
        # A request's own lock is always taken before this one, so nothing here ends a request
        # while holding it.
        self._lock = threading.Condition()
        self._status, self._cause = "stopped", "the engine has not been started"
        self._supervisor: Supervisor | None = None
        self._worker: WorkerProcess | None = None
        self._model: tuple[ModelInfo, Tokenizer | MockTokenizer] | None = None
        self._keys = itertools.count()
        self._requests: dict[int, Generation | Scoring] = {}  # by job key, oldest first
        self._by_id: dict[str, Generation | Scoring] = {}
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self._totals: Counter[str] = Counter()
        self._levels = Levels()

    # ---- Life cycle

    def start(self) -> None:
        """Begin to load the model, and return at once. `ready_event` is set while it serves."""
        with self._lock:
            if self._supervisor:
                return
            self._status, self._cause = "loading", "starting the worker"
            self._supervisor = Supervisor(self.options, self)
            self._supervisor.start()
        atexit.register(self.stop)

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Raises `EngineUnavailable`, with the cause, if the load fails or `timeout` passes."""
        with self._lock:
            self._lock.wait_for(lambda: self._status not in ("loading", "restarting"), timeout)
            self._require_worker()

    def stop(self) -> None:
        """End all requests, ask the worker to stop, and kill it if it does not."""
        with self._lock:
            supervisor = self._supervisor
            self._set_status("stopped", "the engine was shut down")
            unfinished = list(self._requests.values())
        for request in unfinished:
            request.end(EngineUnavailable("the engine was shut down before the request ended"))
        if supervisor:
            supervisor.stop()
        with self._lock:
            self._supervisor = self._model = None
        atexit.unregister(self.stop)

    def __enter__(self) -> LLMEngine:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    # ---- Requests

    @overload
    def submit_request(self, request_id: str | None, params: SamplingParams) -> Request[Reply]: ...
    @overload
    def submit_request(self, request_id: str | None, params: ScoreParams) -> Request[Scores]: ...

    def submit_request(
        self, request_id: str | None, params: SamplingParams | ScoreParams
    ) -> Request[Any]:
        """Admit a request. With no id here or in `params`, one is made up."""
        with self._lock:
            _, info, tokenizer = self._require_room()
        if request_id is None:
            request_id = params.request_id or f"req-{uuid.uuid4().hex}"
        REQUEST_ID.check("request_id", request_id)
        key = next(self._keys)
        request: Generation | Scoring
        if isinstance(params, ScoreParams):
            values = resolve_score(params)
            scores = make_score_job(key, values, tokenizer.encode_candidates(values), info)
            request = Scoring(request_id, self._forget, scores, info.name)
        else:
            values = resolve(params, self.options.default_params or {}, info)
            prompt = tokenizer.encode(values)
            job = make_job(key, values, prompt, info)
            request = Generation(
                request_id, self._forget, job, values, prompt, info, self._is_drafting
            )
        with self._lock:
            worker, _, _ = self._require_room()
            if request_id in self._by_id:
                raise InvalidRequest(f"request_id {request_id} is in use", "request_id")
            request.submitted_at = time.monotonic()  # under the lock, so that they are in order
            self._requests[key] = self._by_id[request_id] = request
            worker.send(request.job)
        return request

    def generate(self, batch: Iterable[SamplingParams]) -> list[Reply]:
        """Any number of requests, run together. The replies are in the same order."""
        replies: list[Reply] = []
        pending: deque[Request[Reply]] = deque()
        try:
            for params in batch:
                while True:
                    try:
                        pending.append(self.submit_request(None, params))
                        break
                    except QueueFull:
                        if not pending:
                            raise
                        replies.append(pending.popleft().result())
            return [*replies, *(request.result() for request in pending)]
        finally:
            for request in pending:
                request.cancel()

    def request_status(self, request_id: str) -> dict[str, Any] | None:
        """For a request that is under way or ended lately; else None."""
        with self._lock:
            request = self._by_id.get(request_id)
            return _summary(request) if request else self._ended.get(request_id)

    def cancel_request(self, request_id: str) -> None:
        """Abort the request with this id, if it is under way."""
        if request := self._by_id.get(request_id):
            request.cancel()

    def health(self) -> dict[str, Any]:
        with self._lock:
            info, serving = self._model and self._model[0], self._status == "ok"
            return {
                "status": self._status,
                "model_loaded": serving,
                "model": info.name if info else self.options.model,
                "family": info and info.family,
                "device": info and info.device,
                "dtype": info and info.dtype,
                "kernels": info and info.kernels,
                "context_length": info and info.context,
                "draft": info and info.draft,
                "attention": info and info.attention,
                "cache_tokens": info and info.cache_tokens,
                "chat_template": self._model and self._model[1].has_chat_template,
                "defaults": info and default_values(self.options.default_params or {}, info),
                "worker_pid": self._worker and self._worker.pid,
            } | ({} if serving else {"error": self._cause})

    @property
    def model_info(self) -> ModelInfo:
        with self._lock:
            return self._require_worker()[1]

    def stats(self) -> dict[str, float]:
        """Totals since the engine was made, and present levels."""
        with self._lock:
            started = sum(request.started_at is not None for request in self._requests.values())
            return {
                **dict.fromkeys([*vars(Totals()), "restarts"], 0),
                **self._totals,
                "running": started,
                "waiting": len(self._requests) - started,
                **vars(self._levels),
                "cache_used": self._levels.cache_used if self._requests else 0,
                "cache_tokens": self._model[0].cache_tokens if self._model else 0,
            }

    def _is_drafting(self) -> bool:
        worker = self._worker
        return bool(worker and worker.pulse.is_drafting)

    def _require_worker(self) -> tuple[WorkerProcess, ModelInfo, Tokenizer | MockTokenizer]:
        if self._status == "ok" and self._worker and self._model:
            return self._worker, *self._model
        state = "failed to load" if self._status == "failed" else f"is {self._status}"
        raise EngineUnavailable(f"the model {state}: {self._cause}", code=self._status)

    def _require_room(self) -> tuple[WorkerProcess, ModelInfo, Tokenizer | MockTokenizer]:
        serving = self._require_worker()
        if len(self._requests) >= self.options.request_limit:
            raise QueueFull(
                f"the queue is full (--max-queue {self.options.max_queue}); try again soon"
            )
        return serving

    def _forget(self, request: Generation | Scoring) -> None:
        with self._lock:
            del self._requests[request.job.key], self._by_id[request.id]
            self._ended.pop(request.id, None)
            self._ended[request.id] = _summary(request)
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)
            if self._worker and not request.left_worker:
                self._worker.send(Abort(request.job.key))
        _log_outcome(request)

    def _set_status(self, status: str, cause: str = "") -> None:
        if self._status != "stopped":
            self._status, self._cause = status, cause
        if self._status == "ok":
            self.ready_event.set()
        else:
            self.ready_event.clear()
        self._lock.notify_all()

    # ---- For the supervisor

    def worker_ready(self, worker: WorkerProcess, info: ModelInfo) -> None:
        tokenizer = self._model[1] if self._model else _tokenizer_for(info)
        for name in set(self.options.default_params or ()) & set(unused_fields(info)):
            log.warning("--default-params: %s does not apply to %s models", name, info.family)
        log.info(
            "%s is ready (device: %s, dtype: %s, kernels: %s, cache: %d tokens)",
            *(info.name, info.device, info.dtype, info.kernels, info.cache_tokens),
        )
        with self._lock:
            self._worker, self._model = worker, (info, tokenizer)
            for request in self._requests.values():  # those that the last worker never started
                worker.send(request.job)
            self._set_status("ok")

    def worker_absent(self, detail: str) -> None:
        with self._lock:
            self._worker, self._levels = None, Levels()
            if self._status != "failed":  # which stands, with its cause, until a load succeeds
                self._set_status("restarting" if self._model else "loading", detail)

    def worker_lost(self, cause: str, *, while_loading: bool) -> None:
        with self._lock:
            is_news = not (self._status == "failed" and self._cause == cause)
            self._totals["restarts"] += not while_loading
            self._set_status("failed" if while_loading else "restarting", cause)
            doomed = [r for r in self._requests.values() if while_loading or r.started_at]
        outlook = "cannot load the model: %s" if while_loading else "%s; starting another"
        log.log(logging.ERROR if is_news else logging.DEBUG, outlook, cause)
        for request in doomed:
            request.end(EngineUnavailable(f"{cause}; send the request again", code="worker_lost"))

    def worker_reported(self, report: Started | Tick) -> None:
        if isinstance(report, Started):
            for request in filter(None, map(self._requests.get, report.keys)):
                request.started_at = time.monotonic()
            return
        with self._lock:
            self._totals.update(vars(report.totals))
            self._levels = report.levels
        for event in report.events:
            if not (target := self._requests.get(event.key)):
                continue  # it was aborted while this was on its way
            if isinstance(event, Failed):
                target.end(EngineError(event.cause))
            else:
                target.update(event)  # type: ignore[arg-type]  # each lane sends its own kind

    def expire_requests(self) -> None:
        limit = self.options.timeout
        with self._lock:
            cutoff = time.monotonic() - limit
            late = list(
                itertools.takewhile(lambda r: r.submitted_at < cutoff, self._requests.values())
            )
        for request in late:
            request.end(RequestTimeout(f"the request took more than {limit:g} s (--timeout)"))

    def has_requests(self) -> bool:
        return bool(self._requests)


def _tokenizer_for(info: ModelInfo) -> Tokenizer | MockTokenizer:
    if info.folder is None:
        return MockTokenizer()
    return Tokenizer(
        Path(info.folder), info.mask_id, info.stop_ids, info.template_options, info.vocab_size
    )


def _summary(request: Generation | Scoring) -> dict[str, Any]:
    return {"id": request.id, "status": request.status, "nfe": request.nfe}


def _log_outcome(request: Generation | Scoring) -> None:
    outcome, seconds = request.outcome, time.monotonic() - request.submitted_at
    if isinstance(outcome, Reply | Scores):
        result = f"{outcome.finish_reason}, {outcome.usage['completion_tokens']} tokens"
    else:
        result = f"failed ({outcome})"
    logging.getLogger("unmask.requests").info(
        "request %s: %s from a prompt of %d, %d passes, %.3f s",
        *(request.id, result, len(request.job.prompt), request.nfe, seconds),
    )
