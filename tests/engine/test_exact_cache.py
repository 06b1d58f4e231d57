"""Block-causal and causal models: the cache changes no token, and outlives its request."""

import random

import pytest

from engine import LLMEngine
from engine.worker.lanes import caching
from engine.worker.speculation.controller import FixedController
from model.spans import Grid, Span
from tests.support.fixtures import FIXTURES, MASK, variant
from tests.support.models import load_runner
from tests.support.server import ask
from tests.support.worker import Loop, job

KINDS = {
    "sdar": {"architectures": ["SDARForCausalLM"], "mask_token_id": MASK},
    "bd3lm": {"architectures": ["A2DQwen3LMHeadModel"], "mask_token_id": MASK},
    "causal": {},
}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return variant(
        tmp_path_factory.mktemp("x"), "random-qwen3", request.param, **KINDS[request.param]
    )


def plain(runner, job):
    """Greedy, one token a step, with the whole sequence run again for each."""
    family = runner.family
    tokens = list(job.prompt)
    end = len(job.prompt) + job.max_tokens
    size = 1 if family.attention == "causal" else job.block_length
    grid = Grid(size, -len(tokens) % size if family.pads_left else 0)
    while len(tokens) < end:
        if family.attention == "causal":
            tokens.append(runner.run([Span(tokens, 0, [len(tokens) - 1], grid=grid)])[0][0].token)
            continue
        masked = list(range(len(tokens), len(tokens) + size - (len(tokens) + grid.offset) % size))
        tokens += [MASK] * len(masked)
        while masked:
            (predictions,) = runner.run([Span(tokens, 0, masked, grid=grid)])
            at, best = min(
                zip(masked, predictions, strict=True), key=lambda pair: pair[1].odds_against
            )
            tokens[at] = best.token
            masked.remove(at)
    return tokens[len(job.prompt) : end]


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"cache_tokens": 120},
        {"max_batch": 2},
        {"controller": FixedController(3)},
        {"eager": True},
    ],
    ids=lambda setting: str(list(setting)),
)
def test_cached_decoding_equals_plain_decoding(folder, setting, monkeypatch):
    monkeypatch.setattr(caching, "RESERVE_AHEAD", 8)  # so that lanes outgrow their pages
    monkeypatch.setattr(caching, "PREFILL_CHUNK", 16)
    setting = dict(setting)
    rng = random.Random(0)
    runner = load_runner(folder, eager=setting.pop("eager", False))
    opening = [rng.randrange(6, 799) for _ in range(50)]
    jobs = [
        job(
            opening[: rng.randint(1, 50)]
            + [rng.randrange(6, 799) for _ in range(rng.randint(0, 5))],
            max_tokens=24,
            block_length=rng.choice([4, 4, 8]),
            key=key,
            length=40,
            cache=rng.choice(["dual", "dual", "none"]),
        )
        for key in range(10)
    ]
    loop = Loop(runner, jobs[:5], **setting).run()
    for each in jobs[5:]:
        loop.add(each)
    canvases = loop.run().canvases
    reference = load_runner(folder)
    assert [canvases[each.key][:24] for each in jobs] == [plain(reference, each) for each in jobs]
    assert "cache_tokens" in setting or any(loop.cached.values())


def test_a_seeded_reply_is_the_same_cold_warm_and_in_a_batch(folder):
    runner = load_runner(folder)
    jobs = [job(range(10, 33), 16, key=key, length=24, temperature=1.0, seed=3) for key in range(4)]
    loop = Loop(runner, jobs[:1]).run()
    for each in jobs[1:]:
        loop.add(each)
    assert len({tuple(canvas) for canvas in loop.run().canvases.values()}) == 1
    assert loop.cached[0] == 0 < loop.cached[1]


def test_only_whole_common_blocks_are_reused():
    loop = Loop(load_runner(FIXTURES / "random-llada2"), [job(range(10, 40), 8, length=16)]).run()
    loop.add(job([*range(10, 29), 7, 7, 7], key=1, length=16))
    loop.add(job(range(10, 40), 8, 8, key=2, length=16))  # other blocks, so other K/V
    assert loop.run().cached == {0: 0, 1: 16, 2: 0}


def test_a_chats_second_turn_reuses_the_first(tmp_path):
    folder = variant(tmp_path, "random-qwen3", "sdar", **KINDS["sdar"])
    with LLMEngine(folder, device="cpu") as engine:
        chat = [{"role": "user", "content": "Count from 3 to 9."}]
        first = ask(engine, messages=chat, max_tokens=16, ignore_eos=True)
        assert (first.cached_tokens, first.usage["prompt_tokens"]) == (0, 18)
        assert (first.params["block_length"], first.params["threshold"]) == (4, 0.85)
        ask(engine, prompt="another chat comes between", max_tokens=16)
        chat += [{"role": "assistant", "content": "~~~"}, {"role": "user", "content": "More."}]
        assert ask(engine, messages=chat, max_tokens=16).cached_tokens == 16

        opening = list(range(10, 28))
        reply = ask(engine, prompt=opening, max_tokens=16, ignore_eos=True)
        assert ask(engine, prompt=[*opening, *reply.token_ids, 9, 9, 9]).cached_tokens == 32
