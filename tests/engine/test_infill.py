"""Gaps in a text."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from engine import SamplingParams
from engine.canvas import OPEN
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.spellings import Speller
from engine.text.tokenizer import Tokenizer
from engine.worker.speculation.controller import FixedController
from model.spans import Span
from tests.support.fixtures import FIXTURES, MASK
from tests.support.models import load_runner
from tests.support.worker import Loop, job


def gap(tokens):
    return {"tokens": tokens}


def infill(server, **body):
    response = server.post(body, "/infill")
    assert response.status_code == 200, response.text
    return response.json()


def test_gaps_are_filled_from_both_sides(demo):
    reply = infill(
        demo, prompt="Count from 3 to 9.", parts=["3, 4, ", gap(3), ", 7, ", gap(1), ", 9"]
    )
    assert (reply["text"], reply["fills"]) == ("3, 4, 5, 6, 7, 8, 9", ["5, 6", "8"])
    assert reply["usage"]["completion_tokens"] == 4 >= reply["nfe"]
    for name in ("Cleo", "Omar"):  # which only the text to the right gives
        parts = ["Once there was a shy fox named ", gap(1), f". {name} lived near the lake."]
        reply = infill(demo, prompt="Tell me a story about a fox.", parts=parts)
        assert reply["fills"] == [name] and f"named {name}. " in reply["text"]


@pytest.mark.parametrize("mode", ["denoise", "block_append"])
def test_given_text_never_changes_and_streams_end_in_the_reply(noise, mode):
    given = ["e\u0301 <|mdm_mask|> \r\n", "<|eot_id|>  ", "\t👋 "]
    parts = [gap(2), given[0], gap(5), gap(1), given[1], "", given[2], gap(40)]
    body = {"parts": parts, "block_length": 4, "steps": 20, "stream_mode": mode}
    *events, reply = noise.stream(body | {"token_details": True}, "/infill")
    a, b, c, d = reply["fills"]
    assert (
        reply["text"]
        == a + given[0] + b + c + given[1] + given[2] + d
        == infill(noise, **body)["text"]
    )
    assert MASK not in reply["token_ids"]
    assert sum(token["step"] > 0 for token in reply["tokens"]) == 48
    if mode == "block_append":
        assert "".join(event["text"] for event in events) == reply["text"]
    else:
        assert all(given[0] in event["text"] for event in events)


@pytest.mark.parametrize("model", ["random-llada", "random-dream"])
def test_the_lane_is_the_plain_algorithm(model):
    runner = load_runner(FIXTURES / model)
    rng = random.Random(0)
    template = [OPEN if rng.random() < 0.5 else rng.randrange(6, 799) for _ in range(30)]
    canvas = [9, *(MASK if token == OPEN else token for token in template)]
    masks = [at for at, token in enumerate(template, 1) if token == OPEN]
    for block in (masks[first : first + 4] for first in range(0, len(masks), 4)):
        while block:
            (rows,) = runner.run([Span(canvas, 0, [at - runner.family.shifted for at in block])])
            best = min(range(len(block)), key=lambda n: rows[n].odds_against)
            canvas[block.pop(best)] = rows[best].token

    def filled(cache, depth):
        request = job([9], 30, 4, 30, template=tuple(template), cache=cache, report_steps=True)
        loop = Loop(runner, controller=FixedController(depth))
        result = list(template)

        def receive(report):
            for event in getattr(report, "events", ()):
                result[event.offset : event.offset + len(event.tokens)] = event.tokens

        loop.scheduler.send = receive
        loop.add(request)
        loop.run()
        return result

    assert filled("none", 0) == canvas[1:] == filled("none", 3)
    assert OPEN not in filled("dual", 0) == filled("dual", 3)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_text_around_a_gap_has_the_tokens_of_the_whole_sentence(tmp_path, kind):
    sentence = "The capital of France is Paris."
    backend = Backend(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
        )
        backend.decoder = decoders.Metaspace()
    backend.train_from_iterator(
        [sentence, "a", "\n0"], trainers.BpeTrainer(special_tokens=["<s>", "</s>"])
    )
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    parts = ["The capital of ", gap(1), " is ", gap(1), "."]
    prompt = Prompter(Tokenizer(tmp_path)).encode(*resolve(SamplingParams(parts=parts), {}))
    whole = backend.encode(sentence).ids
    assert [*prompt.ids, *prompt.template.ids] == [*whole[:4], OPEN, whole[5], OPEN, *whole[7:]]
    assert Speller(backend).spelling(whole[6]) == b" Paris"


@pytest.mark.parametrize("cache", ["dual", "none"])
def test_a_gap_is_filled_whole_or_says_that_it_was_cut(demo, cache):
    def count(gap):
        reply = infill(demo, prompt="Count from 3 to 20.", parts=["3, ", gap, ", 20"], cache=cache)
        return reply["text"], reply["finish_reason"]

    assert count({"max_tokens": 256}) == (", ".join(map(str, range(3, 21))), "stop")
    assert count({})[1] == "length"
    parts = ["3, ", {}, ", 6, ", {}, ", 9"]
    reply = infill(demo, prompt="Count from 3 to 9.", parts=parts, cache=cache)
    assert (reply["fills"], reply["finish_reason"]) == (["4, 5", "7, 8"], "stop")


@pytest.mark.parametrize("model", ["random-llada", "random-dream"])
@pytest.mark.parametrize("cache", ["dual", "none"])
def test_finding_a_size_takes_at_most_five_times_the_rows_and_fills_as_that_size(model, cache):
    runner = load_runner(FIXTURES / model)
    text = random.Random(0).choices(range(6, 799), k=540)

    def fill(size, **more):
        template = (*[OPEN] * size, *text[270:])
        request = job(text[:270], size, size, template=template, cache=cache, **more)
        loop = Loop(runner, [replace(request, fits_cache=cache != "none")])
        rows = []
        loop.scheduler.runner = SimpleNamespace(
            run=lambda spans: rows.extend(len(span.tokens) for span in spans) or runner.run(spans)
        )
        return loop.run().reports[0], sum(rows)

    reports, rows = fill(256, unsized=(range(256),))
    (size,) = reports[-1].gap_sizes
    fixed, fixed_rows = fill(size.tokens)
    assert reports[-1].tokens == fixed[-1].tokens and rows <= 5 * fixed_rows


def test_a_model_that_cannot_see_to_the_right_says_so(drafted):
    error = drafted.post({"parts": ["a", gap(1), "b"]}, "/infill").json()["error"]
    assert "cannot see text to the right" in error["message"] and error["param"] == "parts"


@pytest.mark.parametrize(
    "body, field",
    [
        ({"prompt": "a"}, "parts"),
        ({"parts": ["no gap"]}, "parts"),
        ({"parts": [gap(0)]}, "parts"),
        ({"parts": [{"token": 1}]}, "parts"),
        ({"parts": [gap(4096), "a"]}, "parts"),
        ({"parts": [gap(1)], "max_tokens": 32}, "max_tokens"),
    ],
)
def test_bad_gaps_are_refused(mock, body, field):
    response = mock.post(body, "/infill")
    assert response.status_code == 400 and response.json()["error"]["param"] == field


def test_token_details_spell_the_text_and_say_when_each_came(demo, drafted):
    for server in (demo, drafted):
        *snapshots, reply = server.stream({"prompt": "Say hello in Korean.", "token_details": True})
        assert "".join(token["text"] for token in reply["tokens"]) == reply["text"] == "안녕하세요!"
        assert all(0.5 < token["confidence"] <= 1 <= token["step"] for token in reply["tokens"])
        for snapshot in snapshots:
            masks = [token["text"] is None for token in snapshot["tokens"]]
            assert masks == [token == MASK for token in snapshot["token_ids"]]
