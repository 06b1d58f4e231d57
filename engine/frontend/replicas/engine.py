"""`ReplicatedEngine` sends an engine's calls to its replicas, over a Ray Serve handle."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engine.errors import EngineError, EngineUnavailable, InvalidRequest
from engine.frontend import locks
from engine.frontend.base import Engine
from engine.frontend.replicas import cluster
from engine.frontend.replicas.replica import LOAD_FAILED, Replica
from engine.frontend.replicas.request import RemoteRequest
from engine.frontend.requests.request import Request
from engine.frontend.served import EMPTY_DESCRIPTION
from engine.messages import Counters, Gauges
from engine.params.fields import SamplingParams, ScoreParams
from engine.params.options import EngineOptions

log = logging.getLogger("unmask.engine")

_POLL_SECONDS = 1.0
_REPORT_SECONDS = 5.0
_COUNTERS = (*vars(Counters()), "restarts")
_SUMMED_GAUGES = ("running", "waiting", "cache_used", "cache_tokens")


class ReplicatedEngine(Engine):
    def __init__(
        self,
        options: EngineOptions,
        replicas: int,
        address: str | None,
        name: str,
        model_name: str | None = None,
    ) -> None:
        """`name` is that of the application on Ray Serve."""
        super().__init__(options, replicas, model_name)
        self._replicas = replicas
        self._address = address
        self._name = name
        self._stopping = locks.Event()
        # On Linux a local cluster dies with the thread that started it.
        self._thread = threading.Thread(target=self._run, name="unmask-ray", daemon=True)
        self._handle: Any = None
        self._description: dict[str, Any] = EMPTY_DESCRIPTION
        self._reports: list[dict[str, Any]] = []
        self._counts: dict[tuple[int, str], dict[str, float]] = {}  # includes dead replicas

    def start(self) -> None:
        self._status.begin("starting Ray")
        self._thread.start()

    def stop(self) -> None:
        super().stop()
        self._stopping.set()
        self._thread.join(8 if self._handle else 0)

    def unload(self) -> None:
        problem = "a server with --replicas keeps its model loaded, and cannot unload it"
        raise InvalidRequest(problem, code="unsupported_value")

    def stats(self) -> dict[str, float]:
        with self._status.lock:
            live = [report["stats"] for report in self._reports]
            all_time = self._counts.values()
            stats = {
                key: max((replica[key] for replica in live), default=0) for key in vars(Gauges())
            }
            stats |= {key: sum(replica[key] for replica in live) for key in _SUMMED_GAUGES}
            stats |= {key: sum(replica[key] for replica in all_time) for key in _COUNTERS}
            stats["restarts"] += max(0, len(all_time) - self._replicas)
            return stats

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> list[int]:
        return self._call_replica("tokenize", params, adds_specials)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._call_replica("detokenize", ids)

    def _call_replica(self, method: str, *arguments: Any) -> Any:
        self._status.require_serving()
        try:
            result = self._handle.ask.remote(method, *arguments).result(
                timeout_s=self.options.timeout
            )
        except Exception as error:  # Ray raises many exception types for a lost replica
            raise EngineUnavailable("no replica answered", code="worker_lost") from error
        if isinstance(result, EngineError):
            raise result
        return result

    def _submit(
        self,
        id_: str,
        key: int,
        params: SamplingParams | ScoreParams,
    ) -> Request[Any]:
        request = RemoteRequest(id_, key, self._requests.retire, self._handle, params)
        self._requests.add(request)
        request.send()
        return request

    def _describe(self) -> dict[str, Any]:
        replicas = [
            {"host": report["host"], "pid": report["pid"], "turns": report["stats"]["lane_passes"]}
            | {key: report["health"][key] for key in ("status", "worker_pid")}
            for report in self._reports
        ]
        return self._description | {"worker_pid": None, "replicas": replicas}

    def _run(self) -> None:
        try:
            cluster.connect(self._address)
            atexit.register(self.stop)  # registered after Ray's hook, so it runs first
            self._handle = self._deploy()
        except Exception as error:
            _, found, cause = self._deployment_messages().rpartition(LOAD_FAILED)
            cause = cause.partition("\n")[0] if found else f"Ray: {str(error).strip()[-500:]}"
            log.error("cannot start the replicas: %s", cause)
            self._status.set("failed", cause)
        while not self._stopping.is_set():
            if self._handle:
                self._poll()
            self._requests.expire()
            self._stopping.wait(_POLL_SECONDS)
        self._disconnect()

    def _deploy(self) -> Any:
        import ray
        from ray import serve

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wants_gpu = self.options.device != "cpu" and not self.options.mock
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        deployment = serve.deployment(
            Replica,
            num_replicas=self._replicas,
            ray_actor_options=cluster.replica_resources(nodes, self._replicas, wants_gpu),
            # Serve's default of 5 would cap the batch size. Let the engine's own limit apply first.
            max_ongoing_requests=self.options.request_limit + 16,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=2,
            max_constructor_retry_count=1,
            logging_config=quiet,
        )
        self._status.set("loading", f"loading the model on {self._replicas} replicas")
        serve.start(proxy_location="Disabled", logging_config=quiet)  # Flask is the only ingress
        application = deployment.bind(
            _with_absolute_paths(self.options), log.getEffectiveLevel(), self._given_name
        )
        return serve.run(application, name=self._name, route_prefix=None)

    def _deployment_messages(self) -> str:
        """Read the replicas' errors from Serve's status, since the error it raises lacks them."""
        with suppress(Exception):  # start-up failed before anything was deployed
            import ray
            from ray import serve

            if ray.is_initialized():
                deployments = serve.status().applications[self._name].deployments
                return "\n".join(deployment.message for deployment in deployments.values())
        return ""

    def _poll(self) -> None:
        try:
            results = self._handle.broadcast("report").results(
                timeout_s=_REPORT_SECONDS, return_exceptions=True
            )
        except Exception:  # there is no replica to ask
            results = []
        with self._status.lock:
            self._reports = [result for result in results if isinstance(result, dict)]
            for report in self._reports:
                self._counts[report["pid"], report["host"]] = report["stats"]
            healths = [report["health"] for report in self._reports]
            if serving := next((health for health in healths if health["model_loaded"]), None):
                self._description = {key: serving[key] for key in ("model", *EMPTY_DESCRIPTION)}
                self._status.set("ok")
            else:
                self._status.set(
                    "restarting", healths[0]["error"] if healths else "no replica answers"
                )

    def _disconnect(self) -> None:
        import ray
        from ray import serve

        if self._address and ray.is_initialized():
            with suppress(Exception):  # the cluster is already gone
                serve.delete(self._name)
        ray.shutdown()


def _with_absolute_paths(options: EngineOptions) -> EngineOptions:
    """Make the models' paths absolute, because a replica has another working directory."""

    def absolute(path: str | None) -> str | None:
        return os.path.abspath(path) if path and os.path.exists(path) else path

    paths: dict[str, Any] = {
        name: list(map(absolute, getattr(options, name))) for name in ("lora", "plugin")
    }
    paths |= {
        name: absolute(getattr(options, name)) for name in ("model", "draft", "chat_template")
    }
    return EngineOptions(**vars(options) | paths)
