"""Our tokens against those of the published code."""

import random

import pytest
import torch
from safetensors.torch import load_file

from model.baseline import Baseline
from model.spans import Span
from tests.support.fixtures import END, END_OF_TURN, FIXTURES, GOLDENS, MASK, RANDOM_LLADA
from tests.support.worker import decode, job


@pytest.mark.parametrize("case", GOLDENS)
def test_a_request_gives_the_published_tokens(case, demo, noise):
    reply = (demo if case["model"] == "demo-llada" else noise).generate(**case["request"])
    canvas = case["canvas"]
    if case["request"].get("ignore_eos"):
        assert reply["token_ids"] == canvas
    else:
        end = next((i for i, token in enumerate(canvas) if token in (END, END_OF_TURN)), None)
        assert reply["token_ids"] == canvas[:end]
        assert reply["text"] == case["text"]
        assert reply["finish_reason"] == ("length" if end is None else "stop")


def test_every_kernel_gives_the_published_tokens(runner):
    for case in GOLDENS:
        if case["model"] == "random-llada":
            request = {k: v for k, v in case["request"].items() if k != "ignore_eos"}
            assert decode(runner, job(**request)) == case["canvas"]


def test_logits_match_the_published_model(runner):
    golden = load_file(FIXTURES / "random-llada.safetensors")
    ids = golden["input_ids"].flatten().tolist()
    logits = runner.logits([Span(ids, 0, wanted=range(len(ids)))])
    torch.testing.assert_close(logits, golden["logits"].view_as(logits), atol=1e-4, rtol=0)


class SlowDecoder(Baseline):
    """The baseline, noting when it picks the mask: there it goes wrong, and is no measure."""

    def forward(self, canvas, span, cache):
        logits = super().forward(canvas, span, cache)
        self.liked_the_mask |= bool((logits.argmax(-1) == MASK).any())
        return logits


@pytest.mark.parametrize("seed", range(60))
def test_random_settings_agree_with_a_plain_decoder(seed, runner):
    rng = random.Random(seed)
    slow = SlowDecoder(RANDOM_LLADA)
    slow.liked_the_mask = True
    while slow.liked_the_mask:
        block = rng.choice([1, 2, 3, 5, 8, 13, 32])
        blocks = rng.randint(1, 3)
        settings = {
            "prompt": [rng.randrange(6, 799) for _ in range(rng.randint(1, 70))],
            "max_tokens": block * blocks,
            "block_length": block,
            "steps": blocks * rng.randint(1, block + 2),
            "cache": rng.choice(["none", "prefix", "dual"]),
            "threshold": rng.choice([None, None, 0.3, 0.8]),
        }
        slow.liked_the_mask = False
        expected, _ = slow.generate(**settings)
    assert decode(runner, job(**settings)) == expected
