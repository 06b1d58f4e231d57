"""A request's prediction saves passes, and changes no token."""

import random
from dataclasses import replace

import openai
import pytest

from engine.proposers.ngram import NgramProposer
from engine.worker.speculation.controller import FixedController
from tests.support.fixtures import QWEN
from tests.support.models import load_runner
from tests.support.worker import Loop, Scripted, constraint, job, random_jobs


def edited(tokens, rng):
    tokens = list(tokens)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(tokens) + 1)
        tokens[at : at + rng.randrange(4)] = rng.choices(range(6, 799), k=rng.randrange(4))
    return tuple(tokens)


@pytest.mark.parametrize("seed", range(4))
def test_no_prediction_changes_a_token(seed):
    rng = random.Random(seed)
    runner = load_runner(QWEN)
    jobs = random_jobs(rng, 6)
    jobs[0] = job([9], 30, 1, constraint=constraint("[a-z ]+"), stop_ids=(1,))
    jobs[1] = job([9], 30, 1, key=1, frequency_penalty=0.5)
    plain = Loop(runner, jobs).run()
    predicted = [replace(each, prediction=edited(plain.canvases[each.key], rng)) for each in jobs]
    drafting = {"proposer": NgramProposer(), "controller": FixedController(3)}
    for options in ({}, drafting, {"cache_tokens": 80}):
        loop = Loop(runner, predicted, **options).run()
        assert loop.canvases == plain.canvases
        assert sum(loop.nfe.values()) < sum(plain.nfe.values())


def passes_and_rows(reply, prediction):
    model = Scripted(lambda at: (reply[at], 0.0))
    model.family = load_runner(QWEN).family
    loop = Loop(model, [job([9], len(reply), 1, prediction=tuple(prediction))]).run()
    assert loop.canvases[0] == reply
    return loop.nfe[0], sum(len(span.tokens) for span in model.seen)


def test_it_finds_its_place_again_in_a_text_that_repeats_itself():
    lines = [[10, 11, 12, 100 + n, 13, 14, 15, 16] for n in range(50)]
    old = [token for line in lines for token in line]
    changed = [*lines[:10], [700, 701, 702], *lines[10:20], *lines[30:]]
    new = [token for line in changed for token in line]
    assert passes_and_rows(new, old)[0] < len(new) / 8


def test_a_useless_one_soon_stops_drafting():
    reply = [token for n in range(100) for token in (10, 11, 100 + n)]
    useless = [token for n in range(100) for token in (10, 11, 400 + n)]
    assert passes_and_rows(reply, useless)[1] <= 1.02 * len(reply)


def test_the_usage_says_how_much_was_accepted(drafted, demo):
    old = ", ".join(map(str, range(3, 25)))

    def usage(server):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            reply = client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": "Count from 3 to 20."}],
                prediction={"type": "content", "content": [{"type": "text", "text": old}]},
            )
        assert reply.choices[0].message.content == old[: old.index(", 21")]
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    accepted, rejected = usage(drafted)
    assert accepted > 20 and rejected > 0
    assert usage(demo) == (0, accepted + rejected)
