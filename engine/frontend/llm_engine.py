"""The engine on one device: it admits requests, and routes its worker's reports to them."""

from __future__ import annotations

import atexit
import itertools
import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

from engine.errors import EngineError, EngineUnavailable
from engine.frontend.base import Engine
from engine.frontend.process import WorkerProcess
from engine.frontend.requests.admission import make_job, make_score_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.replies import Reply, Scores
from engine.frontend.requests.request import Request
from engine.frontend.requests.scoring import Scoring
from engine.frontend.supervisor import Supervisor
from engine.messages import Abort, Counters, Failed, Gauges, ModelInfo, Started, Tick
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.options import EngineOptions
from engine.params.resolution import default_values, resolve, resolve_score, unused_fields
from engine.text.mock import MockPrompter
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer

log = logging.getLogger("unmask.engine")

_DESCRIBED = ("family", "attention", "device", "dtype", "kernels", "cache_tokens", "draft")
UNDESCRIBED = dict.fromkeys(
    [*_DESCRIBED, "context_length", "chat_template", "defaults", "worker_pid"]
)


class LLMEngine(Engine):
    """A model in a supervised worker process. Any number of threads may share it.

    The keywords are the fields of `EngineOptions`, which are the command line's flags.
    """

    def __init__(self, model: str | None = None, *, is_mock: bool = False, **options: Any) -> None:
        options.setdefault("mock", is_mock)
        checked = EngineOptions(model=model, **options)
        super().__init__(checked, checked.request_limit)
        self._supervisor: Supervisor | None = None
        self._worker: WorkerProcess | None = None
        self._model: tuple[ModelInfo, Prompter | MockPrompter] | None = None
        self._description: dict[str, Any] = UNDESCRIBED
        self._keys = itertools.count()
        self._requests: dict[int, Generation | Scoring] = {}  # by job key
        self._totals: Counter[str] = Counter()
        self._levels = Gauges()

    def start(self) -> None:
        with self._lock:
            if self._supervisor:
                return
            self._status, self._cause = "loading", "starting the worker"
            self._supervisor = Supervisor(self.options, self)
            self._supervisor.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        super().stop()
        if supervisor := self._supervisor:
            supervisor.stop()  # which kills the worker if it does not stop when asked
        with self._lock:
            self._supervisor = self._model = None
        atexit.unregister(self.stop)

    @property
    def model_info(self) -> ModelInfo:
        return self._loaded()[0]

    def stats(self) -> dict[str, float]:
        with self._lock:
            started = sum(request.started_at is not None for request in self._requests.values())
            return {
                **dict.fromkeys([*vars(Counters()), "restarts"], 0),
                **self._totals,
                **vars(self._levels),
                "running": started,
                "waiting": len(self._requests) - started,
                "cache_used": self._levels.cache_used if self._requests else 0,
                "cache_tokens": self._model[0].cache_tokens if self._model else 0,
            }

    def _submit(self, request_id: str, params: SamplingParams | ScoreParams) -> Request[Any]:
        key, (info, prompter) = next(self._keys), self._loaded()
        request: Generation | Scoring
        if isinstance(params, ScoreParams):
            params = resolve_score(params)
            scoring = make_score_job(key, params, prompter.encode_candidates(params), info)
            request = Scoring(request_id, self._forget, scoring, info.name)
        else:
            params, decoding = resolve(params, self.options.default_params or {}, info)
            prompt = prompter.encode(params, decoding)
            job = make_job(key, params, decoding, prompt, info)
            request = Generation(
                request_id, self._forget, job, params, prompt, info, self._is_drafting
            )
        with self._lock:
            self._register(request)
            self._requests[key] = request
            assert self._worker, "there is one while the status is ok"
            self._worker.send(request.job)
        return request

    def _describe(self) -> dict[str, Any]:
        known = self._description if self._model else UNDESCRIBED
        return known | {"worker_pid": self._worker and self._worker.pid}

    def _loaded(self) -> tuple[ModelInfo, Prompter | MockPrompter]:
        with self._lock:
            self._require_serving()
            assert self._model
            return self._model

    def _is_drafting(self) -> bool:
        worker = self._worker
        return bool(worker and worker.pulse.is_drafting)

    def _forget(self, request: Generation | Scoring) -> None:
        with self._lock:
            self._retire(request)
            del self._requests[request.job.key]
            if self._worker and not request.left_worker:
                self._worker.send(Abort(request.job.key))
        _log_outcome(request)

    # ---- For the supervisor

    def worker_ready(self, worker: WorkerProcess, info: ModelInfo) -> None:
        prompter = self._model[1] if self._model else _prompter_for(info)
        for name in set(self.options.default_params or ()) & set(unused_fields(info)):
            log.warning("--default-params: %s does not apply to %s models", name, info.family)
        log.info(
            "%s is ready (device: %s, dtype: %s, kernels: %s, cache: %d tokens)",
            *(info.name, info.device, info.dtype, info.kernels, info.cache_tokens),
        )
        self._description = {
            "model": info.name,
            **{name: getattr(info, name) for name in _DESCRIBED},
            "context_length": info.context,
            "chat_template": prompter.has_chat_template,
            "defaults": default_values(self.options.default_params or {}, info),
        }
        with self._lock:
            self._worker, self._model = worker, (info, prompter)
            for request in self._requests.values():  # those that the last worker never started
                worker.send(request.job)
            self._set_status("ok")

    def worker_absent(self, detail: str) -> None:
        with self._lock:
            self._worker, self._levels = None, Gauges()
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


def _prompter_for(info: ModelInfo) -> Prompter | MockPrompter:
    if info.folder is None:
        return MockPrompter()
    tokenizer = Tokenizer(Path(info.folder), info.mask_id, info.stop_ids, info.template_options)
    return Prompter(tokenizer, info.vocab_size)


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
