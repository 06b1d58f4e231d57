"""The models that one server offers, by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from engine.errors import UnknownModel
from engine.frontend.base import Engine
from engine.frontend.llm_engine import LLMEngine
from engine.frontend.residency import Machine
from engine.params.kinds import TEXT, show
from engine.params.options import EngineOptions


class ModelPool:
    """The first engine is the default. A request can only choose among these."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.default = engines[0]
        self.has_several = len(engines) > 1
        self._by_name = {engine.name: engine for engine in engines}

    @classmethod
    def local(cls, models: Mapping[str | None, EngineOptions], evict_after: float) -> Self:
        machine = Machine(evict_after)
        return cls(
            [
                LLMEngine(name=name, machine=machine, **vars(options))
                for name, options in models.items()
            ]
        )

    def start(self) -> None:
        for engine in self.engines:
            engine.start()

    def stop(self) -> None:
        for engine in self.engines:
            engine.stop()

    def find(self, name: Any) -> Engine:
        """Return the engine that a request's `model` names. With one model, any name does."""
        if not self.has_several or name in (None, ""):
            return self.default
        TEXT.check("model", name)
        # Ollama's clients add this tag to a name that has none.
        engine = self._by_name.get(name) or self._by_name.get(name.removesuffix(":latest"))
        if not engine:
            known = ", ".join(map(str, self._by_name))
            raise UnknownModel(f"model {show(name)} not found. This server has: {known}", "model")
        return engine

    def health(self) -> dict[str, Any]:
        """Return the default model's report and, if there are several, each model's too."""
        report = self.default.health()
        if not self.has_several:
            return report
        models = [engine.health() | engine.residence() for engine in self.engines]
        if report["status"] != "loading" and any(model["status"] == "ok" for model in models):
            report["status"] = "ok"  # one model's failure does not take the server out of service
        return report | {"models": models}

    def has_requests(self) -> bool:
        return any(engine.has_requests() for engine in self.engines)

    def request_status(self, request_id: str) -> dict[str, Any] | None:
        """An id may have been reused on another model, so the latest request that had it counts."""
        known = [engine for engine in self.engines if engine.request_status(request_id)]
        latest = max(known, key=lambda engine: engine.submitted_at(request_id), default=None)
        return latest.request_status(request_id) if latest else None

    def cancel_request(self, request_id: str) -> None:
        for engine in self.engines:
            engine.cancel_request(request_id)
