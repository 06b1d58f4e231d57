"""The decoding rules, and the published code's faults that must be absent."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLMEngine, SamplingParams
from engine.canvas import OPEN
from tests.support.fixtures import END, MASK, RANDOM_LLADA
from tests.support.models import sample
from tests.support.worker import Loop, Scripted, decode, job


def open_counts(model):
    return [len(span.wanted) for span in model.seen]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(3, [8, 5, 2]), (1, [8]), (8, [*range(8, 0, -1)]), (50, [*range(8, 0, -1)])],
)
def test_the_remainder_comes_first_and_a_full_block_gets_no_pass(steps, expected):
    model = Scripted(lambda at: (9, at))
    assert decode(model, job([7], 8, 8, steps)) == [9] * 8
    assert open_counts(model) == expected


def test_flat_logits_still_commit_one_position_a_step():
    model = Scripted(lambda at: (9, 798))
    decode(model, job([7], 4, 4, threshold=0.99))
    assert open_counts(model) == [4, 3, 2, 1]


def test_a_stop_token_counts_only_once_nothing_before_it_is_open():
    tokens = {1: 10, 2: 11, 3: END, 4: END}
    tail_first = Scripted(lambda at: (tokens[at], -at + 9))
    assert decode(tail_first, job([7], 16, 4, stop_ids=(END,))) == [10, 11, END, END]
    head_first = Scripted(lambda at: (tokens[at], at))
    assert decode(head_first, job([7], 16, 4, stop_ids=(END,))) == [10, 11, END, OPEN]


def test_masks_and_stop_tokens_in_the_prompt_are_left_alone():
    model = Scripted(lambda at: (9, at))
    assert decode(model, job([MASK, END, MASK], 4, 2, cache="none", stop_ids=(END,))) == [9] * 4
    assert all(
        span.tokens[:3] == [MASK, END, MASK] and min(span.wanted) >= 3 for span in model.seen
    )


def test_a_suffix_window_bounds_the_canvas():
    model = Scripted(lambda at: (9, at))
    assert decode(model, job([7], 16, 4, steps=4, suffix_window=6)) == [9] * 16
    assert [len(span.tokens) for span in model.seen] == [11, 15, 17, 17]


def test_max_nfe_returns_what_is_settled(demo):
    whole = demo.generate(prompt="Count from 3 to 20.", block_length=8)
    reply = demo.generate(prompt="Count from 3 to 20.", block_length=8, max_nfe=11)
    assert (len(reply["full_token_ids"]), reply["finish_reason"]) == (11, "length")
    assert len(reply["token_ids"]) >= 8 and whole["text"].startswith(reply["text"])


def test_logits_that_are_not_finite_fail_the_request():
    loop = Loop(Scripted(lambda at: (9, math.nan)), [job([7])]).run(failing=[0])
    assert "not finite" in loop.failures[0]


def test_banned_ids_are_never_candidates_but_count_in_the_confidence():
    logits = torch.tensor([[1.0, 9.0, 2.0, 8.0]]).repeat(200, 1)
    greedy = sample(logits, banned=[1, 3])[0]
    assert greedy.token == 2
    assert greedy.confidence == pytest.approx(logits[0].softmax(0)[2].item())
    assert {p.token for p in sample(logits, banned=[1, 3], temperature=5.0)} == {0, 2}


def test_confidences_next_to_one_keep_their_order():
    less_sure, surer = sample(torch.tensor([[30.0, 0.0], [31.0, 0.0]]))
    assert 0 < surer.odds_against < less_sure.odds_against


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [({}, 5), ({"top_k": 2}, 2), ({"top_p": 0.9}, 3), ({"top_p": 0.0}, 1), ({"top_k": 99}, 5)],
)
def test_samples_follow_the_tempered_distribution(sampling, kept):
    logits = torch.tensor([2.0, 1.5, 1.0, 0.0, -1.0])
    draws = 4000
    predictions = sample(logits.repeat(draws, 1), temperature=0.7, seed=1, **sampling)
    counts = Counter(prediction.token for prediction in predictions)
    assert set(counts) == set(range(kept))
    for token, share in enumerate((logits[:kept] / 0.7).softmax(0).tolist()):
        assert counts[token] / draws == pytest.approx(share, abs=0.025)
    untempered = logits.softmax(0)[predictions[0].token].item()
    assert predictions[0].confidence == pytest.approx(untempered)


def test_noise_changes_with_the_seed_and_the_step():
    flat = torch.zeros(20, 50)
    first = sample(flat, temperature=1.0)
    assert first == sample(flat, temperature=1.0)
    assert first != sample(flat, temperature=1.0, seed=2**32)
    assert first != sample(flat, temperature=1.0, step=1)


def test_a_tiny_temperature_is_greedy():
    logits = torch.randn(8, 50, generator=torch.Generator().manual_seed(0))
    assert sample(logits, temperature=1e-300, top_p=0.5) == sample(logits)


@pytest.mark.parametrize("randomness", [{"temperature": 1.0}, {"remasking": "random"}])
def test_the_seed_in_a_reply_repeats_it(noise, randomness):
    request = {"prompt": [9, 8, 7], "max_tokens": 64, "ignore_eos": True} | randomness
    first = noise.generate(**request)
    assert (
        noise.generate(**request, seed=first["params"]["seed"])["token_ids"] == first["token_ids"]
    )
    assert len({tuple(noise.generate(**request, seed=n)["token_ids"]) for n in range(3)}) > 1


def test_a_model_that_likes_the_mask_or_padding_best_still_ends(tmp_path):
    folder = shutil.copytree(RANDOM_LLADA, tmp_path / "padded")
    tensors = load_file(RANDOM_LLADA / "model.safetensors")
    head, embedding = (f"model.transformer.{name}.weight" for name in ("ff_out", "wte"))
    tensors[embedding] = torch.cat([tensors[embedding], tensors[embedding][:1]])
    tensors[head][MASK] = 100 * tensors[head][9]  # this row or its negation beats all others
    tensors[head] = torch.cat([tensors[head], -tensors[head][MASK][None]])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"embedding_size": 800}
    (folder / "config.json").write_text(json.dumps(config))
    with LLMEngine(folder, device="cpu") as engine:
        params = SamplingParams(prompt="hi", max_tokens=32, ignore_eos=True, threshold=0.5)
        ids = engine.submit_request(None, params).result().token_ids
    assert len(ids) == 32 and not {MASK, 799} & set(ids)


def test_a_temperature_of_minus_zero_is_zero(noise):
    reply = noise.generate(prompt=[9], max_tokens=32, temperature=-0.0)
    assert str(reply["params"]["temperature"]) == "0.0"
