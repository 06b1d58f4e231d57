"""The benchmarks share the tests' server, and a light HTTP client."""

from __future__ import annotations

import http.client
import json
from pathlib import Path

from api.cli.bench import machine as machine
from benchmarks.timing import Json
from tests.support.server import Server as Server

FLOAT32 = ("--device", "cpu", "--dtype", "float32")


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


class Client:
    """A client keeps one connection alive, and adds less time to a request than `requests`."""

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


def post(server: Server, body: Json, path: str = "/generate") -> Json:
    """Send one request on a connection of its own, so that any thread may call this."""
    with Client(server.port) as client:
        return client.post(body, path)
