"""Sharing passes: the same tokens, fair turns, and failures that stay with their cause."""

import random

import pytest

from engine.worker.lanes.constrained import ConstrainedLane
from tests.support.worker import Loop, Scripted, constraint, decode, job, random_request


@pytest.mark.parametrize(
    "limits", [{}, {"cache_tokens": 400}, {"max_batch": 3}, {"token_budget": 100}], ids=str
)
def test_tokens_are_the_same_alone_and_in_a_batch(runner, limits):
    rng = random.Random(0)
    jobs = [job(**random_request(rng), key=key) for key in range(14)]
    loop = Loop(runner, **limits)
    for each in jobs:  # they join at different ticks
        loop.add(each)
        for _ in range(rng.randint(0, 2)):
            loop.scheduler.step()
    assert loop.run().canvases == {each.key: decode(runner, each) for each in jobs}


def test_eight_clients_each_get_their_solo_reply(noise, threads):
    def tokens(body):
        return noise.generate(**body, ignore_eos=True)["token_ids"]

    rng = random.Random(1)
    passes, lane_passes = (noise.metric(f"unmask_batch_size_{n}") for n in ("count", "sum"))
    for _ in range(4):
        bodies = [random_request(rng) for _ in range(8)]
        assert list(threads.map(tokens, bodies)) == list(map(tokens, bodies))
    shared = noise.metric("unmask_batch_size_sum") - lane_passes
    assert shared > noise.metric("unmask_batch_size_count") - passes


@pytest.mark.parametrize(
    "limits", [{"max_batch": 2}, {"cache_tokens": 300}, {"token_budget": 4}], ids=str
)
def test_a_short_request_is_not_stuck_behind_long_ones(limits):
    loop = Loop(Scripted(lambda at: (9, at)), [job([7], 128, key=n) for n in range(4)], **limits)
    loop.scheduler.step()
    loop.add(job([7], 4, key=99))
    assert loop.run().finished[0] == 99


@pytest.mark.parametrize(
    "limits", [{"max_batch": 2}, {"cache_tokens": 100}, {"token_budget": 12}], ids=str
)
def test_a_large_request_ends_while_small_ones_keep_coming(limits):
    loop = Loop(Scripted(lambda at: (9, at)), **limits)
    for tick in range(400):
        if tick == 10:
            loop.add(job([7] * 90, 8, key=-1))
        if len(loop.scheduler.waiting) + len(loop.scheduler.running) < 8:
            loop.add(job([7], 4, key=tick))
        loop.scheduler.step()
    assert -1 in loop.finished and len(loop.finished) > 20


class Fragile(Scripted):
    def __init__(self, error, fails):
        super().__init__(lambda at: (9, at))
        self.error = error
        self.fails = fails
        self.failures = 0

    def run(self, spans):
        if self.fails(spans):
            self.failures += 1
            raise self.error
        return super().run(spans)


@pytest.mark.parametrize(
    ("error", "cause"), [(MemoryError(), "out of memory"), (KeyError("x"), "KeyError")]
)
def test_a_failure_stays_with_the_request_that_caused_it(error, cause):
    model = Fragile(error, lambda spans: any(len(span.tokens) > 50 for span in spans))
    loop = Loop(model, [job([7], key=0), job([7] * 60, key=1), job([7], key=2)]).run(failing=[1])
    assert sorted(loop.finished) == [0, 2] and list(loop.failures) == [1]
    assert cause in loop.failures[1]


def test_a_batch_too_large_for_memory_shrinks_and_fails_nobody():
    model = Fragile(MemoryError(), lambda spans: sum(len(span.tokens) for span in spans) > 30)
    loop = Loop(model, [job([7], 16, key=n) for n in range(8)]).run()
    assert len(loop.finished) == 8 and not loop.failures and 0 < model.failures <= 3


def test_torch_running_out_of_memory_is_a_memory_error(runner, monkeypatch):
    monkeypatch.setattr(runner, "forward", lambda spans: runner.cache.layers[0].new_empty(2**50))
    assert "out of memory" in Loop(runner, [job([7])]).run(failing=[0]).failures[0]


@pytest.mark.parametrize(
    "words", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"]
)
def test_cudas_other_words_for_it_are_too(runner, monkeypatch, words):
    def fail(spans):
        raise RuntimeError(words)

    monkeypatch.setattr(runner, "forward", fail)
    assert "shorten the request" in Loop(runner, [job([7])]).run(failing=[0]).failures[0]


def test_passes_grow_again_once_memory_is_back():
    model = Fragile(MemoryError(), lambda spans: not model.failures)
    loop = Loop(model, [job([7], 256, key=n) for n in range(2)], token_budget=1000)
    loop.scheduler.step()
    assert loop.scheduler.token_budget == 257
    assert loop.run().scheduler.token_budget == 1000


@pytest.mark.parametrize("method", ["__init__", "spans", "advance"])
def test_whatever_a_lane_raises_ends_that_request_alone(method, monkeypatch):
    monkeypatch.setattr(ConstrainedLane, method, lambda *_: 1 // 0)
    jobs = [job([7], key=0), job([7], key=1, constraint=constraint("a")), job([7], key=2)]
    loop = Loop(Scripted(lambda at: (9, at)), jobs).run(failing=[1])
    assert loop.finished == [0, 2] and "ZeroDivisionError" in loop.failures[1]


def test_an_aborted_request_gets_no_further_pass():
    model = Scripted(lambda at: (9, at))
    loop = Loop(model, [job([7], key=0), job([8], key=1)], max_batch=1)
    loop.scheduler.step()
    loop.scheduler.remove(0)  # running
    loop.scheduler.remove(1)  # waiting
    loop.run()
    assert len(model.seen) == 1
