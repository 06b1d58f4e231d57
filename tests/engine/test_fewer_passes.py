"""Fewer passes: the lossy rules, lossless self-speculation, and the controller of its depth."""

import random

import pytest
import torch

from engine import SamplingParams, validate_params
from engine.params.fields import Decoding
from engine.worker.lanes.rules import Unmask
from engine.worker.speculation.controller import AdaptiveController, FixedController, Slot
from model.spans import Prediction
from tests.support.fixtures import DEMO, golden_cases
from tests.support.models import sample
from tests.support.server import Server
from tests.support.worker import Loop, Scripted, decode, job, masked_block, random_request


def committed(confidences=None, entropies=None, **rule):
    pairs = zip(
        confidences or [0.5] * len(entropies), entropies or [0] * len(confidences), strict=True
    )
    predictions = {n: Prediction(9, 1 / c - 1, entropy) for n, (c, entropy) in enumerate(pairs)}
    after = Unmask(Decoding(**rule), 4, 4).step(masked_block(len(predictions)), predictions, 0)
    return [at for at, token in enumerate(after.tokens) if token == 9]


def test_factor_commits_the_longest_run_that_is_sure_enough():
    # With factor 1, a run of 1, 2, 3 or 4 needs 0.5, 0.67, 0.75 or 0.8.
    assert committed([0.76, 0.99, 0.7, 0.9], factor=1) == [0, 1, 3]
    assert committed([0.2, 0.3], factor=1) == [1]


def test_entropy_bound_leaves_the_largest_entropy_out_of_the_sum():
    assert committed(entropies=[5.0, 0.04, 3.0, 0.05], entropy_bound=0.1) == [1, 2, 3]
    assert committed(entropies=[5.0, 3.0], entropy_bound=0.1) == [1]
    logits = torch.tensor([[0.0, 1.0, 2.0]])
    expected = torch.distributions.Categorical(logits=logits).entropy().item()
    assert sample(logits, uncertainty="entropy")[0].uncertainty == pytest.approx(expected)


@pytest.mark.parametrize("rule", [{"factor": 1}, {"entropy_bound": 0.1}])
def test_the_rules_save_passes_and_exclude_each_other(demo, rule):
    reply = demo.generate(prompt="Repeat: tea fire shoe fire ring", **rule)
    assert reply["text"] == "tea fire shoe fire ring" and reply["nfe"] <= 3
    assert "not both" in validate_params(SamplingParams(prompt="a", threshold=0.9, **rule))


@pytest.mark.parametrize("depth", [2, 4, 16])
def test_speculation_gives_the_golden_tokens(runner, depth):
    cases = golden_cases("random-llada")
    requests = [{k: v for k, v in case["request"].items() if k != "ignore_eos"} for case in cases]
    jobs = [job(**request, key=key) for key, request in enumerate(requests)]
    loop = Loop(runner, jobs, controller=FixedController(depth - 1)).run()
    assert [loop.canvases[key] for key in range(len(cases))] == [case["canvas"] for case in cases]


def test_the_demo_goldens_hold_at_depth_four_in_fewer_passes():
    with Server("--model", DEMO, "--device", "cpu", "--self-speculation", 4) as server:
        for case in golden_cases("demo-llada"):
            reply = server.generate(**case["request"], ignore_eos=True)
            assert reply["token_ids"] == case["canvas"]
        assert server.generate(prompt="Repeat: tea", ignore_eos=True)["nfe"] < 100
        assert (
            0
            < server.metric("unmask_speculation_accepted_total")
            < server.metric("unmask_speculation_drafted_total")
        )


@pytest.mark.parametrize("seed", range(20))
def test_speculation_changes_no_rule_sample_or_stop(runner, seed):
    rng = random.Random(seed)
    request = random_request(rng) | {"max_nfe": rng.choice([None, 7]), "stop_ids": (449,)}
    request |= rng.choice(
        [{}, {"threshold": None, "factor": 1}, {"threshold": None, "entropy_bound": 2}]
    )
    assert decode(runner, job(**request), controller=FixedController(3)) == decode(
        runner, job(**request)
    )


def test_a_pass_gains_its_depth_and_stops_at_the_blocks_end():
    loop = Loop(Scripted(lambda at: (9, at)), [job([7], 20, 10)], controller=FixedController(3))
    assert loop.run().nfe[0] == 2 * 4  # 1 + 4 + 4 + 1 steps


def test_the_rule_rises_and_falls_where_sglangs_does():
    def after(steps, accepted, **more):
        slot = Slot([1, 3, 5, 7], 1.0, 0, 1, down_hysteresis=-0.25, **more)
        slot.steps = steps
        slot.observe(accepted)
        return slot.steps

    for low, high, rise, fall in ((1, 3, 0.5, 0.25), (3, 5, 2.5, 2.25), (5, 7, 4.5, 4.25)):
        assert (after(low, rise), after(low, rise + 0.01)) == (low, high)
        assert (after(high, fall + 0.01), after(high, fall)) == (high, low)
    assert after(7, 0) == 1 and after(3, 2.9, ceiling_coeff=1.0) == 3


def simulate(controller, batch, chance, cost, rounds=3000):
    """Steps for each request and second, on a machine whose pass takes `cost(spans)`."""
    rng = random.Random(0)
    gained = 0
    seconds = 0
    for _ in range(rounds):
        length = controller.length(batch)
        accepted = [
            next((n for n in range(length) if rng.random() > chance), length) for _ in range(batch)
        ]
        time = cost(batch * (length + 1)) * rng.uniform(0.8, 1.2)
        controller.observe(batch, length, accepted, time)
        gained = gained + 1 + sum(accepted) / batch
        seconds = seconds + time
    return gained / seconds


COSTS = {"cpu": lambda spans: 0.1 + spans, "gpu": lambda spans: max(8, spans) + 0.1 * spans}


@pytest.mark.parametrize("machine", COSTS)
@pytest.mark.parametrize("batch", [1, 4, 16])
@pytest.mark.parametrize("chance", [0.1, 0.6, 0.95])
def test_auto_is_never_much_slower_than_off_and_finds_most_of_the_gain(machine, batch, chance):
    fixed = [simulate(FixedController(n), batch, chance, COSTS[machine]) for n in (0, 1, 3, 5, 7)]
    auto = simulate(AdaptiveController(), batch, chance, COSTS[machine])
    assert auto > 0.96 * fixed[0] and auto > 0.75 * max(fixed)


def test_auto_finds_a_long_draft_that_pays_when_short_ones_do_not():
    def cost(spans):  # a diffusion drafter: a pass for each token, but never more than four
        return 1 + 1.1 * min(4, spans - 1)

    assert simulate(FixedController(3), 1, 0.95, cost) < 1
    assert simulate(AdaptiveController(), 1, 0.95, cost) > 1.4


def test_auto_follows_a_change_of_acceptance():
    controller = AdaptiveController()
    for chance, least in ((0.0, 0.96), (0.95, 3.5), (0.0, 0.93)):
        off = simulate(FixedController(0), 1, chance, COSTS["gpu"])
        assert simulate(controller, 1, chance, COSTS["gpu"]) > least * off
