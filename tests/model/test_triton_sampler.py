"""Triton's sampler against torch's: the same measures and distribution, with noise of its own."""

import math
import random
from collections import Counter

import pytest
import torch

from model.backends.base import Row
from model.backends.torch.sampler import TorchSampler
from model.batch import CacheShape, Description, Padding
from model.spans import Sampling, Span
from tests.support.interpreter import DEVICE, needs_triton

pytestmark = needs_triton
BANNED = [1, 3]


def sample(logits, spans, padding=None, banned=BANNED, softcap=0.0):
    from model.backends.triton.sampler import TritonSampler

    device = torch.device(DEVICE)
    batch = Description(spans, CacheShape(0), padding, with_sampling=True).on(device)
    out = torch.full((len(logits), 5), 7.0, device=device)
    sampler = TritonSampler(banned, logits.shape[1], device, softcap)
    for first in (0, 1):  # in two parts, as a large pass is
        part = logits[first : len(logits) if first else 1]
        sampler(left := part.to(device), batch, first, out)
        part.copy_(left)
    return out.cpu()


def span(rows, step=0, targets=(), **sampling):
    return Span(
        [0] * rows, 0, range(rows), sampling=Sampling(**sampling), step=step, targets=targets
    )


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 5), (torch.float16, 799), (torch.bfloat16, 4500)]
)
def test_tokens_and_measures_are_torchs(dtype, size):
    rng, _ = random.Random(size), torch.manual_seed(size)
    spans = [
        span(2, targets=[size - 1, 1]),
        span(1, temperature=1e-300, top_p=0.5, uncertainty="margin"),
    ]
    for uncertainty in (None, "entropy", "margin"):
        filters = {"top_k": rng.choice([0, 3, 40]), "top_p": rng.choice([0.0, 0.5, 0.9, 1.0])}
        spans += (
            span(1, uncertainty=uncertainty),
            span(2, tempered=True, uncertainty=uncertainty, **filters),
        )
    rows = [
        Row(s.sampling, at, 0, s.targets[at] if s.targets else None)
        for s in spans
        for at in s.wanted
    ]
    logits = (3 * torch.randn(len(rows), size)).to(dtype)
    logits[0, 1], logits[1, 2], logits[2, 4] = 15, -torch.inf, 20  # the first is banned
    expected = TorchSampler(BANNED, torch.device("cpu"))(logits.clone(), rows)
    torch.testing.assert_close(sample(logits, spans), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 799), (torch.bfloat16, 4500)])
def test_capped_logits_give_torchs_measures_and_are_left_as_probabilities(dtype, size):
    torch.manual_seed(size)
    settings = (
        {"schedule_temperature": 0.4},
        {"schedule_temperature": 0.8, "temperature": 1.0, "top_k": 1},
    )
    spans = [span(3, uncertainty="entropy", **each) for each in settings]
    rows = [Row(s.sampling, at, 0) for s in spans for at in s.wanted]
    logits = (6 * torch.randn(len(rows), size)).to(dtype)
    logits[0, 1] = 40  # which is banned
    expected = TorchSampler(BANNED, torch.device("cpu"), 30.0)(left := logits.clone(), rows)
    torch.testing.assert_close(sample(logits, spans, softcap=30.0), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits, left, atol=1e-5, rtol=torch.finfo(dtype).eps)


def test_a_capped_draw_follows_the_probabilities_while_the_token_stays_the_likeliest():
    logits = torch.tensor([[0.0, 9.0, 0.5, 9.0, -30.0]]).repeat(150, 1)
    out = sample(logits, [span(150, temperature=1.0, schedule_temperature=0.5)], softcap=30.0)
    counts = Counter(out[:, 4].tolist())
    assert set(out[:, 0].tolist()) == {2} and counts.keys() == {0, 2} and 25 < counts[0] < 57


def test_odds_keep_their_precision_and_a_nan_shows():
    logits = torch.tensor([[30.0, 0], [0, 31.0], [1, math.nan], [math.inf, 0], [2, 2]])
    out = sample(logits, [span(5)], banned=[])
    assert out[:2, 1].tolist() == pytest.approx([math.exp(-30), math.exp(-31)], rel=1e-4, abs=0)
    assert out[2:4, 1].isnan().all() and out[[0, 1, 4], 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, 4),
        pytest.param({"top_k": 3, "top_p": 0.8, "tempered": True}, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_samples_follow_the_tempered_distribution(filters, kept):
    logits, draws = torch.tensor([2.0, 9.0, 1.5, 9.0, 1.0, 0.0], dtype=torch.bfloat16), 160
    out = sample(logits.repeat(draws, 1), [span(draws, temperature=0.7, seed=2**62, **filters)])
    candidates, counts = [0, 2, 4, 5][:kept], Counter(out[:, 0].tolist())
    shares = (logits[candidates].float() / 0.7).softmax(0) * draws
    assert set(counts) == set(candidates)
    # With 3 degrees of freedom, one in a thousand is above 16.3.
    assert (
        sum((counts[token] - n) ** 2 / n for token, n in zip(candidates, shares, strict=True))
        < 16.3
    )
    measured = (
        (logits.float() / 0.7).index_fill(0, torch.tensor([4, 5]), -math.inf)
        if filters
        else logits.float()
    )
    torch.testing.assert_close(1 / (1 + out[:, 1]), measured.softmax(0)[out[:, 0].long()])


def test_noise_is_a_function_of_seed_position_and_step_alone():
    def tokens(*spans, padding=None):
        rows = padding.spans * padding.rows if padding else sum(len(s.tokens) for s in spans)
        return sample(torch.zeros(rows, 500), spans, padding)[:, 0].tolist()

    first = tokens(span(4, temperature=1.0))
    assert len(set(first)) > 2
    assert tokens(span(1), span(4, temperature=1.0), padding=Padding(2, 4, 0))[1:] == [
        *first,
        7,
        7,
        7,
    ]
    assert first != tokens(span(4, temperature=1.0, seed=2**32))
    assert first != tokens(span(4, step=1, temperature=1.0))
