"""This program runs a Ray cluster of two one-core nodes on loopback, until its stdin closes."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.frontend.replicas.cluster import private_ray


@contextmanager
def two_nodes() -> Iterator[str]:
    command = [sys.executable, "-m", "tests.support.cluster"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=root
    ) as process:
        assert process.stdout
        yield next(line for line in process.stdout if line.startswith("127.0.0.1:")).strip()


if __name__ == "__main__":
    with private_ray(loopback=True):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(
                num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=2**27
            )
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
