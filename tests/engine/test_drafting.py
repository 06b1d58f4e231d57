"""Speculative decoding: whatever drafts, the tokens are those of the target alone."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineUnavailable, InvalidRequest, LLMEngine, SamplingParams
from engine.params.options import EngineOptions
from engine.proposers.base import Draft, Proposer
from engine.proposers.ngram import NgramProposer, look_up
from engine.text.tokenizer import Tokenizer
from engine.worker.lanes import caching
from engine.worker.methods import method_of
from engine.worker.speculation.controller import AdaptiveController, FixedController
from engine.worker.speculation.model import DFlashProposer, ModelProposer
from model.checkpoint.locate import BUNDLED
from model.demo import tasks
from model.errors import LoadError
from model.spans import Grid, Span
from tests.support.fixtures import ALL_IDS, DEMO, DFLASH, FIXTURES, MASK, QWEN
from tests.support.models import load_runner, pages
from tests.support.server import wait_for
from tests.support.worker import Loop, decode, job, random_jobs, start_up


@pytest.fixture(scope="module")
def target():
    return load_runner(QWEN, taps=(0, 2))


def dflash_for(target):
    return DFlashProposer(load_runner(DFLASH, target=target), target.cache, MASK)


def model_drafter(folder):
    runner = load_runner(folder)
    mask = None if runner.family.attention == "causal" else MASK
    return ModelProposer(runner, method_of(runner.family, mask), ALL_IDS - {MASK}, steps=3)


class Oracle(Proposer):
    """Knows each reply, and spoils some of it with wrong, impossible and surplus tokens."""

    def __init__(self, texts, rng, spoiled=0.2):
        self.texts = texts
        self.rng = rng
        self.spoiled = spoiled

    def propose(self, requests):
        truths = (self.texts[w.key][len(w.tokens) :][: w.length + 3] for w in requests)
        return [Draft([self.spoil(token) for token in truth]) for truth in truths]

    def spoil(self, token):
        return self.rng.choice([7, 799, -1, 2**31]) if self.rng.random() < self.spoiled else token


class Broken(Proposer):
    def propose(self, requests):
        raise RuntimeError("no drafts today")


KINDS = [
    "ngram",
    "oracle",
    "broken",
    "dflash",
    "random-qwen3",
    "random-llada",
    "random-dream",
    "random-llada2",
]


@pytest.mark.parametrize("kind", KINDS)
def test_no_drafter_batch_or_move_of_the_cache_changes_a_token(target, kind, monkeypatch, caplog):
    monkeypatch.setattr(caching, "RESERVE_AHEAD", 11)  # so that requests often change their pages
    rng = random.Random(kind)
    accepted = 0
    models = {"dflash": lambda: dflash_for(target), "ngram": NgramProposer, "broken": Broken}
    proposer = model_drafter(FIXTURES / kind) if "random" in kind else models.get(kind, Proposer)()
    for controller in (FixedController(1), FixedController(6), AdaptiveController()):
        jobs = random_jobs(rng)
        alone = {each.key: decode(target, each) for each in jobs}
        if kind == "oracle":
            proposer = Oracle({each.key: [*each.prompt, *alone[each.key]] for each in jobs}, rng)
        options = {"cache_tokens": rng.choice([130, 4096]), "token_budget": rng.choice([12, 4096])}
        loop = Loop(target, jobs, controller=controller, proposer=proposer, **options).run()
        assert loop.canvases == alone and not loop.failures
        accepted += sum(each.accepted for rounds in loop.rounds.values() for each in rounds)
    assert ("the drafter failed" in caplog.text) == (kind == "broken")
    assert accepted > 0 or kind not in ("oracle", "random-qwen3")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right_and_keeps_its_cache(
    target, temperature, monkeypatch
):
    monkeypatch.setattr(caching, "RESERVE_AHEAD", 16)
    proposer = model_drafter(QWEN)
    rows = []
    run = proposer.runner.run
    proposer.runner.run = lambda spans: rows.extend(len(s.tokens) for s in spans) or run(spans)
    jobs = [job(range(10 + n, 60), 60, 1, key=n, temperature=temperature, seed=n) for n in range(2)]
    loop = Loop(target, jobs, controller=FixedController(5), proposer=proposer).run()
    rounds = [each for key in (0, 1) for each in loop.rounds[key]]
    # Our proposer never offers the mask, and this harness bans it for the target too.
    assert all(each.accepted == each.drafted for each in rounds) and loop.nfe[0] < 16
    assert sum(rows) < 2 * (50 + 60) * 1.6 and loop.scheduler.gauges.peak_verifications == 2


def test_drafted_samples_follow_the_targets_distribution(target):
    """Of the second token, which is the first that a draft can supply."""
    prompt = [9, 8, 7]
    count = 1500
    temperature = 2.0
    top_k = 3

    def chances(tokens):
        logits = target.logits([Span(tokens, 0, [len(tokens) - 1], grid=Grid(1))])[0].clone()
        logits[MASK] = -torch.inf
        best = logits.topk(top_k)
        return dict(
            zip(best.indices.tolist(), (best.values / temperature).softmax(0).tolist(), strict=True)
        )

    expected = {
        (a, b): p * q for a, p in chances(prompt).items() for b, q in chances([*prompt, a]).items()
    }

    class Likeliest(Proposer):
        def propose(self, requests):
            return [Draft([next(b for a, b in expected if a == w.tokens[-1])]) for w in requests]

    jobs = [
        job(prompt, 3, 1, key=n, seed=n, temperature=temperature, top_k=top_k) for n in range(count)
    ]
    loop = Loop(
        target, jobs, max_batch=64, controller=FixedController(1), proposer=Likeliest()
    ).run()
    seen = Counter(tuple(canvas[:2]) for canvas in loop.canvases.values())
    assert 0.2 < sum(rounds[0].accepted for rounds in loop.rounds.values()) / count < 0.8
    assert seen.keys() == expected.keys()
    # With 8 degrees of freedom, one in a thousand is above 26.1.
    assert sum((seen[pair] - count * p) ** 2 / (count * p) for pair, p in expected.items()) < 26.1


@pytest.mark.parametrize("how", [{}, {"eager": True}])
def test_dflash_gives_the_golden_logits(how):
    golden = load_file(FIXTURES / "random-dflash.safetensors")
    tokens = golden["input_ids"].flatten().tolist()
    target = load_runner(QWEN, taps=(0, 2), **how)
    proposer = dflash_for(target)
    runner = proposer.runner
    last = len(tokens) - 1
    table = pages(193, 7)
    for start in range(0, last, 16):
        stop = min(last, start + 16)
        target.run([Span(tokens[start:stop], start, [start], table[:stop], True, Grid(1))])
    context = Span(tokens[:last], 0, (), table[:last], keep=True)
    proposer._store_context([context], table[:last])
    block = Span([tokens[-1], *[MASK] * 7], last, range(last + 1, last + 8), table[: last + 8])
    torch.testing.assert_close(
        runner.logits([block]), golden["logits"].view(7, -1), atol=2e-4, rtol=0
    )


def test_ngram_copies_after_the_latest_of_the_longest_matches():
    assert look_up([1, 2, 3, 8, 9, 2, 3, 7, 7, 1, 2, 3], 2) == [8, 9]
    assert look_up([3, 8, 3, 9, 5, 3], 2) == [9, 5]
    assert look_up([4, 5, 4], 5) == [5, 4, 5, 4, 5]
    assert look_up([1, 2, 3], 2) == [] == look_up([256, 0, 9, 1], 2)  # whose bytes match unaligned


def test_the_demo_drafts_for_its_twin_on_every_route(drafted, threads):
    rng = random.Random(0)
    batch = [
        SamplingParams(prompt=tasks.draw(rng).prompt, temperature=n % 2, seed=n) for n in range(24)
    ]
    with LLMEngine("demo-causal", device="cpu", max_batch=4, max_queue=2) as engine:
        alone = engine.generate(batch)  # more than its queue holds
    assert [reply.params["seed"] for reply in alone] == list(range(24)) and not alone[0].speculation
    replies = list(threads.map(lambda params: drafted.generate(**vars(params)), batch))
    assert [reply["token_ids"] for reply in replies] == [reply.token_ids for reply in alone]
    assert sum(len(r["full_token_ids"]) for r in replies) > 4 * sum(r["nfe"] for r in replies)
    for reply in replies:
        stats = reply["speculation"]
        assert stats["rounds"] == len(stats["accepted_lengths"]) == reply["nfe"] - 1
        assert stats["drafted"] >= stats["accepted"] == sum(stats["accepted_lengths"])
        assert stats["drafting_s"] > 0 < stats["verifying_s"]

    body = {"messages": [{"role": "user", "content": "Count from 3 to 30."}], "stop": "12"}
    chunks = drafted.stream(body, "/v1/chat/completions")
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == "3, 4, 5, 6, 7, 8, 9, 10, 11, "
    assert drafted.metric("unmask_speculation_draft_length") == 15
    assert 0 < drafted.metric("unmask_speculation_acceptance") <= 1


def test_a_request_shows_its_phase_and_can_be_cancelled(drafted, threads):
    body = {"prompt": "Count from 3 to 30.", "max_tokens": 4000, "ignore_eos": True}
    running = threads.submit(drafted.generate, **body, request_id="phases")
    seen = set()
    wait_for(lambda: seen.add(drafted.status_of("phases")) or {"drafting", "verifying"} <= seen)
    assert drafted.call("DELETE", "/requests/phases").json()["status"] == "cancelled"
    reply = running.result()
    whole = drafted.generate(**body | {"max_tokens": len(reply["token_ids"])})
    assert reply["finish_reason"] == "abort" and reply["token_ids"] == whole["token_ids"]


def run_on(loaded, request):
    loop = Loop(
        loaded.runner,
        [request],
        controller=FixedController(7),
        proposer=loaded.proposer,
        make_lane=loaded.make_lane,
    )
    return loop.run().canvases[0], sum(each.accepted for each in loop.rounds[0])


@pytest.fixture(scope="module")
def counting():
    return job(
        Tokenizer(DEMO).encode_chat([{"role": "user", "content": "Count from 3 to 20."}]), 40, 1
    )


def test_the_shipped_dflash_drafter_really_drafts(counting):
    tokens, accepted = run_on(start_up("demo-causal", "demo-dflash"), counting)
    assert tokens == run_on(start_up("demo-causal", None), counting)[0] and accepted > 24


@pytest.mark.parametrize("padded", ["target", "proposer"])
def test_heads_of_different_widths_work_in_both_directions(tmp_path, counting, padded, caplog):
    wide = shutil.copytree(BUNDLED["demo-causal"], tmp_path / "wide")
    tensors = load_file(wide / "model.safetensors")
    config = json.loads((wide / "config.json").read_text())
    for name in (
        "lm_head.weight",
        "model.embed_tokens.weight",
    ):  # rows that would win if they could
        tensors[name] = torch.cat([tensors[name], 2 * tensors[name][:300]])
    save_file(tensors, wide / "model.safetensors")
    (wide / "config.json").write_text(json.dumps(config | {"vocab_size": 1099}))
    pair = (wide, "demo") if padded == "target" else ("demo-causal", wide)
    loaded = start_up(*pair)
    tokens, accepted = run_on(loaded, counting)
    assert tokens == run_on(start_up("demo-causal", None), counting)[0] and accepted > 24
    run_on(loaded, replace(counting, prompt=(MASK, loaded.info.vocab_size - 1, *counting.prompt)))
    assert "the drafter failed" not in caplog.text


def test_a_pair_that_cannot_work_is_refused_at_start_up(tmp_path):
    swapped = shutil.copytree(DEMO, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(EngineUnavailable, match=r"tokenizers .* differ in 2 ids: \d+ is 'a'"):
        LLMEngine("demo-causal", draft=swapped, device="cpu").__enter__()
    for model, draft, cause in (
        ("demo", "ngram", "needs a left-to-right --model"),
        ("demo-causal", DFLASH, "for a target with 64 channels"),
        (DFLASH, None, "only drafts"),
        ("demo-causal", "./absent", "Check --draft"),
    ):
        with pytest.raises(LoadError, match=cause):
            start_up(model, draft)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sglangs_config_is_read_with_its_defaults(tmp_path, encoding):
    config = {
        "ema_alpha": 0.5,
        "1": {"candidate_steps": [7, 3]},
        "8": {"candidate_steps": [0, 1], "ema_alpha": 1},
    }
    (tmp_path / "c.json").write_text(json.dumps(config), encoding)
    options = EngineOptions(draft="ngram", adaptive_config=tmp_path / "c.json")
    controller = AdaptiveController(EngineOptions(**vars(options)).adaptive_config)
    assert [slot.ema_alpha for slot in controller.slots.values()] == [0.5, 1]
    assert [list(slot.candidate_steps) for slot in controller.slots.values()] == [[3, 7], [0, 1]]


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"1": {"candidate_steps": [1]}, "ema_alfa": 1}', 'unknown key "ema_alfa"'),
        ('{"1": {"candidate_steps": [1, -2]}}', r'"1".candidate_steps\[1\] must be'),
        ('{"1": {"candidate_steps": []}}', '"1".candidate_steps must be'),
        ('{"4": {"update_interval": 0, "candidate_steps": [1]}}', '"4".update_interval'),
        ('{"1": {}}', '"1" has no candidate_steps'),
        ('{"candidate_steps": [1], "1": {}, "01": {}}', "given twice"),
        ('{"ema_alpha": 0.2}', "no slot"),
        ("[1]", "a JSON object"),
        ('{"1": ', "not valid JSON"),
    ],
)
def test_a_bad_config_is_refused_by_key(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InvalidRequest, match=cause):
        EngineOptions(adaptive_config=str(tmp_path / "c.json"))


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "grpc://host"},
        {"draft": "http://a:1"},
        {"draft_length": 3},
        {"draft": "ngram", "draft_length": 65},
    ],
)
def test_bad_drafting_flags_are_refused(options):
    with pytest.raises(InvalidRequest, match="draft"):
        EngineOptions(**options)
