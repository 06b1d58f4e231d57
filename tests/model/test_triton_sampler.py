"""Triton's sampler against torch's: the same measures and distribution, with noise of its own."""

import math
import random
from collections import Counter

import pytest
import torch

from model.backends.base import Row
from model.backends.torch.sampler import TorchSampler
from model.batch import Description, Padding
from model.spans import Sampling, Span
from tests.support.interpreter import DEVICE, needs_triton

pytestmark = needs_triton
BANNED = [1, 3]


def sample(logits, spans, padding=None, banned=BANNED):
    from model.backends.triton.sampler import TritonSampler

    device = torch.device(DEVICE)
    batch = Description(spans, 0, padding, with_sampling=True).on(device)
    out = torch.full((len(logits), 4), 7.0, device=device)
    sampler = TritonSampler(banned, logits.shape[1], device)
    for first in (0, 1):  # in two parts, as a large pass is
        sampler(logits[first : len(logits) if first else 1].to(device), batch, first, out)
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


def test_odds_keep_their_precision_and_a_nan_shows():
    logits = torch.tensor([[30.0, 0], [0, 31.0], [1, math.nan], [math.inf, 0], [2, 2]])
    out = sample(logits, [span(5)], banned=[])
    assert out[:2, 1].tolist() == pytest.approx([math.exp(-30), math.exp(-31)], rel=1e-4, abs=0)
    assert out[2:4, 1].isnan().all() and out[[0, 1, 4], 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("filters", "kept"), [({}, 4), ({"top_k": 3, "top_p": 0.8, "tempered": True}, 2)]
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
