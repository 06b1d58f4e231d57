"""Join a Ray cluster, or start a local one that makes no connections beyond this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from engine.children import PACKAGE_ROOT
from engine.errors import EngineError


@contextmanager
def private_ray(loopback: bool) -> Iterator[None]:
    """Keep Ray from making outside connections. Wrap its first import and any cluster start."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise a late call to Ray would start a cluster of its own.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # otherwise Ray drops similar requests' log lines
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if loopback:  # despite its name, this is Ray's only switch for binding to 127.0.0.1
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even with usage reporting and the dashboard off, Ray's API server queries the cloud metadata
    # addresses to learn where it is running. No setting stops that, and Serve does not need it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def connect(address: str | None) -> None:
    with private_ray(loopback=address is None):
        import ray

        local: dict[str, Any] = (
            {} if address else {"include_dashboard": False, "object_store_memory": 2**28}
        )
        # For any job but a client job, Ray puts the working directory on the import path.
        job = ray.job_config.JobConfig(_client_job=True, _py_driver_sys_path=[str(PACKAGE_ROOT)])
        ray.init(address or "local", job_config=job, logging_level="error", **local)


def replica_resources(
    nodes: list[dict[str, float]], replicas: int, wants_gpu: bool
) -> dict[str, float]:
    """Return one replica's resources: a GPU if there are any, and an equal share of the cores."""
    gpus = sum(node.get("GPU", 0) for node in nodes) if wants_gpu else 0
    if 0 < gpus < replicas:
        raise EngineError(
            f"--replicas {replicas} needs a GPU each, and the cluster has {gpus:g}. "
            "Lower it, or add --device cpu"
        )

    def replicas_that_fit(cores: int) -> float:
        by_cpu = (node.get("CPU", 0) // cores for node in nodes)
        by_gpu = (node.get("GPU", 0) if gpus else replicas for node in nodes)
        return sum(map(min, by_cpu, by_gpu))

    max_cores = int(max(node.get("CPU", 0) for node in nodes))
    # Ray gives a replica as many threads as it reserves cores, and one if it reserves none.
    cores = next(
        (cores for cores in range(max_cores, 0, -1) if replicas_that_fit(cores) >= replicas), 0
    )
    return {"num_cpus": cores, "num_gpus": 1 if gpus > 0 else 0}
