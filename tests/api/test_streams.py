"""Streams and aborts, over HTTP and from Python."""

import pytest

from engine import Append, LLMEngine, Reply, SamplingParams, Snapshot
from tests.support.fixtures import MASK
from tests.support.server import LONG, Server, wait_for

COUNT = {"prompt": "Count from 3 to 20.", "max_tokens": 64, "block_length": 4}


@pytest.fixture(scope="module")
def slow():
    """One request at a time, so that a second one waits."""
    with Server("--mock", "--mock-delay", 0.02, "--max-batch", 1, "--max-queue", 2) as server:
        yield server


def hog(request_id):
    """One block, so it never gives up its place."""
    return LONG | {"block_length": 2048, "request_id": request_id}


def passes_stop(server):
    wait_for(lambda: server.metric("unmask_requests_running") == 0)
    server.generate(prompt="flush")  # the worker has now seen every earlier command
    before = server.metric("unmask_batch_size_sum")
    own = server.generate(prompt="probe")["nfe"]
    return server.metric("unmask_batch_size_sum") - before == own


@pytest.mark.parametrize(
    "body",
    [
        COUNT,
        COUNT | {"stop": [", 12, 13", "never"]},
        COUNT | {"stop": "20 and on"},
        {"prompt": "Say hello in Japanese.", "max_tokens": 64, "block_length": 2},
        {"prompt": "Say hello in English.", "max_tokens": 64, "block_length": 1},
    ],
    ids=str,
)
def test_appends_join_to_the_unstreamed_reply(demo, body):
    whole = demo.generate(**body)
    *appends, final = demo.stream(body | {"stream_mode": "block_append"})
    assert {event["event"] for event in appends} == {"append"} and final["event"] == "final"
    assert {event["id"] for event in appends} == {final["id"]}
    assert "".join(event["text"] for event in appends) == final["text"] == whole["text"]
    assert "\ufffd" not in whole["text"]
    tokens = []
    for event in appends:
        assert (event["token_offset"], event["finished"]) == (len(tokens), event is appends[-1])
        tokens += event["token_ids"]
    assert tokens == final["token_ids"] == whole["token_ids"]


def test_a_stop_string_across_blocks_is_dropped_and_half_of_one_is_released(demo):
    reply = demo.generate(**COUNT, stop=", 6, 7, 8")
    assert (reply["text"], reply["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "3, 4, 5",
        "stop",
        5,
    )
    assert demo.generate(**COUNT, stop="20 and on")["text"].endswith("19, 20")


def test_snapshots_show_masks_turning_into_the_reply(demo):
    *snapshots, final = demo.stream({"prompt": "Tell me a story about a fox."})
    assert {event["event"] for event in snapshots} == {"buffer_snapshot"}
    assert any(
        "<|mdm_mask|>" in event["text"] and MASK in event["token_ids"] for event in snapshots
    )
    for event in snapshots:
        assert event["absolute_start"] == final["usage"]["prompt_tokens"]
        assert event["absolute_end"] == event["absolute_start"] + len(event["token_ids"])
        pairs = zip(event["token_ids"], final["token_ids"], strict=False)
        assert all(shown in (MASK, token) for shown, token in pairs)
    assert snapshots[-1]["finished"] and snapshots[-1]["text"] == final["text"]


@pytest.mark.parametrize(("mode", "kind"), [("denoise", Snapshot), ("block_append", Append)])
def test_a_reader_that_lags_stalls_nothing_and_gets_merged_events(mode, kind):
    with LLMEngine(is_mock=True) as engine:
        params = SamplingParams(**LONG, stream=True, stream_mode=mode)
        request = engine.submit_request("lagging", params)
        reply = request.result(60)  # with no event read yet
        events = list(request)
    assert reply.nfe == 2048
    assert [type(event) for event in events] == [kind, Reply] and events[0].text == reply.text


def test_python_streams_and_cancels():
    with LLMEngine(is_mock=True, mock_delay=0.01) as engine:
        request = engine.submit_request(
            None, SamplingParams(**LONG, stream=True, stream_mode="block_append")
        )
        events = iter(request)
        first = next(events)
        assert request.status == "running"
        request.cancel()
        *rest, reply = events
    assert (reply.finish_reason, request.status) == ("abort", "cancelled")
    assert first.text and "".join(event.text for event in [first, *rest]) == reply.text


def test_delete_aborts_a_running_request(slow, threads):
    pending = threads.submit(slow.generate, **hog("running"))
    slow.await_status("running", "running")
    assert "in use" in slow.post(hog("running")).json()["error"]["message"]
    assert slow.call("DELETE", "/requests/running").json()["status"] == "cancelled"
    assert pending.result()["finish_reason"] == "abort"
    assert passes_stop(slow)
    assert slow.generate(prompt="again", request_id="running")["finish_reason"] == "stop"
    assert slow.call("DELETE", "/requests/running").json()["status"] == "completed"
    assert slow.call("DELETE", "/requests/unknown").status_code == 404


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_a_request_running_or_waiting(slow, stream):
    with slow.send_only(hog("first") | {"stream": stream}):
        slow.await_status("first", "running")
        with slow.send_only(hog("second") | {"stream": stream}):
            slow.await_status("second", "waiting")
        slow.await_status("second", "cancelled")
    slow.await_status("first", "cancelled")
    assert passes_stop(slow)
    assert slow.call("GET", "/requests/second").json()["nfe"] == 0


def test_a_full_queue_gets_429_while_waiting_streams_are_kept_alive(slow):
    with slow.send_only(hog("a")):
        slow.await_status("a", "running")
        with slow.send_only(hog("b")), slow.send_only(hog("c") | {"stream": True}) as waiting:
            wait_for(lambda: slow.metric("unmask_requests_waiting") == 2)
            response = slow.post({"prompt": "one too many"})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
            assert slow.health()["status"] == "ok"
            received = waiting.recv(4096)
            assert b"X-Request-Id: c" in received
            while b": keep-alive\n\n" not in received:
                received += waiting.recv(4096)
            assert b"data:" not in received
    assert passes_stop(slow)


def test_a_timeout_ends_running_and_waiting_requests(threads):
    with Server("--mock", "--mock-delay", 0.02, "--max-batch", 1, "--timeout", 1.5) as server:
        streamed = threads.submit(server.stream, hog("streamed"))
        response = server.post(hog("plain"))
        assert response.status_code == 504 and "--timeout" in response.json()["error"]["message"]
        error = streamed.result()[-1]
        assert (error["event"], error["id"], error["code"]) == ("error", "streamed", "timeout")
        assert passes_stop(server)
