"""What the benchmarks share: a server on loopback, a client, and fair timing."""

from __future__ import annotations

import http.client
import json
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

Json = dict[str, Any]

UNMASK = [sys.executable, "-c", "from api.cli import main; main()"]
FLOAT32 = ("--device", "cpu", "--dtype", "float32")


def workload(variant: int = 0) -> Json:
    """The standard request: 128 prompt tokens, 128 generated, blocks of 32, one token a step."""
    prompt = list(range(100 + variant, 228 + variant))
    return {"prompt": prompt, "max_tokens": 128, "block_length": 32, "steps": 128}


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|flags)\s*: (.*)$", info, re.MULTILINE))
    notable = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_tile")
    features = [flag for flag in notable if flag in fields.get("flags", "").split()]
    name = fields.get("model name", platform.processor() or platform.machine())
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return ", ".join([name + family, f"{os.cpu_count()} threads", *features])


def interleaved(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median seconds. The runs take turns, so that a noisy machine slows them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for round_ in range(rounds):
        for name in list(runs)[:: -1 if round_ % 2 else 1]:
            began = time.perf_counter()
            runs[name]()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


class Client:
    """One connection, kept alive."""

    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3600)

    def send(self, method: str, path: str, body: Json | None = None) -> None:
        self.connection.request(method, path, None if body is None else json.dumps(body).encode())

    def receive(self) -> tuple[int, str]:
        response = self.connection.getresponse()
        return response.status, response.read().decode()

    def call(self, method: str, path: str, body: Json | None = None) -> tuple[int, str]:
        self.send(method, path, body)
        return self.receive()

    def post(self, body: Json, path: str = "/generate") -> Json:
        status, text = self.call("POST", path, body)
        if status != 200:
            raise RuntimeError(f"{status}: {text}")
        return json.loads(text)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()


class Server:
    def __init__(self, *flags: object, log_level: str = "warning") -> None:
        command = [*UNMASK, *map(str, flags)]
        began = time.perf_counter()
        self.process = subprocess.Popen(
            [*command, "--port", "0", "--log-level", log_level],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if log_level == "info" else None,
            text=True,
        )
        assert self.process.stdout
        self.port = int(self.process.stdout.readline().rpartition(":")[2])
        while (health := self.health())["status"] == "loading":
            time.sleep(0.02)
        self.start_seconds = time.perf_counter() - began
        if health["status"] != "ok":
            self.__exit__()
            raise RuntimeError(health["error"])

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=60)

    def post(self, body: Json, path: str = "/generate") -> Json:
        with Client(self.port) as client:
            return client.post(body, path)

    def get(self, path: str) -> str:
        with Client(self.port) as client:
            return client.call("GET", path)[1]

    def health(self) -> Json:
        return json.loads(self.get("/health"))

    def metric(self, name: str) -> float:
        return float(self.get("/metrics").split(f"\nunmask_{name} ")[1].split()[0])

    def worker(self) -> psutil.Process:
        """Waits for one: to psutil, no pid means this process."""
        while (pid := self.health()["worker_pid"]) is None:
            time.sleep(0.05)
        return psutil.Process(pid)
