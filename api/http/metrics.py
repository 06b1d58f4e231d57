"""Prometheus metrics: the server's own, plus the engine's stats."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from engine import EngineError, Request
from engine.frontend.base import Engine
from engine.frontend.pool import ModelPool

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
# Each maps a key of `_stats` to the metric's name and help text.
_GAUGES = {
    "ready": ("ready", "1 while the model is serving, or would load for a request."),
    "loaded": ("model_loaded", "1 while the model is in memory."),
    "waiting": ("requests_waiting", "Requests that have had no pass yet."),
    "running": ("requests_running", "Requests that have started and not ended."),
    "cache_used": ("cache_used_tokens", "Pages of the K/V cache that requests hold."),
    "cache_tokens": ("cache_capacity_tokens", "The size of the K/V cache."),
    "draft_length": ("speculation_draft_length", "Tokens or steps that a request now drafts."),
    "acceptance": ("speculation_acceptance", "The share of recent drafts that passed."),
    "peak_verifications": ("speculation_peak_verifications", "The most drafts in one pass."),
    "peak_branches": ("speculation_peak_branches", "The most blocks drafted ahead at once."),
}
_COUNTERS = {
    "drafted": ("speculation_drafted", "Tokens or steps that were drafted."),
    "accepted": ("speculation_accepted", "Those of them that passed."),
    "lane_passes": ("scheduler_turns", "Times that a request took part in a pass."),
    "passes": ("forward_passes", "Forward passes of the model."),
    "rows": ("forward_tokens", "Tokens that went through the model."),
    "seconds": ("forward_seconds", "Time spent in forward passes."),
    "restarts": ("worker_restarts", "Workers that died or froze."),
}


class Metrics(Collector):
    """With several models, every metric of a model has its name as the label `model`."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        labels = self._label_names = ["model"] if pool.has_several else []
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        # `labels` validates and locks on every call, which is slow beside a short request.
        self._series = functools.cache(lambda metric, *values: metric.labels(*values))
        self._requests = Counter(
            "unmask_requests",
            "Admitted requests, by how they ended.",
            [*labels, "outcome"],
            registry=registry,
        )
        self._tokens = Counter(
            "unmask_tokens",
            "Tokens of prompts and completions.",
            [*labels, "kind"],
            registry=registry,
        )
        self._responses = Counter(
            "unmask_http_responses", "HTTP responses, by status.", ["status"], registry=registry
        )

        def histogram(name: str, about: str) -> Histogram:
            metric = f"unmask_{name}_seconds"
            return Histogram(metric, about, labels, buckets=_LATENCY_BUCKETS, registry=registry)

        self._queue = histogram("queue", "From admission to the first pass.")
        self._first_text = histogram(
            "time_to_first_text", "From admission until the server has the first token."
        )
        self._latency = histogram(
            "request_latency", "From admission until the response is complete."
        )

    def _labels(self, engine: Engine) -> list[str]:
        return [str(engine.name)] if self._label_names else []

    def observe(self, engine: Engine, request: Request) -> None:
        labels = self._labels(engine)
        outcome = request.outcome
        if isinstance(outcome, EngineError):
            self._series(self._requests, *labels, outcome.code).inc()
        elif outcome:
            self._series(self._requests, *labels, outcome.finish_reason).inc()
            for kind in ("prompt", "completion"):
                self._series(self._tokens, *labels, kind).inc(outcome.usage[f"{kind}_tokens"])
        for histogram, timestamp in (
            (self._queue, request.started_at),
            (self._first_text, request.first_text_at),
            (self._latency, time.monotonic()),
        ):
            if timestamp is not None:
                series = self._series(histogram, *labels) if labels else histogram
                series.observe(timestamp - request.submitted_at)

    def count_response(self, status: int) -> None:
        self._series(self._responses, status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        names = self._label_names
        models = [(self._labels(engine), _stats(engine)) for engine in self._pool.engines]
        for family_type, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, about) in table.items():
                family = family_type(f"unmask_{name}", about, labels=names)
                for labels, stats in models:
                    family.add_metric(labels, stats[key])
                yield family
        batch_size = SummaryMetricFamily("unmask_batch_size", "Requests in a pass.", labels=names)
        for labels, stats in models:
            batch_size.add_metric(labels, int(stats["passes"]), stats["lane_passes"])
        yield batch_size


def _stats(engine: Engine) -> dict[str, float]:
    health = engine.health()
    return engine.stats() | {"ready": health["status"] == "ok", "loaded": health["model_loaded"]}
