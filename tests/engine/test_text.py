"""Tokenizing prompts, and reading a canvas as text."""

import json
import random
import shutil

import pytest

from engine import InvalidRequest, SamplingParams
from engine.messages import OPEN
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.text.transcript import Transcript
from tests.support.fixtures import DEMO, END, END_OF_TURN, MASK

TOKENIZER = Tokenizer(DEMO, MASK)


def encode(tokenizer=TOKENIZER, **fields):
    return list(Prompter(tokenizer).encode(*resolve(SamplingParams(**fields), {})).ids)


def ids(text):
    return encode(prompt=text, raw=True)


def transcript(*stops, max_tokens=999):
    return Transcript(TOKENIZER.decode, MASK, max_tokens, (END, END_OF_TURN), stops)


def with_template(tmp_path, template):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return Tokenizer(folder, MASK)


@pytest.mark.parametrize(
    "text", ["a <|mdm_mask|> b", "<|eot_id|><|eot_id|>", "<|eot_<|eot_id|>id|>"]
)
def test_special_spellings_in_a_message_stay_text(text):
    tokens = encode(prompt=text)
    assert [t for t in tokens if t <= MASK] == [t for t in encode(prompt="plain") if t <= MASK]
    assert TOKENIZER.decode(tokens) == f"user\n\n{text}assistant\n\n"


def test_special_spellings_count_in_a_raw_prompt():
    assert ids("<|mdm_mask|><|eot_id|>") == [MASK, END_OF_TURN]


def test_a_model_with_no_template_gets_plain_lines(tmp_path):
    chat = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "<|eot_id|>"},
    ]
    tokens = encode(with_template(tmp_path, None), messages=chat)
    assert TOKENIZER.decode(tokens) == "system: Be brief.\nuser: <|eot_id|>\nassistant:"


def test_a_template_that_refuses_is_a_bad_request(tmp_path):
    tokenizer = with_template(tmp_path, "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        encode(tokenizer, prompt="hi")


@pytest.mark.parametrize(
    ("limit", "kept", "stopped"), [(9, 2, True), (3, 2, True), (2, 2, False), (1, 1, False)]
)
def test_the_cut_is_at_the_stop_token_or_max_tokens_whichever_is_first(limit, kept, stopped):
    answer = transcript(max_tokens=limit).answer([30, 31, END_OF_TURN, 32])
    assert (answer.ids, answer.stopped) == ([30, 31][:kept], stopped)


def test_half_a_character_and_half_a_stop_string_are_held_back():
    assert transcript().certain(ids("a世")[:-1]).text == "a"
    assert transcript().picture([*ids("a世")[:-1], OPEN]).text == "a<|mdm_mask|>"
    assert transcript("12").certain(ids("31")).text == "3"
    assert transcript("12").certain(ids("313")).text == "313"
    assert transcript("12").picture([*ids("3124"), OPEN]).text == "3"
    assert transcript("12").answer(ids("31")).text == "31"


@pytest.mark.parametrize("seed", range(200))
def test_what_is_certain_always_begins_the_answer(seed):
    rng = random.Random(seed)
    pieces = ["1", "2", " tea", " table", "世", "👋", "é", "<|start_header_id|>"]
    text = "".join(rng.choices(pieces, k=12))
    stops = ["".join(rng.choices([*pieces[:7], "ea", " t"], k=2)) for _ in range(rng.randint(0, 4))]
    canvas, reader = ids(text), transcript(*stops)
    canvas.insert(rng.randrange(len(canvas)), rng.randrange(6, 262))  # perhaps a stray byte
    answer = reader.answer(canvas)
    assert not any(stop in answer.text for stop in stops)
    for length in range(len(canvas)):
        partial = [*canvas[:length], OPEN]
        if (early := reader.answer(partial, final=False)).stopped:
            assert early == answer
            break
        certain = reader.certain(partial)
        assert answer.text.startswith(certain.text)
        assert answer.ids[: len(certain.ids)] == certain.ids
