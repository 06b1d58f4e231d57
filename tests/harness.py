"""Real servers to test against, and a way to run the worker's loop without a process."""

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

from engine.messages import Failed, Job, Scored, Tick
from engine.worker.controller import FixedController
from engine.worker.history import PrefixCache
from engine.worker.lanes import make_lane
from engine.worker.scheduler import Scheduler
from model.families.family import Family

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
RANDOM_LLADA = FIXTURES / "random-llada"
DEMO = ROOT / "model" / "demo" / "llada"
END, END_OF_TURN, MASK = 1, 4, 5
ALL_IDS = frozenset(range(799))
GOLDENS = json.loads((FIXTURES / "llada.json").read_text())
RUN = [sys.executable, str(ROOT / "run.py")]
GUNICORN = [sys.executable, "-m", "gunicorn"]
# Under --mock-delay, this runs for 2,048 steps.
LONG = {"prompt": "long", "max_tokens": 2048, "ignore_eos": True}


def golden_cases(model):
    return [case for case in GOLDENS if case["model"] == model]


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


class Server:
    def __init__(self, *flags, command=RUN, env=None, cwd=ROOT, ready=True):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, flags)],
                env=environment(UNMASK_PORT="0", **(env or {})),
                cwd=cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.url, port = wait_for(self._address).groups()
            self.port = int(port)
            if ready:
                wait_for(lambda: self.health()["status"] != "loading", 180)
                assert self.health()["status"] == "ok", self.log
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

    def call(self, method, path, **options):
        return requests.request(method, self.url + path, timeout=120, **options)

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
        """A connection on which a request has been sent, and nothing read."""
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


def job(prompt, max_tokens=8, block_length=4, steps=None, key=0, length=None, **more):
    steps_per_block = (steps or max_tokens) * block_length // max_tokens
    return Job(
        key, tuple(prompt), length or max_tokens, max_tokens, block_length, steps_per_block, **more
    )


class Loop:
    """The worker's scheduler in this process, keeping what it reports."""

    def __init__(
        self,
        runner,
        jobs=(),
        cache_tokens=4096,
        max_batch=16,
        token_budget=4096,
        controller=None,
        drafter=None,
    ):
        self.canvases, self.nfe, self.cached, self.failures, self.finished = {}, {}, {}, {}, []
        self.rounds, self.scores = {}, {}
        self.scheduler = Scheduler(
            runner,
            self._receive,
            pool=PrefixCache(cache_tokens, getattr(runner, "copy_slots", None)),
            max_batch=max_batch,
            token_budget=token_budget,
            controller=controller or FixedController(0),
            drafter=drafter,
        )
        for each in jobs:
            self.add(each)

    def add(self, job):
        family = getattr(self.scheduler.runner, "family", Family("scripted", None))
        mask = None if family.attention == "causal" else MASK
        self.scheduler.add(make_lane(job, mask, family, self.scheduler.drafter and ALL_IDS))

    def run(self):
        for _ in range(20_000):
            if self.scheduler.idle:
                assert self.scheduler.pool.used == 0
                return self
            self.scheduler.step()
        raise AssertionError("decoding never ended")

    def _receive(self, report):
        for event in report.events if isinstance(report, Tick) else ():
            if isinstance(event, Failed):
                self.failures[event.key] = event.cause
                continue
            if isinstance(event, Scored):
                self.scores.setdefault(event.key, []).append(event.estimate)
                continue
            self.rounds.setdefault(event.key, []).extend(event.rounds)
            self.canvases.setdefault(event.key, [])[event.offset :] = event.tokens
            self.nfe[event.key], self.cached[event.key] = event.nfe, event.cached_tokens
            if event.finished:
                self.finished.append(event.key)


def decode(runner, job, **options):
    loop = Loop(runner, [job], **options).run()
    assert not loop.failures
    return loop.canvases[job.key]


def load_runner(
    folder,
    dtype="float32",
    device="cpu",
    banned=(MASK,),
    capture=None,
    step_rows=32,
    taps=(),
    **options,
):
    import torch

    from model.checkpoint import Checkpoint
    from model.loader import load_transformer
    from model.plan import make_plan
    from model.runner import DecoderRunner

    checkpoint = Checkpoint(folder)
    plan = make_plan(
        "test",
        checkpoint.architecture,
        checkpoint.is_bfloat16,
        torch.device(device),
        dtype,
        **options,
    )
    runner = DecoderRunner(
        load_transformer(checkpoint, plan),
        4096,
        banned,
        capture=capture,
        step_shapes=step_rows if isinstance(step_rows, dict) else {step_rows: 32},
        taps=taps,
    )
    runner.family = checkpoint.family
    runner.pool.fill_(float("nan"))  # so that reading a slot that was never written shows
    return runner
