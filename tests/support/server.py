"""Tests and benchmarks start real servers with this one harness."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from engine import SamplingParams
from tests.support.fixtures import ROOT

RUN = [sys.executable, str(ROOT / "run.py")]
GUNICORN = [sys.executable, "-m", "gunicorn"]
# Under --mock-delay, this runs for 2,048 steps.
LONG = {"prompt": "long", "max_tokens": 2048, "ignore_eos": True}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("UNMASK_")} | variables


def plant_modules(folder, *names):
    """Write modules that leave a file behind if they are imported, and return that file's path."""
    trap = folder / "imported"
    for name in names:
        (folder / f"{name}.py").write_text(f"open({str(trap)!r}, 'a').write({name!r})")
    return trap


class Server:
    """A server runs as a process group on a free loopback port, with its output in `log`.

    `root` is the checkout to run, and `command` replaces its `run.py`. With `ready`, this waits
    up to `load_seconds` for the model, and raises RuntimeError with the cause if it fails to load.
    """

    def __init__(
        self, *flags, root=ROOT, command=None, env=None, cwd=None, ready=True, load_seconds=180
    ):
        command = command or [sys.executable, str(Path(root, "run.py").resolve())]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        began = time.perf_counter()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, flags)],
                env=environment(UNMASK_PORT="0", **(env or {})),
                cwd=cwd or root,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.url, port = wait_for(self._address).groups()
            self.port = int(port)
            if ready:
                wait_for(lambda: self.health()["status"] != "loading", load_seconds)
                self.start_seconds = time.perf_counter() - began
                if (health := self.health())["status"] != "ok":
                    raise RuntimeError(health["error"])
        except BaseException:
            self.__exit__()
            raise

    def _address(self):
        assert self.process.poll() is None, self.log
        return re.search(r"listening on (http://\S+:(\d+))", self.log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def family(self):
        master = psutil.Process(self.process.pid)
        return [master, *master.children(recursive=True)]

    def worker(self):
        return psutil.Process(wait_for(lambda: self.health()["worker_pid"]))

    def call(self, method, path, timeout=120, **options):
        return requests.request(method, self.url + path, timeout=timeout, **options)

    def post(self, body, path="/generate", **options):
        return self.call("POST", path, json=body, **options)

    def generate(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, body, path="/generate"):
        with self.post(body | {"stream": True}, path, stream=True) as response:
            assert response.status_code == 200, response.text
            lines = [line for line in response.iter_lines(decode_unicode=True) if line]
        assert lines[-1] == "data: [DONE]"
        return [json.loads(line[6:]) for line in lines[:-1] if not line.startswith(":")]

    def send_only(self, body):
        """Send a request, read nothing, and give the open connection."""
        payload = json.dumps(body).encode()
        head = (
            f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + payload)
        return connection

    def health(self):
        return self.call("GET", "/health").json()

    def status_of(self, request_id):
        return self.call("GET", f"/requests/{request_id}").json().get("status")

    def await_status(self, request_id, status):
        wait_for(lambda: self.status_of(request_id) == status)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)


def has_torch(process):
    return any("libtorch" in area.path for area in process.memory_maps())


def ask(engine, **fields):
    return engine.submit_request(None, SamplingParams(**fields)).result(120)
