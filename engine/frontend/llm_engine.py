"""`LLMEngine` is the engine on one device: it turns requests into jobs for a supervised worker."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.frontend.base import Engine
from engine.frontend.dispatcher import Dispatcher
from engine.frontend.requests.admission import check_ids, make_job, make_score_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.local import Host
from engine.frontend.requests.request import Request
from engine.frontend.requests.scoring import Scoring
from engine.frontend.served import EMPTY_DESCRIPTION, ServedModel
from engine.frontend.supervisor import Supervisor
from engine.frontend.threads import ThreadPool
from engine.messages import ModelInfo
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.options import EngineOptions
from engine.params.resolution import resolve, resolve_score


class LLMEngine(Engine):
    """Runs a model in a supervised worker process. It is thread-safe.

    The keyword arguments are the fields of `EngineOptions`, which are also the command-line flags.
    """

    def __init__(self, model: str | None = None, *, is_mock: bool = False, **options: Any) -> None:
        options.setdefault("mock", is_mock)
        super().__init__(EngineOptions(model=model, **options))
        self._dispatcher = Dispatcher(self.options, self._status, self._requests)
        self._supervisor: Supervisor | None = None

    def start(self) -> None:
        with self._status.lock:
            if self._supervisor:
                return
            self._status.begin("starting the worker")
            self._pool = ThreadPool()
            self._host = Host(
                on_end=self._dispatcher.forget,
                run_in_pool=self._pool.run,
                is_drafting=self._dispatcher.is_drafting,
            )
            self._supervisor = Supervisor(self.options, self._dispatcher)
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

    @property
    def model_info(self) -> ModelInfo:
        return self._require_model().info

    def stats(self) -> dict[str, float]:
        return self._dispatcher.stats()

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
            prompt = prompter.encode(params, decoding)
            job = make_job(key, params, decoding, prompt, info)
            request = Generation(id_, self._host, job, params, prompt, info)
        self._dispatcher.send(request)
        return request

    def _describe(self) -> dict[str, Any]:
        model = self._dispatcher.model
        worker = self._dispatcher.worker
        description = model.description if model else EMPTY_DESCRIPTION
        return description | {"worker_pid": worker and worker.pid}

    def _require_model(self) -> ServedModel:
        with self._status.lock:
            self._status.require_serving()
            assert self._dispatcher.model
            return self._dispatcher.model
