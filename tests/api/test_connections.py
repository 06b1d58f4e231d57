"""Connections that are reused, pipelined or left open, and commands for a worker that is frozen."""

import json
import signal
import socket
from contextlib import ExitStack

from tests.support.server import Server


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


def test_clients_that_never_close_hold_up_no_other(mock):
    with ExitStack() as stack:
        for _ in range(40):
            connection = stack.enter_context(connect(mock))
            connection.sendall(request("stay", "Connection: close"))
            assert "'stay'" in until_closed(connection)
        assert mock.health()["status"] == "ok"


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
