"""`LLMEngine.generate` runs many requests, and loses no reply when some of them fail."""

import pickle

import pytest

from engine import EngineUnavailable, InvalidRequest, LLMEngine, RequestTimeout, SamplingParams
from tests.support.server import LONG


def numbered(count, **fields):
    return [SamplingParams(prompt=f"p{n}", **fields) for n in range(count)]


def echoes(replies):
    return [reply and reply.text.split("'")[1] for reply in replies]


def test_a_timeout_names_its_item_and_carries_the_other_replies():
    batch = numbered(5)
    batch.insert(2, SamplingParams(**LONG))
    with LLMEngine(is_mock=True, mock_delay=0.005, timeout=2) as engine:
        with pytest.raises(RequestTimeout, match=r"^batch\[2\]: .*--timeout") as caught:
            engine.generate(batch)
        assert not engine.has_requests()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.index, error.code, list(error.errors)) == (2, "timeout", [2])
    assert echoes(error.replies) == ["p0", "p1", None, "p2", "p3", "p4"]


def test_invalid_items_stop_no_others():
    batch = [SamplingParams(prompt="x", top_p=2), *numbered(40), SamplingParams()]
    with LLMEngine(is_mock=True, max_batch=2, max_queue=1) as engine:
        with pytest.raises(InvalidRequest, match=r"^batch\[0\]: top_p.*1 more of 42") as caught:
            engine.generate(iter(batch))
    error = caught.value
    assert (error.index, error.param, error.errors[41].param) == (0, "top_p", "prompt")
    assert echoes(error.replies) == [None, *(f"p{n}" for n in range(40)), None]


def test_time_spent_behind_other_items_fails_none():
    """Each item takes over half the timeout, so none can afford to wait for another."""
    batch = numbered(3, max_tokens=6, block_length=6, ignore_eos=True)
    with LLMEngine(is_mock=True, mock_delay=0.18, max_batch=1, timeout=2) as engine:
        assert echoes(engine.generate(batch)) == ["p0", "p1", "p2"]


def test_an_engine_that_stops_meanwhile_gives_what_was_finished():
    def batch():
        yield from numbered(10)
        engine.stop()
        yield from numbered(1)

    with LLMEngine(is_mock=True, max_batch=1) as engine:
        with pytest.raises(EngineUnavailable, match="is stopped") as caught:
            engine.generate(batch())
    replies = echoes(caught.value.replies)
    assert replies[:8] == [f"p{n}" for n in range(8)] and replies[10:] == [None]
