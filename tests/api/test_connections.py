"""Connections that are pipelined, stalled or many, and commands for a worker that is frozen."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from urllib.error import HTTPError

import pytest

from tests.support.fixtures import ROOT
from tests.support.server import RUN, Server, wait_for
from tests.support.stalls import STALLS, allow_many_files, head, stall

allow_many_files()


def request(prompt, *headers):
    body = json.dumps({"prompt": prompt})
    lines = ["POST /generate HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", body]).encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def until_closed(connection):
    with connection.makefile("rb") as file:
        return file.read().decode()


def test_pipelined_requests_are_answered_in_order(mock):
    with connect(mock) as connection:
        connection.sendall(request("one") + request("two") + request("six", "Connection: close"))
        replies = until_closed(connection).split("HTTP/1.1 200 OK")[1:]
    assert [
        f"'{word}'" in reply for word, reply in zip(("one", "two", "six"), replies, strict=True)
    ] == [True] * 3


def limited(option):
    return ["sh", "-c", f'ulimit {option} && exec "$@"', "sh", *RUN]


def patched(**values):
    """Return the command of a server whose deadlines are those."""
    code = f"from api.http import worker; vars(worker).update({values})"
    return [sys.executable, "-c", f"{code}; from api.cli import main; main()"]


def test_stalled_clients_hold_up_no_other_and_cost_little_memory():
    """No deadline passes meanwhile, so a server that waited for one of them would hang."""
    forever = {f"{name}_SECONDS": 3600 for name in ("HEADER", "BODY", "WRITE", "CLOSE")}
    with Server("--mock", command=patched(**forever)) as server, ExitStack() as stack:
        worker = server.worker()
        for name, sent in STALLS.items():
            for _ in range(30 if "reading" in name else 300):
                stack.enter_context(stall(server.port, sent))
            assert server.generate(prompt=name)["text"] == f"Mock response for: '{name}'"
        before = worker.parent().memory_info().rss
        for _ in range(40):
            stack.enter_context(stall(server.port, head("/generate", 2**22) + b" " * (2**22 - 1)))
        assert server.worker() == worker and worker.parent().num_threads() > 900
        assert worker.parent().memory_info().rss - before < 40 * 2**20
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


def test_each_stall_ends_at_its_deadline_even_if_bytes_trickle():
    soon = {f"{name}_SECONDS": 1 for name in ("HEADER", "BODY", "WRITE", "CLOSE")}
    with Server("--mock", command=patched(**soon)) as server, ExitStack() as stack:
        parent = server.worker().parent()
        sends = [sent for name, sent in STALLS.items() if name != "in reading a stream"]
        clients = [stack.enter_context(stall(server.port, sent)) for sent in sends]

        def are_gone():
            for client in clients:
                with suppress(OSError):
                    client.send(b"x")
            return [each.status for each in parent.net_connections()] == ["LISTEN"]

        wait_for(lambda: len(parent.net_connections()) > 3)
        wait_for(are_gone)
        assert "Traceback" not in server.log


def test_the_slowest_make_room_when_files_run_short():
    with Server("--mock", command=limited("-n 256")) as server, ExitStack() as stack:
        worker = server.worker()
        for _ in range(300):
            stack.enter_context(stall(server.port, STALLS["in its body"][:200]))
        assert server.generate(prompt="a")["finish_reason"] == "stop" and server.worker() == worker


@pytest.mark.parametrize("limit", ["-S -n 256", "-n 256"])
def test_more_requests_than_files_are_all_answered(limit):
    flags = ("--mock", "--mock-delay", 0.01, "--max-queue", 2000)
    with Server(*flags, command=limited(limit)) as server, ExitStack() as stack:
        sent = [request(f"number {n}", "Connection: close") for n in range(400)]
        clients = [stack.enter_context(stall(server.port, each)) for each in sent]
        for n, client in enumerate(clients):
            assert f"'number {n}'" in until_closed(client)
            client.close()


def test_a_client_that_sends_all_of_a_huge_body_first_gets_its_413(mock):
    with pytest.raises(HTTPError) as caught:
        urllib.request.urlopen(f"{mock.url}/generate", b"x" * 10 * 2**20)
    with caught.value as response:
        assert response.status == 413


def test_a_body_that_ends_early_is_not_answered_as_if_whole(mock):
    with stall(mock.port, head("/generate", 99) + b'{"prompt": "a"}') as connection:
        connection.shutdown(socket.SHUT_WR)
        assert "did not arrive whole" in until_closed(connection)


def test_huge_prompts_are_refused_with_little_memory(demo, threads):
    status = f"/proc/{demo.worker().ppid()}/status"

    def peak():
        with open(status) as file:
            return int(file.read().split("VmHWM:")[1].split()[0]) * 1024

    huge = "x" * 4_000_000
    before = peak()
    for error in threads.map(
        lambda asked: demo.post(*asked).json()["error"],
        [
            ({"prompt": huge}, "/generate"),
            ({"prompt": huge}, "/v1/completions"),
            ({"parts": [huge, {}]}, "/infill"),
            ({"prompt": "a", "continuations": [huge]}, "/score"),
            ({"prompt": huge}, "/tokenize"),
        ],
    ):
        assert error["code"] == "context_length_exceeded"
    assert peak() - before < 150e6


def test_the_port_variable_of_a_kubernetes_service_is_passed_over():
    command = ["env", "UNMASK_PORT=tcp://10.0.0.1:8000", sys.executable, "-c"]
    code = "from api.settings import *; print(read_options(ServerOptions).port)"
    done = subprocess.run([*command, code], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "8000\n" and "passed over" in done.stderr


def test_commands_that_overfill_the_pipe_wait_in_order_for_a_frozen_worker(threads):
    with Server("--mock") as server:
        prompts = [f"{n} " + "x" * (3000 if n % 2 else 5) for n in range(30)]
        worker = server.worker()
        worker.send_signal(signal.SIGSTOP)
        replies = [
            threads.submit(server.generate, prompt=prompt, request_id=f"r{n}", max_tokens=32)
            for n, prompt in enumerate(prompts)
        ]
        for n in range(30):  # so the parent took them all, and still answers
            server.await_status(f"r{n}", "waiting")
        worker.send_signal(signal.SIGCONT)
        for n, reply in enumerate(replies):
            assert reply.result(60)["text"].startswith(f"Mock response for: '{n} x")
        assert server.worker().pid == worker.pid
