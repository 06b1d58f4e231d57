"""Logprobs, penalties and the other fields that change logits, against transformers."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper

from engine.proposers.ngram import NgramProposer
from engine.worker.speculation.controller import FixedController
from tests.support.fixtures import END, FIXTURES, MASK, QWEN
from tests.support.models import IDS, load_runner, sample
from tests.support.worker import Loop, decode, job

COUNT = [{"role": "user", "content": "Count from 3 to 9."}]


@pytest.fixture(scope="module")
def theirs():
    return AutoModelForCausalLM.from_pretrained(QWEN, dtype=torch.float32)


@pytest.fixture(scope="module", params=["torch", "auto"])
def ours(request):
    return load_runner(QWEN, banned=(), kernels=request.param)


def generated(theirs, **options):
    options = {"max_new_tokens": 48, "do_sample": False, "eos_token_id": None} | options
    return theirs.generate(torch.tensor([IDS]), **options)[0, len(IDS) :].tolist()


def test_logprobs_are_transformers(ours, theirs):
    asked = job(IDS, 12, 1, top_logprobs=5, token_details=True, temperature=0.7, top_k=9)
    loop = Loop(ours, [asked]).run()
    tokens = loop.canvases[0]
    details = [d for report in loop.reports[0] for d in report.details]
    expected = theirs(torch.tensor([IDS + tokens])).logits[0, len(IDS) - 1 :].log_softmax(-1)
    for token, detail, row in zip(tokens, details, expected.detach(), strict=False):
        assert detail.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [id_ for id_, _ in detail.top_logprobs] == row.topk(5).indices.tolist()
    assert len(details) == 12 and tokens == decode(ours, job(IDS, 12, 1, temperature=0.7, top_k=9))


def test_penalties_and_biases_are_transformers_with_drafts_too(ours, theirs):
    def openais(ids, logits):
        for token, count in Counter(ids[0, len(IDS) :].tolist()).items():
            logits[0, token] -= -0.9 - 0.2 * count
        return logits

    plain = generated(theirs)
    for fields, options in [
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}),
        ({"presence_penalty": -0.9, "frequency_penalty": -0.2}, {"logits_processor": [openais]}),
        ({"logit_bias": {str(plain[0]): -9.0}}, {"sequence_bias": [[[plain[0]], -9.0]]}),
        (
            {"min_tokens": 9, "stop_ids": (plain[2],)},
            {"min_new_tokens": 9, "eos_token_id": plain[2]},
        ),
    ]:
        expected = generated(theirs, **options)
        asked = job(IDS, 48, 1, **fields)
        assert decode(ours, asked) == expected != plain, fields
        drafting = {"controller": FixedController(3), "proposer": NgramProposer()}
        assert decode(ours, asked, **drafting) == expected


def test_min_p_keeps_what_transformers_keeps():
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    kept = MinPLogitsWarper(0.4)(None, logits / 0.8)[0].isfinite().nonzero()[:, 0].tolist()
    drawn = sample(logits.repeat(400, 1), temperature=0.8, min_p=0.4)
    assert {each.token for each in drawn} == set(kept) and 1 < len(kept) < 20


@pytest.mark.parametrize("model", ["random-llada", "random-dream", "random-llada2"])
def test_a_penalty_counts_every_committed_token_wherever_it_is(model):
    runner = load_runner(FIXTURES / model)
    liked = {"logit_bias": {"77": 50.0}}
    assert set(decode(runner, job(IDS, 16, 8, **liked))) == {77}
    tokens = decode(runner, job(IDS, 16, 8, repetition_penalty=100.0, **liked))
    assert tokens.count(77) == 1 and len(set(tokens)) == 16
    ending = {"logit_bias": {str(END): 50.0, str(MASK): 99.0}, "stop_ids": (END,)}
    assert decode(runner, job(IDS, 16, 8, min_tokens=5, **ending)).index(END) == 5


def test_the_openai_routes_give_logprobs_streamed_or_not(demo):
    body = {"messages": COUNT, "logprobs": True, "top_logprobs": 2}
    (choice,) = demo.post(body, "/v1/chat/completions").json()["choices"]
    tokens = choice["logprobs"]["content"]
    assert bytes(b for t in tokens for b in t["bytes"]).decode() == choice["message"]["content"]
    assert all(t["top_logprobs"][0]["logprob"] == t["logprob"] <= 0 for t in tokens)
    chunks = [
        chunk["choices"][0]["logprobs"] for chunk in demo.stream(body, "/v1/chat/completions")
    ]
    streamed = [token["token"] for each in chunks if each for token in each["content"]]
    assert streamed == [token["token"] for token in tokens]
    body = {"prompt": "Count from", "logprobs": 1, "max_tokens": 4}
    (choice,) = demo.post(body, "/v1/completions").json()["choices"]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]


def test_one_pass_of_an_infill_weighs_the_choices_for_each_gap(demo):
    parts = ["3, ", {"tokens": 1}, ", 5, ", {"tokens": 1}, ", 7"]
    body = {"prompt": "Count from 3 to 7.", "parts": parts, "steps": 1, "top_logprobs": 20}
    reply = demo.post(body, "/infill").json()
    gaps = [token for token in reply["tokens"] if token["step"]]
    assert reply["nfe"] == 1 and [gap["top_logprobs"][0]["token"] for gap in gaps] == ["4", "6"]
    assert all(0.9 < sum(math.exp(r["logprob"]) for r in g["top_logprobs"]) < 1.001 for g in gaps)


def test_a_gap_finds_its_own_length(demo):
    body = {"prompt": "Count from 3 to 9.", "parts": ["3, 4, ", {}, ", 8, 9"]}
    assert demo.post(body, "/infill").json()["fills"] == ["5, 6, 7"]


def test_a_prefill_is_continued_and_a_special_token_stops(demo, drafted):
    for server in (demo, drafted):
        begun = [*COUNT, {"role": "assistant", "content": "3, 4, 5"}]
        assert (
            server.generate(messages=begun, continue_final_message=True)["text"] == ", 6, 7, 8, 9"
        )
        body = {"messages": begun, "max_tokens": 99}
        assert server.post(body, "/v1/messages").json()["content"][0]["text"] == ", 6, 7, 8, 9"
        whole = server.generate(messages=COUNT)["token_ids"]
        assert server.generate(messages=COUNT, stop_token_ids=[whole[4]])["token_ids"] == whole[:4]
        stopped = server.generate(messages=COUNT, ignore_eos=True, stop=["<|eot_id|>"])
        assert (stopped["token_ids"], stopped["finish_reason"]) == (whole, "stop")
