"""The likelihood of given text, and lm-evaluation-harness on top of it."""

import importlib.util
import json
import random
import statistics
import subprocess
import sys
from itertools import permutations

import pytest
import torch

from engine.messages import ScoreJob
from model.demo import tasks
from model.spans import Grid, Span
from tests.support.fixtures import FIXTURES, MASK, ROOT
from tests.support.models import load_runner
from tests.support.server import environment
from tests.support.worker import Loop

PROMPT = (9, 8, 7)


def estimate(runner, answer, samples=128, seed=0):
    loop = Loop(runner, [ScoreJob(0, PROMPT, (tuple(answer),), (), samples, seed, 4)]).run()
    return loop.scores[0][0]


def over_all_orders(runner, tokens, positions, grid=None):
    """The bound's other form: the chain rule, averaged over the orders of unmasking."""
    totals = []
    for order in permutations(positions):
        total = 0
        for done, at in enumerate(order):
            canvas = [MASK if n in order[done:] else token for n, token in enumerate(tokens)]
            logits = runner.logits([Span(canvas, 0, [at - runner.family.shifted], grid=grid)])
            total += logits[0].log_softmax(0)[tokens[at]].item()
        totals.append(total)
    return statistics.mean(totals)


@pytest.mark.parametrize("model", ["random-llada", "random-dream"])
def test_it_agrees_with_exact_enumeration(model):
    runner = load_runner(FIXTURES / model)
    answer = [20, 300, 41, 555]
    exact = over_all_orders(runner, [*PROMPT, *answer], range(3, 7))
    assert estimate(runner, answer)[:2] == (pytest.approx(exact, abs=1e-3), 0)
    draws = [estimate(runner, answer, samples=6, seed=seed) for seed in range(150)]
    values = [each.log_likelihood for each in draws]
    spread = statistics.stdev(values)
    assert abs(statistics.mean(values) - exact) < 4 * spread / 150**0.5
    assert 0.7 * spread < statistics.mean(each.standard_error for each in draws) < 3 * spread
    assert estimate(runner, answer, samples=1).standard_error is None


def test_a_block_causal_model_has_a_term_for_each_block():
    runner = load_runner(FIXTURES / "random-llada2")
    tokens = [*PROMPT, 20, 300, 41]
    blocks = ((tokens[:4], [3]), (tokens, [4, 5]))
    exact = sum(over_all_orders(runner, *block, grid=Grid(4)) for block in blocks)
    assert estimate(runner, tokens[3:]).log_likelihood == pytest.approx(exact, abs=1e-3)


def test_a_causal_models_score_is_that_of_transformers():
    from transformers import Qwen3ForCausalLM

    folder = FIXTURES / "random-qwen3"
    answer = [20, 300, 41, 555]
    model = Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loss = model(
        torch.tensor([[*PROMPT, *answer]]), labels=torch.tensor([[-100] * 3 + answer])
    ).loss
    assert estimate(load_runner(folder), answer) == (
        pytest.approx(-4 * loss.item(), abs=1e-3),
        0,
        False,
    )


def test_the_right_answer_ranks_first(demo, drafted, threads):
    rng = random.Random(0)
    pairs = [tasks.reverse(rng) for _ in range(10)]

    def scores(server, prompt, answer):
        wrong = " ".join(reversed(answer.split()))
        body = {"prompt": prompt, "continuations": [answer, wrong], "samples": 16, "seed": 1}
        return server.post(body, "/score").json()["scores"]

    for server in (demo, drafted):
        together = [threads.submit(scores, server, *pair) for pair in pairs]
        for right, wrong in (future.result() for future in together):
            assert right["log_likelihood"] > wrong["log_likelihood"] and not wrong["is_greedy"]
        assert together[0].result()[0]["is_greedy"]
        alone = scores(server, *pairs[0])[1]["log_likelihood"]
        assert alone == pytest.approx(together[0].result()[1]["log_likelihood"], abs=1e-3)


def test_a_raw_prompts_last_space_goes_with_the_continuation(demo):
    def score(prompt, continuation):
        body = {"prompt": prompt, "raw": True, "continuations": [continuation]}
        return demo.post(body, "/score").json()["scores"]

    assert score("tea fire ", "shoe") == score("tea fire", " shoe")


def test_scoring_can_be_aborted(demo, threads):
    body = {
        "prompt": "a",
        "continuations": ["tea " * 200] * 50,
        "samples": 4096,
        "request_id": "long",
    }
    running = threads.submit(demo.post, body, "/score")
    demo.await_status("long", "running")
    assert demo.generate(prompt="Repeat: tea")["text"] == "tea"
    demo.call("DELETE", "/requests/long")
    assert running.result().json()["finish_reason"] == "abort"


@pytest.mark.parametrize(
    "body, field",
    [
        ({"prompt": "a"}, "continuations"),
        ({"prompt": "a", "continuations": "b"}, "continuations"),
        ({"prompt": "a", "continuations": [""]}, "continuations"),
        ({"prompt": "a", "continuations": ["b " * 4096]}, "continuations"),
        ({"prompt": "a", "continuations": [[10**6]]}, "continuations"),
        ({"prompt": "a", "continuations": ["b"], "samples": 0}, "samples"),
        ({"continuations": ["b"]}, "prompt"),
    ],
)
def test_bad_requests_name_their_field(mock, body, field):
    response = mock.post(body, "/score")
    assert response.status_code == 400 and response.json()["error"]["param"] == field


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs the eval extra")
def test_lm_eval_scores_and_generates_through_the_server(demo, tmp_path):
    rng = random.Random(0)
    pairs = [tasks.reverse(rng) for _ in range(4)]
    rows = [{"q": q, "a": a, "choices": [" ".join(a.split()[::-1]), a]} for q, a in pairs]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kinds = {
        "multiple_choice": {
            "doc_to_choice": "choices",
            "doc_to_target": 1,
            "metric_list": [{"metric": "acc"}],
        },
        "generate_until": {
            "generation_kwargs": {"until": ["\n"]},
            "metric_list": [{"metric": "exact_match"}],
        },
        "loglikelihood_rolling": {"metric_list": [{"metric": "bits_per_byte"}]},
    }
    for kind, own in kinds.items():
        task = {
            "task": kind, "output_type": kind, "dataset_path": "json", "test_split": "train",
            "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")},
            "doc_to_text": "q", "doc_to_target": "a", "target_delimiter": "",
        }  # fmt: skip
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | own))
    flags = [
        "--model",
        "unmask",
        "--model_args",
        f"base_url={demo.url},samples=8",
        "--apply_chat_template",
    ]
    flags += [
        "--tasks",
        *(str(tmp_path / f"{kind}.yaml") for kind in kinds),
        "--output_path",
        tmp_path / "out",
    ]
    offline = environment(HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    subprocess.run(
        [sys.executable, "-m", "api.lm_eval_model", *flags], cwd=ROOT, env=offline, check=True
    )
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]
    assert (
        results["multiple_choice"]["acc,none"] == results["generate_until"]["exact_match,none"] == 1
    )
    assert results["loglikelihood_rolling"]["bits_per_byte,none"] > 0
    config = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["config"]
    assert config["served"]["model"] == "demo" and config["decoding"]["block_length"] == 32


def test_lm_evals_repeats_differ_and_its_settings_are_honoured(demo, noise):
    instance = pytest.importorskip("lm_eval.api.instance").Instance
    from api.lm_eval_model import UnmaskLM

    def generate(server, context, repeats=1, **settings):
        request = instance("generate_until", {}, (context, settings), 0)
        return UnmaskLM(server.url).generate_until([request] * repeats)

    samples = generate(noise, "a", 6, do_sample=True, temperature=1.0, max_new_tokens=8)
    assert len(set(samples)) == 6
    assert generate(noise, "a", 6, do_sample=True, max_gen_toks=8) == samples
    with pytest.raises(RuntimeError, match="typical_p"):
        generate(noise, "a", typical_p=0.5)

    model = UnmaskLM(demo.url, samples=8)
    chat = [{"role": "user", "content": "Count from 3 to 7."}]
    context = model.apply_chat_template([*chat, {"role": "assistant", "content": "3, 4,"}], False)
    assert generate(demo, context, max_new_tokens=32)[0].strip() == "5, 6, 7"
    options = [instance("loglikelihood", {}, (context, each), 0) for each in (" 5, 6", " 3, 4")]
    right, wrong = model.loglikelihood(options)
    assert right[0] > wrong[0]
