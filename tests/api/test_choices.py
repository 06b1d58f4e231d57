"""The choices of one OpenAI request answer to its one id."""

import pytest

from tests.support.server import Server, wait_for

# The mock repeats the prompt, a word a step, so the second choice runs for a minute or more.
QUICK = "hi"
SLOW = "word " * 2000
ONE_A_STEP = {"block_length": 1, "steps": 128}


@pytest.fixture(scope="module")
def slow():
    with Server("--mock", "--mock-delay", 0.03, "--self-speculation", "off") as server:
        yield server


def complete(server, request_id, **fields):
    return server.post({"request_id": request_id, **ONE_A_STEP, **fields}, "/v1/completions")


def reasons(response):
    return [choice["finish_reason"] for choice in response.json()["choices"]]


def test_an_abort_stops_every_choice_and_no_other_request(slow, threads):
    three = threads.submit(complete, slow, "three", prompt=SLOW, n=3)
    other = threads.submit(complete, slow, "three.3", prompt=SLOW)
    for name in ("three.2", "three.3"):
        slow.await_status(name, "running")
    assert slow.call("DELETE", "/requests/three").json()["status"] == "cancelled"
    assert reasons(three.result(20)) == ["length"] * 3
    assert slow.status_of("three.3") == "running"
    slow.call("DELETE", "/requests/three.3")
    assert reasons(other.result(20)) == ["length"]


def test_a_request_is_under_way_until_its_last_choice_ends(slow, threads):
    ended = slow.metric("unmask_requests_total", outcome="stop")
    pair = threads.submit(complete, slow, "pair", prompt=[QUICK, SLOW])
    wait_for(lambda: "request pair: stop" in slow.log)
    assert slow.status_of("pair") == "running"
    assert complete(slow, "pair", prompt=QUICK).json()["error"]["param"] == "request_id"

    assert slow.call("DELETE", "/requests/pair").json()["status"] == "cancelled"
    assert reasons(pair.result(20)) == ["stop", "length"]
    assert slow.metric("unmask_requests_total", outcome="stop") == ended + 1
    assert slow.status_of("pair") == "cancelled"

    assert reasons(complete(slow, "pair", prompt=QUICK)) == ["stop"]  # the id is free again
    assert slow.status_of("pair") == "completed"


def test_a_refused_choice_ends_the_others_and_frees_the_id(slow):
    refused = complete(slow, "refused", prompt=[SLOW, "word " * 100_000])
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    assert slow.status_of("refused") == "cancelled"
    assert reasons(complete(slow, "refused", prompt=QUICK, n=2)) == ["stop"] * 2
    assert slow.status_of("refused") == "completed"
