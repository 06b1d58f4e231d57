"""This module joins a Ray cluster, or starts one that talks to nothing beyond this machine."""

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
    """Keep Ray from calling out. This must surround its first import and any cluster's start."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call would start a cluster of its own
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it would drop the lines of like requests
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if loopback:  # Ray's one switch for binding to 127.0.0.1, whatever its name says
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even with reporting and the dashboard off, that server asks the clouds' metadata addresses
    # where it is running. No setting stops it, and Serve does not need it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def connect(address: str | None) -> None:
    with private_ray(loopback=address is None):
        import ray

        local: dict[str, Any] = (
            {} if address else {"include_dashboard": False, "object_store_memory": 2**28}
        )
        # Ray puts the working folder on the import path of any other kind of job.
        job = ray.job_config.JobConfig(_client_job=True, _py_driver_sys_path=[str(PACKAGE_ROOT)])
        ray.init(address or "local", job_config=job, logging_level="error", **local)


def share_of(nodes: list[dict[str, float]], replicas: int, wants_gpu: bool) -> dict[str, float]:
    """Give each replica a GPU where there are any, and an equal share of the cores."""
    gpus = sum(node.get("GPU", 0) for node in nodes) if wants_gpu else 0
    if 0 < gpus < replicas:
        raise EngineError(
            f"--replicas {replicas} needs a GPU each, and the cluster has {gpus:g}. "
            "Lower it, or add --device cpu"
        )

    def places(cores: int) -> float:
        fitting = (node.get("CPU", 0) // cores for node in nodes)
        limits = (node.get("GPU", 0) if gpus else replicas for node in nodes)
        return sum(map(min, fitting, limits))

    most = int(max(node.get("CPU", 0) for node in nodes))
    # Ray gives a replica as many threads as it reserves cores, and one if it reserves none.
    cores = next((cores for cores in range(most, 0, -1) if places(cores) >= replicas), 0)
    return {"num_cpus": cores, "num_gpus": int(gpus > 0)}
