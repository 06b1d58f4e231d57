"""However the wanted rows of a pass are cut into chunks, each is sampled once, and alike."""

import random

import pytest

from model.sampling import chunks_of
from model.spans import Adjustment, Sampling, Span
from tests.support.fixtures import RANDOM_LLADA
from tests.support.models import load_runner


def random_spans(rng):
    spans = []
    for _ in range(rng.randint(1, 6)):
        count = rng.randint(1, 9)
        tokens = [rng.randrange(799) for _ in range(count + 1)]
        span = Span(tokens, 0, range(1, count + 1), sampling=Sampling(rng.choice([0, 1.0]), seed=3))
        span.top_logprobs = rng.choice([None, None, 0, 3])
        if rng.random() < 0.3:
            span.adjustment = Adjustment((7,), tuple(tokens[1:]), (), 1.0, 1.0, 1.2, (), (8,), 2)
        spans.append(span)
        if rng.random() < 0.3:
            span.cfg_scale = 1.5
            spans.append(Span(tokens[::-1], 0, span.wanted))
    return spans


@pytest.mark.parametrize("max_rows", [1, 2, 7])
def test_the_size_of_a_chunk_changes_no_prediction(max_rows):
    rng = random.Random(max_rows)
    whole = load_runner(RANDOM_LLADA)
    cut = load_runner(RANDOM_LLADA)
    cut.chunk_rows = max_rows
    for _ in range(20):
        spans = random_spans(rng)
        assert all(each.stop - each.first <= max_rows for each in chunks_of(spans, max_rows))
        predictions = cut.run(spans)
        assert [len(each) for each in predictions] == [len(span.wanted) for span in spans]
        assert predictions == whole.run(spans)
