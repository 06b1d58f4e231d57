"""One request's faults and slow work in the parent reach no other request."""

import threading

import psutil
import pytest

from engine import EngineError, InvalidRequest, LLMEngine, SamplingParams
from engine.frontend.requests import details
from engine.frontend.requests.generation import Generation
from engine.text.mock import MockPrompter
from engine.text.transcript import Transcript
from tests.support.server import LONG, wait_for

HELLO = SamplingParams(prompt="hello")
DETAILED = SamplingParams(prompt="hello", json_schema={"const": 1}, token_details=True)


@pytest.fixture(scope="module")
def engine():
    with LLMEngine(is_mock=True, stall_timeout=1) as engine:
        yield engine
        assert engine.stats()["restarts"] == 0 and not engine.has_requests()


@pytest.mark.parametrize(
    ("owner", "name", "fields"),
    [
        (details, "spell", {"token_details": True}),
        (Transcript, "_decode", {"stop": "never"}),
        (Transcript, "next_appends", LONG | {"stream": True, "stream_mode": "block_append"}),
    ],
)
def test_what_one_request_raises_ends_it_alone(engine, monkeypatch, owner, name, fields):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    others = [engine.submit_request(None, HELLO) for _ in range(5)]
    faulty = engine.submit_request("faulty", SamplingParams(**{"prompt": "hi"} | fields))
    others += [engine.submit_request(None, HELLO) for _ in range(5)]
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        list(faulty)
    assert engine.request_status("faulty")["status"] == "failed"
    assert [request.result(60).finish_reason for request in others] == ["stop"] * 10


def test_a_fault_at_admission_is_an_engine_error(engine, monkeypatch):
    monkeypatch.setattr(MockPrompter, "encode", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        engine.submit_request(None, HELLO)


def test_slow_replies_hold_up_no_request_and_no_abort_and_are_no_stall(engine, monkeypatch):
    release = threading.Event()
    names = []

    def slow(request, aborted):
        if request.job.token_details and not aborted:
            names.append(threading.current_thread().name)
            release.wait(60)
        return result(request, aborted)

    result = Generation._result
    monkeypatch.setattr(Generation, "_result", slow)
    aborted, *stuck = (engine.submit_request(None, DETAILED) for _ in range(8))
    try:
        wait_for(lambda: len(names) == 8)
        assert engine.submit_request(None, HELLO).result(30).finish_reason == "stop"
        aborted.cancel()
        assert aborted.status == "cancelled"
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(engine.health()["worker_pid"]).wait(1.5)
    finally:
        release.set()
    assert [request.result(60).text for request in stuck] == ["1"] * 7
    assert set(names) == {"unmask-requests"}


def test_a_waiting_caller_does_its_own_work_and_ctrl_c_there_loses_nothing(monkeypatch):
    def interrupted(*_):
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        return []

    caller = threading.current_thread()
    monkeypatch.setattr(details, "spell", interrupted)
    with LLMEngine(is_mock=True, mock_delay=0.3) as engine:
        request = engine.submit_request(None, DETAILED)
        with pytest.raises(KeyboardInterrupt):
            request.result()
        assert request.result(60).text == "1"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_nobody_reads_stops_at_its_stop_string(engine, stream):
    request = engine.submit_request("idle", SamplingParams(**LONG, stop=" for", stream=stream))
    wait_for(lambda: engine.request_status("idle")["status"] == "completed")
    assert (request.outcome.text, request.outcome.nfe) == ("Mock response", 3)
    assert not engine.has_requests()


def test_a_reference_that_leads_nowhere_is_refused_and_harms_nobody(engine):
    inner = {"$id": "urn:a", "$defs": {"B": {"$ref": "#/$defs/C"}}}
    schema = {"$ref": "#/$defs/A/$defs/B", "$defs": {"A": inner, "C": {"const": 1}}}
    others = [engine.submit_request(None, HELLO) for _ in range(10)]
    with pytest.raises(InvalidRequest, match="no schema within"):
        engine.submit_request(None, SamplingParams(prompt="a", json_schema=schema))
    assert [request.result(60).finish_reason for request in others] == ["stop"] * 10
