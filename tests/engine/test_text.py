"""Tokenizing prompts, and reading a canvas as text."""

import json
import random
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from engine import InvalidRequest, SamplingParams
from engine.canvas import OPEN
from engine.params.resolution import resolve
from engine.text.detokenizer import Detokenizer, Passage
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.text.transcript import Transcript
from tests.support.fixtures import DEMO, END, END_OF_TURN, MASK

TOKENIZER = Tokenizer(DEMO, MASK)


def encode(tokenizer=TOKENIZER, **fields):
    return list(Prompter(tokenizer).encode(*resolve(SamplingParams(**fields), {})).ids)


def ids(text):
    return encode(prompt=text, raw=True)


def reader(*stops, max_tokens=9999, decode=TOKENIZER.decode):
    return Detokenizer(decode, MASK, max_tokens, (END, END_OF_TURN), stops)


def certain(reader, canvas):
    return next_append(Transcript(reader), canvas, len(canvas))


def next_append(transcript, canvas, settled):
    """Plain text comes as one passage at most."""
    (passage,) = transcript.next_appends(canvas, settled) or [Passage([], "")]
    return passage


def read_whole(reader, ids):
    """The reference: whether the text has stopped, and else the tokens that are safe to stream."""
    text = reader.decode(ids).rstrip("\ufffd")
    if reader.stop_at(text) is not None:
        return True, None
    safe = reader.trim_partial_suffix(text)
    text = reader.decode(ids)
    while not safe.startswith(text) or text.endswith("\ufffd"):
        ids = ids[:-1]
        text = reader.decode(ids)
    while reader.stop_strings and ids and reader.decode(ids[:-1]) == text:
        ids = ids[:-1]
    return False, ids


def sentencepiece():
    """Llama 2's kind: a text's first space is dropped, and unknown characters become bytes."""
    pieces = ["▁", "1", "2", "▁tea", "▁t", "able", "ea", "é"]
    tokens = [*(f"<s{n}>" for n in range(6)), *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    backend = tokenizers.Tokenizer(
        models.Unigram([(token, -1.0) for token in tokens], unk_id=0, byte_fallback=True)
    )
    backend.add_special_tokens(["<s0>", "<s1>", "<s2>", "<|start_header_id|>"])
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return (lambda text: backend.encode(text).ids), lambda ids: backend.decode(list(ids))


KINDS = {"bytes": (ids, TOKENIZER.decode), "sentencepiece": sentencepiece()}


def random_case(rng, encode):
    pieces = ["1", "2", " tea", " table", "世", "👋", "é", " ", "<|start_header_id|>"]
    text = "".join(rng.choices(pieces, k=12))
    stops = ["".join(rng.choices([*pieces[:7], "ea", " t"], k=2)) for _ in range(rng.randint(0, 4))]
    return encode(text), stops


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
    answer = reader(max_tokens=limit).answer([30, 31, END_OF_TURN, 32])
    assert (answer.ids, answer.stopped) == ([30, 31][:kept], stopped)


def test_half_a_character_and_half_a_stop_string_are_held_back():
    assert certain(reader(), ids("a世")[:-1]).text == "a"
    assert reader().render_snapshot([*ids("a世")[:-1], OPEN]).text == "a<|mdm_mask|>"
    assert certain(reader("12"), ids("31")).text == "3"
    assert certain(reader("12"), ids("313")).text == "313"
    assert reader("12").render_snapshot([*ids("3124"), OPEN]).text == "3"
    assert reader("12").answer(ids("31")).text == "31"


@pytest.mark.parametrize("seed", range(200))
def test_what_is_certain_always_begins_the_answer(seed):
    rng = random.Random(seed)
    canvas, stops = random_case(rng, ids)
    canvas.insert(rng.randrange(len(canvas)), rng.randrange(6, 262))  # perhaps a stray byte
    answer = reader(*stops).answer(canvas)
    transcript = Transcript(reader(*stops))
    assert not any(stop in answer.text for stop in stops)
    text = ""
    tokens = []
    for length in range(len(canvas)):
        if transcript.has_stopped(canvas, length):
            assert transcript.answer(canvas, length) == answer
            break
        new = next_append(transcript, canvas, length)
        text = text + new.text
        tokens = tokens + new.ids
        assert answer.text.startswith(text)
        assert answer.ids[: len(tokens)] == tokens


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_by_pieces_agrees_with_reading_the_whole_text(kind):
    encode, decode = KINDS[kind]
    for seed in range(1000):
        rng = random.Random(seed)
        canvas, stops = random_case(rng, encode)
        if kind == "bytes":
            canvas.insert(rng.randrange(len(canvas)), rng.randrange(6, 262))
        plain = reader(*stops, decode=decode)
        transcript = Transcript(plain)
        settled = 0
        text = ""
        tokens = []
        safest = []
        while settled < len(canvas):
            settled = min(settled + rng.choice([1, 1, 2, 5]), len(canvas))
            stopped, safe = read_whole(plain, canvas[:settled])
            assert transcript.has_stopped(canvas, settled) == stopped
            if stopped:
                assert transcript.answer(canvas, settled) == plain.answer(canvas[:settled])
                break
            new = next_append(transcript, canvas, settled)
            text = text + new.text
            tokens = tokens + new.ids
            safest = safe if len(decode(safe)) > len(decode(safest)) else safest
            # Half a character hides SentencePiece's whole run of bytes from the reference.
            if kind == "bytes" or not decode(canvas[:settled]).endswith("\ufffd"):
                assert text == decode(safest) == decode(tokens)
                assert tokens == canvas[: len(tokens)]


def test_a_stray_byte_that_spoils_the_bytes_before_it_is_read_as_the_whole_text_has_it():
    encode, decode = KINDS["sentencepiece"]
    canvas = [*encode("1世世"), encode("世")[0], *encode("2 tea")]
    assert (
        certain(reader(decode=decode), canvas).text
        == decode(canvas)
        == "1" + "\ufffd" * 7 + "2 tea"
    )
    assert not Transcript(reader("世", decode=decode)).has_stopped(canvas, len(canvas))


@pytest.mark.parametrize("filler", [" tea", "世", "<|start_header_id|>"])
@pytest.mark.parametrize("streamed", [False, True])
def test_ten_times_the_tokens_take_ten_times_the_decoding(filler, streamed):
    def tokens_decoded(length):
        counts = []

        def decode(ids):
            counts.append(len(ids))
            return TOKENIZER.decode(ids)

        canvas = [*ids("1"), *ids(filler) * (length // len(ids(filler))), *ids("2 stop")]
        transcript = Transcript(reader(" stop", " tea table", decode=decode))
        settled = 0
        while not transcript.has_stopped(canvas, settled := settled + 1):
            if streamed:
                next_append(transcript, canvas, settled)
        assert transcript.answer(canvas, settled).text.endswith("2")
        return sum(counts)

    assert tokens_decoded(4000) < 11 * tokens_decoded(400)
