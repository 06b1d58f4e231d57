"""`LLMEngine` is the engine on one device: it turns requests into jobs for a supervised worker."""

from __future__ import annotations

import atexit
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from engine.frontend.base import Engine
from engine.frontend.dispatcher import Dispatcher
from engine.frontend.logs import ModelLog
from engine.frontend.requests.admission import check_ids, length_limit, make_job, make_score_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.local import Host, request_log
from engine.frontend.requests.request import Request
from engine.frontend.requests.scoring import Scoring
from engine.frontend.residency import Machine, Residency
from engine.frontend.served import EMPTY_DESCRIPTION, ServedModel
from engine.frontend.supervisor import Supervisor
from engine.frontend.threads import ThreadPool
from engine.messages import ModelInfo
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.options import EngineOptions
from engine.params.resolution import resolve, resolve_score


class LLMEngine(Engine):
    """Runs a model in a supervised worker process. It is thread-safe.

    The other keyword arguments are the fields of `EngineOptions`, which are also the command-line
    flags. Replies give `name` as their model. Engines with the same `machine` make room for each
    other, and only the first of them loads when it starts.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        is_mock: bool = False,
        name: str | None = None,
        machine: Machine | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("mock", is_mock)
        super().__init__(EngineOptions(model=model, **options), name=name)
        self._machine = machine or Machine()
        self._residency = Residency(self.options, self._status, self._requests, self._machine)
        self._dispatcher = Dispatcher(self.options, self._status, self._requests, name)
        self._supervisor: Supervisor | None = None

    def start(self) -> None:
        with self._machine.lock, self._status.lock:
            if self._supervisor:
                return
            self._status.begin("starting the worker")
            is_default = self._residency is self._machine.models[0]
            self._residency.begin(loads_now=is_default)
            self._pool = ThreadPool()
            self._host = Host(
                on_end=self._dispatcher.forget,
                run_in_pool=self._pool.run,
                is_drafting=self._dispatcher.is_drafting,
                log=ModelLog(request_log, self._given_name),
            )
            self._supervisor = Supervisor(
                self.options, self._dispatcher, self._residency, self._machine
            )
            self._supervisor.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        super().stop()
        if supervisor := self._supervisor:
            supervisor.stop()  # kills the worker if it does not exit when asked
            self._pool.close()
        with self._status.lock:
            self._supervisor = None
            self._dispatcher.model = None
        atexit.unregister(self.stop)

    def hold(
        self, keep_alive: float | None = None, is_cancelled: Callable[[], bool] = bool
    ) -> AbstractContextManager[None]:
        return self._residency.hold(keep_alive, is_cancelled)

    def unload(self) -> None:
        self._residency.unload()

    def residence(self) -> dict[str, Any]:
        residency = self._residency
        with self._machine.lock:
            state = residency.state
            detail = residency.detail if state == "loading" else None
            if state == "loaded" and residency.is_leaving:
                state = "draining"
            elif state == "unloaded" and self._status.name != "ok":
                state = self._status.name
            elif state == "unloaded" and residency.waiting:
                state = "queued"
            seconds = residency.idle_seconds_left if state == "loaded" else math.inf
            return {
                "state": state,
                "detail": detail or self._status.cause or None,
                "requests": len(self._requests.unfinished()) + len(residency.waiting),
                "unloads_in": round(seconds, 3) if seconds < math.inf else None,
            }

    def has_requests(self) -> bool:
        return self._residency.is_wanted

    @property
    def model_info(self) -> ModelInfo:
        return self._require_model().info

    def stats(self) -> dict[str, float]:
        stats = self._dispatcher.stats()
        stats["waiting"] += len(self._residency.waiting)
        return stats

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> list[int]:
        model = self._require_model()
        params, _ = resolve(replace(params, open_ended=True), model.defaults, model.info)
        return list(model.prompter.tokenize(params, adds_specials))

    def detokenize(self, ids: Sequence[int]) -> str:
        model = self._require_model()
        check_ids("tokens", ids, model.info)
        return model.prompter.detokenize(ids)

    def _submit(
        self,
        id_: str,
        key: int,
        params: SamplingParams | ScoreParams,
    ) -> Request[Any]:
        model = self._require_model()
        info = model.info
        prompter = model.prompter
        request: Generation | Scoring
        if isinstance(params, ScoreParams):
            params, masking = resolve_score(params, info)
            candidates = prompter.encode_candidates(params)
            score_job = make_score_job(key, params, masking, candidates, info)
            request = Scoring(id_, self._host, score_job, info.name)
        else:
            params, decoding = resolve(params, model.defaults, info)
            limit, _ = length_limit(decoding.cache, info, decoding.sequences)
            prompt = prompter.encode(params, decoding, limit)
            job = make_job(key, params, decoding, prompt, info)
            request = Generation(id_, self._host, job, params, prompt, info)
        self._dispatcher.send(request)
        return request

    def _describe(self) -> dict[str, Any]:
        model = self._dispatcher.model
        worker = self._dispatcher.worker
        description = model.description if model else EMPTY_DESCRIPTION
        return description | {
            "model_loaded": bool(worker) and self._status.name == "ok",
            "worker_pid": worker and worker.pid,
        }

    def _require_model(self) -> ServedModel:
        """The tokenizer outlives the worker, so this loads only a model that was never loaded."""
        if model := self._dispatcher.model:
            return model
        with self.hold(), self._status.lock:
            self._status.require_serving()
            assert self._dispatcher.model
            return self._dispatcher.model
