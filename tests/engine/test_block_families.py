"""LLaDA2.1, Nemotron, Fast-dLLM v2, SDAR-MoE and guidance, against their authors' code.

Each golden case survives noise of 2e-4 on the logits, and changes when its rule is changed.
"""

import json
import random
import re
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine import InvalidRequest, LLMEngine, SamplingParams
from engine.messages import ScoreJob
from engine.params.fields import Decoding, ScoreParams
from engine.worker.lanes import caching
from engine.worker.lanes.rules import Unmask
from engine.worker.methods.editing import MAX_EDITING_STEPS, Edit
from engine.worker.speculation.controller import FixedController
from engine.worker.speculation.model import SelfProposer
from model.errors import LoadError
from model.spans import Grid, Prediction, Span
from tests.support.fixtures import FIXTURES, MASK, QWEN, RANDOM_LLADA, derived, goldens
from tests.support.interpreter import DEVICE, KERNELS
from tests.support.models import load_runner, pages
from tests.support.server import Server, ask
from tests.support.worker import Loop, decode, job, masked_block, start_up

FAMILIES = ["llada2.1", "nemotron", "fast-dllm", "sdar-moe", "guidance"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: derived(root, name) for name in FAMILIES[:-1]} | {"guidance": RANDOM_LLADA}


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, folders):
    with Server("--model", folders[request.param], "--device", "cpu") as server:
        yield server, goldens(request.param)


def as_job(case, key=0, **changes):
    request = {name: value for name, value in case["request"].items() if name != "ignore_eos"}
    return job(**request | changes, key=key, room=200)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["nemotron", "fast-dllm", "sdar-moe"])
def test_logits_match_the_reference(untried, folders, name, kernels):
    golden = load_file(FIXTURES / f"{name}.safetensors")
    ids = golden["input_ids"][0].tolist()
    spans = [Span(ids, 0, range(len(ids)), grid=Grid(4 if name == "sdar-moe" else 8))]
    if name == "nemotron":  # a causal context, past where the queries grow, and then a block
        context = Span(ids[:32], 0, range(16, 32), pages(32), True, Grid(1))
        spans = [context, Span(ids[32:], 32, range(32, 40), pages(40))]
    device = DEVICE if kernels == "triton" else "cpu"
    runner = load_runner(folders[name], device=device, kernels=kernels)
    logits = torch.cat([runner.logits([span]).cpu() for span in spans])
    torch.testing.assert_close(logits, golden["logits"], atol=1e-4, rtol=0)


def test_tokens_are_the_authors_alone_and_in_a_batch(served, threads):
    server, cases = served
    alone = [server.generate(**case["request"]) for case in cases]
    together = threads.map(lambda case: server.generate(**case["request"]), cases * 2)
    expected = [case["canvas"] for case in cases]
    assert [reply["token_ids"] for reply in (*alone, *together)] == expected * 3


def test_sampled_replies_are_the_same_in_a_batch_and_their_pieces_join(served, threads):
    server, cases = served
    requests = [
        case["request"] | {"temperature": 0.9, "seed": seed, "ignore_eos": False}
        for seed, case in enumerate(cases)
    ]
    streams = threads.map(lambda r: server.stream(r | {"stream_mode": "block_append"}), requests)
    for request, (*appends, final) in zip(requests, list(streams), strict=True):
        assert final["token_ids"] == server.generate(**request)["token_ids"]
        assert [t for event in appends for t in event["token_ids"]] == final["token_ids"]
        assert "".join(event["text"] for event in appends) == final["text"]
        again = server.generate(prompt=request["prompt"], **final["params"])
        assert again["token_ids"] == final["token_ids"]


def test_a_constrained_reply_matches(served):
    server, cases = served
    pattern = r"\[\d{3}(, (apple|moon|\d+)){2,4}\]"
    for seed, case in enumerate(cases):
        request = case["request"] | {"ignore_eos": None, "max_tokens": 32, "steps": None}
        reply = server.generate(**request | {"regex": pattern, "temperature": seed % 2, "seed": 1})
        assert re.fullmatch(pattern, reply["text"])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("how", ["guesses", "eager", "pieces", "a small cache"])
def test_no_way_of_running_changes_the_tokens(folders, name, how, monkeypatch):
    cases = goldens(name)
    options = {}
    runner = load_runner(folders[name], eager=how == "eager")
    if how == "guesses":
        options["controller"] = FixedController(3)
    if how in ("pieces", "a small cache"):
        monkeypatch.setattr(caching, "PREFILL_CHUNK", 5)
        monkeypatch.setattr(caching, "RESERVE_AHEAD", 3)
        options["cache_tokens"] = 130 if how == "a small cache" else 4096
    loop = Loop(runner, [as_job(case, key) for key, case in enumerate(cases * 2)], **options).run()
    for key, case in enumerate(cases * 2):
        assert loop.canvases[key][: len(case["canvas"])] == case["canvas"]


@pytest.mark.parametrize("name", ["llada2.1", "nemotron"])
def test_it_takes_the_authors_number_of_passes(folders, name):
    runner = load_runner(folders[name])
    cases = goldens(name)
    assert [Loop(runner, [as_job(case)]).run().nfe[0] for case in cases] == [
        c["nfe"] for c in cases
    ]


@pytest.mark.parametrize("name", ["llada2.1", "fast-dllm", "sdar-moe"])
def test_the_cache_is_exact(folders, name):
    runner = load_runner(folders[name])
    for case in goldens(name):
        assert decode(runner, as_job(case, cache="none"))[: len(case["canvas"])] == case["canvas"]


@pytest.mark.parametrize(("name", "reused"), [("nemotron", 15), ("fast-dllm", 8)])
def test_a_cached_prompt_still_gives_the_first_token(folders, name, reused):
    loop = Loop(load_runner(folders[name]))
    for key in range(2):
        loop.add(job(range(20, 36), 16, 8, key=key, threshold=0.5))
        loop.run()
    assert loop.canvases[0] == loop.canvases[1] and loop.cached[1] == reused


def test_editing_is_on_for_2_1_and_has_presets(folders):
    def settings(engine, **fields):
        params = ask(engine, prompt="hi", max_tokens=8, block_length=8, **fields).params
        return params["threshold"], params["editing_threshold"]

    with LLMEngine(folders["llada2.1"], device="cpu") as engine:
        assert settings(engine) == settings(engine, open_ended=True) == (0.7, 0.5)
        assert settings(engine, preset="speed") == (0.5, 0.0)
        assert settings(engine, preset="speed", steps=4) == (None, 0.0)
        assert settings(engine, editing_threshold=1) == (0.7, 1)
        with pytest.raises(
            InvalidRequest, match="cfg_scale does not apply to LLaDA2 models, which"
        ):
            settings(engine, cfg_scale=1)
    server_wide = {"default_params": {"threshold": 0.8}}
    with LLMEngine(FIXTURES / "random-llada2", device="cpu", **server_wide) as engine:
        assert (settings(engine), settings(engine, preset="speed")) == ((0.8, None), (0.5, 0.0))


def test_an_edited_block_is_shown_as_it_changes_and_settles_only_at_its_end(folders):
    case = goldens("llada2.1")[2]
    loop = Loop(
        load_runner(folders["llada2.1"]), [as_job(case, report_steps=True, token_details=True)]
    )
    reports = loop.run().reports[0]
    edits = 0
    for before, after in pairwise(reports):
        if before.offset == after.offset:
            assert before.settled == before.offset
            for old, new, detail in zip(before.tokens, after.tokens, after.details, strict=True):
                assert old == new or detail.step == after.nfe
                edits += 0 <= old != new
    assert edits > 5


def test_editing_that_never_agrees_ends():
    rule = Edit(Unmask(Decoding(), 1, 1), 0.5)
    block = rule.open(masked_block(1), 0)
    steps = 0
    while block.wanted:
        block = rule.step(block, {0: Prediction(steps % 2, 0.0)}, steps)
        steps += 1
    assert (steps, block.settled) == (1 + MAX_EDITING_STEPS, 1)


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_guidance_keeps_a_cache_for_each_sequence(cache):
    runner = load_runner(RANDOM_LLADA)
    prompt = list(range(20, 31))
    canvas = prompt + [MASK] * 16
    tables = (pages(27), pages(27, 27))
    for start in (11, 19):
        for step in range(8):
            first, stop = (start, start + 8 if cache == "dual" else 27) if step else (0, 27)
            masked = [at for at in range(start, start + 8) if canvas[at] == MASK]
            own, other = (
                runner.logits([Span(tokens[first:stop], first, masked, table, keep=not step)])
                for tokens, table in zip((canvas, [MASK] * 11 + canvas[11:]), tables, strict=True)
            )
            confidences, tokens = (other + 2.5 * (own - other)).double().softmax(1).max(1)
            canvas[masked[confidences.argmax()]] = tokens[confidences.argmax()].item()
    assert decode(runner, job(prompt, 16, 8, cache=cache, cfg_scale=1.5)) == canvas[11:]


def test_guidance_masks_the_given_text_of_an_infill_and_halves_the_cache():
    with LLMEngine(RANDOM_LLADA, device="cpu", cache_tokens=100) as engine:
        parts = ["apple", {"tokens": 4}, " moon"]
        plain, guided = (ask(engine, parts=parts, cfg_scale=scale) for scale in (0, 4))
        assert plain.fills != guided.fills and guided.text.endswith(" moon")
        with pytest.raises(InvalidRequest, match=r"halved for cfg_scale \(50\)"):
            ask(engine, prompt=[9] * 20, max_tokens=32, cfg_scale=1)
        with pytest.raises(
            InvalidRequest, match="editing_threshold does not apply to LLaDA models"
        ):
            ask(engine, prompt="hi", editing_threshold=0.5)


def test_guidance_applies_to_a_score():
    runner = load_runner(RANDOM_LLADA)
    prompt = [20, 30, 40]
    own, other = (runner.logits([Span([*p, MASK], 0, [3])]) for p in (prompt, [MASK] * 3))
    loop = Loop(runner, [ScoreJob(0, tuple(prompt), ((50,),), (), 1, 0, 32, cfg_scale=0.5)]).run()
    expected = (other + 1.5 * (own - other)).log_softmax(1)[0, 50].item()
    assert loop.scores[0][0].log_likelihood == pytest.approx(expected, abs=1e-4)


def ministral(folder):
    config = json.loads((folder / "config.json").read_text())
    for key in ("model_type", "rope_scaling", "rope_theta"):
        del config[key]
    model = transformers.Ministral3ForCausalLM(transformers.Ministral3Config(**config)).eval()
    weights = load_file(folder / "model.safetensors").items()
    names = {"encoder": "model", "diffusion_head": "lm_head"}
    model.load_state_dict({re.sub(r"^\w+", lambda m: names[m[0]], n): w for n, w in weights})
    return model


def test_nemotron_drafts_for_itself_and_gives_the_tokens_of_plain_decoding(folders, threads):
    theirs = ministral(folders["nemotron"])
    rng = random.Random(0)
    prompts = [[rng.randrange(6, 799) for _ in range(length)] for length in (1, 9, 30, 31)]
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "suppress_tokens": [MASK]}
    expected = [
        theirs.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts
    ]
    with LLMEngine(folders["nemotron"], device="cpu", draft="self", draft_length=7) as engine:
        replies = list(
            threads.map(lambda p: ask(engine, prompt=p, max_tokens=40, ignore_eos=True), prompts)
        )
        assert [reply.token_ids for reply in replies] == expected
        assert all(reply.speculation["drafted"] > 100 for reply in replies)
        with pytest.raises(InvalidRequest, match="which write one token after another"):
            ask(engine, prompt="hi", threshold=0.9)


def test_nemotrons_draft_is_one_bidirectional_pass_over_its_own_cache(folders):
    runner = load_runner(folders["nemotron"])
    drafts = []
    runner.family = runner.family.as_target

    class Watched(SelfProposer):
        def propose(self, requests):
            made = super().propose(requests)
            drafts.append((list(requests[0].tokens), made[0].tokens))
            return made

    decode(
        runner,
        job(range(20, 30), 24, 1),
        proposer=Watched(runner, 8, MASK),
        controller=FixedController(7),
    )
    theirs = ministral(folders["nemotron"])
    for tokens, draft in drafts[:5]:
        ids = torch.tensor([tokens + [MASK] * 7])
        seen = torch.ones(ids.shape[1], ids.shape[1]).tril()
        seen[-8:] = 1
        logits = theirs(ids, attention_mask=seen.log()[None, None]).logits[0, -7:]
        assert draft == logits.index_fill(1, torch.tensor(MASK), -99).argmax(1).tolist()


def test_nemotron_scores_exactly_and_refuses_a_cache_mode(folders):
    ids = list(range(20, 40))
    logprobs = ministral(folders["nemotron"])(torch.tensor([ids])).logits[0].log_softmax(1)
    with LLMEngine(folders["nemotron"], device="cpu") as engine:
        params = ScoreParams(prompt=ids[:15], continuations=[ids[15:]])
        (score,) = engine.submit_request(None, params).result(60).scores
        expected = logprobs[range(14, 19), ids[15:]].sum().item()
        assert score.log_likelihood == pytest.approx(expected, abs=1e-3)
        with pytest.raises(InvalidRequest, match="cache does not apply to Nemotron"):
            engine.submit_request(None, SamplingParams(prompt="hi", cache="none"))


def test_only_a_model_that_denoises_drafts_for_itself():
    with pytest.raises(LoadError, match="--draft self needs a model that also denoises"):
        start_up(QWEN, "self")
