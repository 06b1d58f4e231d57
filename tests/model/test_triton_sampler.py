"""Triton's sampler against torch's: the same measures and distribution, with noise of its own."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from model.backends.torch.sampler import TorchSampler
from model.batch import Bucket, CacheShape, Description
from model.sampling import Chunk, Head, chunks_of, read_predictions, whole_chunk
from model.spans import Adjustment, Sampling, Span
from tests.support.interpreter import DEVICE, needs_triton, triton_backend

pytestmark = needs_triton
BANNED = [1, 3]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_with_small_blocks(monkeypatch):
    """A few hundred logits then make several blocks, as a real vocabulary does."""
    monkeypatch.setattr("model.backends.triton.sampler._BLOCK", 256)
    torch.manual_seed(0)


def run(sampler, logits, spans, batch, max_rows=10**6):
    """Return the predictions and any probabilities, chunk by chunk as a runner does."""
    predictions = []
    probabilities = []
    for chunk in chunks_of(spans, max_rows):
        rows = [*range(chunk.first, chunk.stop)]
        rows += [row + chunk.to_unconditional for row in rows if chunk.to_unconditional]
        samples = sampler(logits[rows], batch, chunk)
        table = samples.table.tolist()
        predictions += [each for part in chunk.parts for each in read_predictions(table, part)]
        probabilities += [] if samples.probabilities is None else [samples.probabilities.cpu()]
    return predictions, probabilities and torch.cat(probabilities)


def on_device(logits, spans, bucket=None, **head):
    backend = triton_backend(logits.dtype)
    sampler = backend.sampler(Head(logits.shape[1], **{"banned": BANNED} | head), len(logits))
    batch = Description(spans, CacheShape(0), bucket, with_sampling=True).on(backend.device)
    return sampler, batch


def sample(logits, spans, max_rows=10**6, **head):
    sampler, batch = on_device(logits, spans, **head)
    return run(sampler, logits.to(DEVICE), spans, batch, max_rows)[0]


def assert_same(ours, expected):
    assert [(p.token, p.draw) for p in ours] == [(p.token, p.draw) for p in expected]
    measures = ([p[1:4] for p in each] for each in (ours, expected))
    torch.testing.assert_close(*map(torch.tensor, measures), atol=2e-5, rtol=2e-4)


def assert_as_torch(logits, spans, max_rows=5, **head):
    sampler, batch = on_device(logits, spans, **head)
    ours, probabilities = run(sampler, logits.to(DEVICE), spans, batch, max_rows)
    expected, right = run(TorchSampler(sampler.head, CPU), logits.clone(), spans, None)
    assert_same(ours, expected)
    torch.testing.assert_close(
        probabilities, right, atol=1e-5, rtol=2 * torch.finfo(logits.dtype).eps + 1e-4
    )
    return ours, expected


def span(rows, step=0, targets=(), **sampling):
    return Span(
        [0] * rows, 0, range(rows), sampling=Sampling(**sampling), step=step, targets=targets
    )


def random_logits(spans, size, dtype, scale=3):
    return (scale * torch.randn(sum(len(each.wanted) for each in spans), size)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 5), (torch.float16, 799), (torch.bfloat16, 1100)]
)
def test_tokens_and_measures_are_torchs(dtype, size):
    rng = random.Random(size)
    spans = [
        span(2, targets=[size - 1, 1]),
        span(1, temperature=1e-300, top_p=0.5, uncertainty="margin"),
    ]
    for uncertainty, top_k in ((None, 0), ("entropy", 3), ("margin", 40)):
        filters = {"top_k": top_k, "top_p": rng.choice([0.0, 0.5, 0.9, 1.0])}
        spans.append(span(1, uncertainty=uncertainty))
        spans.append(span(1, tempered=True, uncertainty=uncertainty, **filters))
    spans += [span(1, tempered=True, min_p=0.1), span(1, tempered=True, top_p=0.9, min_p=0.01)]
    logits = random_logits(spans, size, dtype)
    logits[0, 1] = 15
    logits[1, 2] = -torch.inf
    logits[2, 4] = 20  # the first is banned
    assert_as_torch(logits, spans)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_penalties_biases_and_logprobs_are_torchs(softcap):
    how = Adjustment(
        written=(9, 9, 700, 20), draft=(30, 9), prompt=(8, 20), presence=0.3, frequency=0.7,
        repetition=1.3, bias=((4, 6.5), (9, -0.5)), barred=(10, 798), suppressed_rows=2,
    )  # fmt: skip
    only_a_draft = Adjustment((), (30,), (), 2.0, 0.0, 1.0, (), (), 0)
    spans = [
        replace(span(3, uncertainty="entropy"), adjustment=how, top_logprobs=4),
        replace(span(2), adjustment=only_a_draft, top_logprobs=0),
        replace(span(1, tempered=True, top_k=5), adjustment=how),
        replace(span(1), top_logprobs=12),
    ]
    logits = random_logits(spans, 799, torch.float32)
    logits[:, [8, 9, 10, 20, 30, 700, 798]] = 12 + torch.rand(7, 7)  # so that each one matters
    logits[:, 3] = 14  # which is banned
    ours, expected = assert_as_torch(logits, spans, max_rows=2, softcap=softcap)
    assert [len(each.top_logprobs) for each in ours] == [4, 4, 4, 0, 0, 0, 12]
    for own, right in zip(ours, expected, strict=True):
        assert dict(own.top_logprobs) == pytest.approx(dict(right.top_logprobs), abs=1e-4)
        assert list(dict(own.top_logprobs)) == list(dict(right.top_logprobs))


def test_top_logprobs_list_each_of_a_tie_once_and_no_banned_token():
    spans = [replace(span(1), top_logprobs=9)]
    logits = torch.tensor([[2.0, 5, 2, 5, 1, 2]])
    ours, expected = assert_as_torch(logits, spans)
    assert list(dict(ours[0].top_logprobs)) == [0, 2, 5, 4]
    assert dict(ours[0].top_logprobs) == pytest.approx(dict(expected[0].top_logprobs))


def test_guidance_is_torchs_in_chunks_and_in_a_graphs_one_call():
    spans = [span(1), replace(span(3), cfg_scale=1.5), span(3), span(2)]
    logits = random_logits(spans, 300, torch.bfloat16)
    _, expected = assert_as_torch(logits, spans, max_rows=4)
    padded = torch.cat([logits, torch.full((3, 300), torch.nan, dtype=logits.dtype)]).to(DEVICE)
    sampler, batch = on_device(padded, spans, Bucket(16, 12))
    before = padded.clone()
    table = sampler(padded, batch, Chunk(0, 12)).table.tolist()
    assert_same(
        [p for part in whole_chunk(spans).parts for p in read_predictions(table, part)], expected
    )
    assert torch.equal(padded[:9], before[:9])  # a constraint can still read them


@pytest.mark.parametrize(("dtype", "softcap"), [(torch.float32, 0.0), (torch.bfloat16, 30.0)])
def test_a_model_that_conditions_itself_gets_torchs_measures_and_probabilities(dtype, softcap):
    spans = [
        span(2, uncertainty="entropy", schedule_temperature=0.4),
        span(2, uncertainty="entropy", schedule_temperature=0.8, temperature=1.0, top_k=1),
    ]
    spans[0].adjustment = Adjustment((9,), (), (), 0.0, 0.5, 1.0, ((4, 20.0),), (), 0)
    logits = random_logits(spans, 799, dtype, scale=6)
    logits[0, 1] = 40  # which is banned
    assert_as_torch(logits, spans, softcap=softcap, is_self_conditioning=True)


def test_its_draw_follows_the_probabilities_while_the_token_stays_the_likeliest():
    logits = torch.tensor([[0.0, 9.0, 0.5, 9.0, -30.0]]).repeat(60, 1)
    spans = [span(60, temperature=1.0, schedule_temperature=0.5)]
    out = sample(logits, spans, softcap=30.0, is_self_conditioning=True)
    counts = Counter(each.draw for each in out)
    assert {each.token for each in out} == {2} and counts.keys() == {0, 2} and 6 < counts[0] < 27


def test_odds_keep_their_precision_and_a_nan_shows():
    logits = torch.tensor([[30.0, 0], [0, 31.0], [2, 2], *[[1, math.nan], [math.inf, 0]] * 2])
    out = sample(logits, [span(5), span(2, temperature=1.0, top_p=0.5, tempered=True)], banned=[])
    odds = [each.odds_against for each in out]
    assert odds[:2] == pytest.approx([math.exp(-30), math.exp(-31)], rel=1e-4, abs=0)
    assert all(map(math.isnan, odds[3:])) and [each.token for each in out[:3]] == [0, 1, 0]
    assert all(0 <= each.token < 2 for each in out)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, 4),
        pytest.param({"top_k": 3, "top_p": 0.8, "tempered": True}, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_samples_follow_the_tempered_distribution_across_blocks(filters, kept):
    draws = 20_000 if DEVICE == "cuda" else 120
    candidates = [0, 290, 4, 299]
    logits = torch.full([300], -40.0, dtype=torch.bfloat16)
    logits[BANNED + candidates] = torch.tensor([9, 9, 2, 1.5, 1, 0], dtype=torch.bfloat16)
    out = sample(logits.repeat(draws, 1), [span(draws, temperature=0.7, seed=2**62, **filters)])
    counts = Counter(each.token for each in out)
    shares = (logits[candidates[:kept]].float() / 0.7).softmax(0) * draws
    assert set(counts) == set(candidates[:kept])
    # With 3 degrees of freedom, one in a thousand is above 16.3.
    assert sum((counts[t] - n) ** 2 / n for t, n in zip(candidates, shares, strict=False)) < 16.3
    measured = logits.float()
    if filters:
        measured = (measured / 0.7).masked_fill(measured < 1.5, -math.inf)
    confidences = torch.tensor([each.confidence for each in out])
    torch.testing.assert_close(confidences, measured.softmax(0)[[each.token for each in out]])


def test_noise_is_a_function_of_seed_position_and_step_alone():
    def tokens(*spans):
        rows = sum(len(each.tokens) for each in spans)
        return [each.token for each in sample(torch.zeros(rows, 500), spans, max_rows=3)]

    first = tokens(span(4, temperature=1.0))
    assert len(set(first)) > 2
    assert tokens(span(1), span(4, temperature=1.0))[1:] == first
    assert first != tokens(span(4, temperature=1.0, seed=2**32))
    assert first != tokens(span(4, step=1, temperature=1.0))
