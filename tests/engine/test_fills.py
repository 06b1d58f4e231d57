"""A fill through a model's markers or its chat template, with a model that follows a script."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from engine import InvalidRequest
from engine.text.detokenizer import Detokenizer
from engine.text.fill import markers
from engine.text.fill.ending import Ending
from engine.text.fill.fitting import File, Surroundings, fitted
from engine.text.fill.transcript import FillTranscript
from engine.text.tokenizer import Tokenizer
from tests.support.families import parrot, published
from tests.support.parrot import Parrot, tokenizer_with


def fill(model, script, prefix, suffix, method="causal", **fields):
    appends, reply = model.say(script, method, prompt=prefix, suffix=suffix, **fields)
    assert "".join(append.text for append in appends) == reply.text
    assert [token for append in appends for token in append.token_ids] == reply.token_ids
    return reply.text, reply.finish_reason


@pytest.mark.parametrize("method", ["causal", "block_diffusion", "renoising"])
@pytest.mark.parametrize(
    "prefix, suffix, script, expected",
    [
        ("x = f(", ")\ny = 2\n", "g(1))\ny = 2\n```", "g(1)"),
        ("x = f(", ")", "1,\n  2)", "1,\n  2"),
        ("x = f(", ")\n", "\n  g(1),\n  g(2)\n)\ny", "\n  g(1),\n  g(2)\n"),
        ("each(", ");\n", "x => {\n  log(x);\n});\n", "x => {\n  log(x);\n}"),
        ("f() {", "}\n", "\n if (a) {\n }\n b;\n}\n", "\n if (a) {\n }\n b;\n"),
        ("x =", "1)\n", " f(1)\n", " f("),
        ("Run:\n", "\n# Use\n", "```sh\nmake\n```\n```\nDone.", "```sh\nmake\n```"),
        ("x =", "\n\ny = 2\n", " 1\nz = 3\n\ny = 2\nmore", " 1\nz = 3"),
        ("x =", "\ny = 2\n", " 1\ny = 23\n  y = 2\ny = 2", " 1\ny = 23\n  y = 2"),
        ("a\n", "c\n", "b\nc\nd", "b\n"),
        ("a\n", "\nc\n", "c\nd", ""),
        ("x =", "", " 1\n```\nThis sets x.", " 1"),
        ("```\nx =", "", " 1\n```\ntext\n````\nDone.", " 1\n```\ntext"),
        ("\ufeffa\r\nx =", "\r\ny\r\n", " 1\nz\ny\n", " 1\r\nz"),
    ],
)
def test_a_chat_models_echo_is_trimmed(method, prefix, suffix, script, expected):
    model = parrot("plain")
    assert fill(model, script, prefix, suffix, method) == (expected, "stop")
    assert model.prompt.endswith("```\n" + prefix.replace("\r", "").lstrip("\ufeff"))


def test_stop_strings_indentation_and_limits_end_a_fill():
    model = parrot("plain")
    script = "1\n    b = 2\n\n  c = 3\nd"
    assert fill(model, script, "    a =", "", n_indent=4) == ("1\n    b = 2", "stop")
    assert fill(model, script, "    a =", "", stop=["\n\n"]) == ("1\n    b = 2", "stop")
    for stop in ("\r\n", "\n"):
        assert fill(model, script, "a\r\nb =", "\r\n", stop=[stop]) == ("1", "stop")
    assert fill(model, "1\u20ac", "a", "", max_tokens=2) == ("1", "length")
    assert fill(model, "1" * 999, "a", "", max_tokens=4096) == ("1" * 256, "length")
    text, reason = fill(model, "12\n" * 80, "a", "", t_max_predict_ms=1)
    assert reason == "length" and set(text.split("\n")) == {"12"} and len(text) < 230


@pytest.mark.parametrize("name", ["qwen3", "nemotron3_nano", "diffusion_gemma"])
def test_a_model_that_thinks_begins_its_fill_after_an_empty_thought(name):
    model = published(name)
    assert fill(model, "1\n```", "x=", "") == ("1", "stop")
    assert model.prompt.removesuffix("```\nx=").rstrip().endswith(("</think>", "<channel|>"))


def in_format(format_, prefix, suffix):
    if format_.middle:
        return f"{format_.prefix}{prefix}{format_.suffix}{suffix}{format_.middle}"
    return f"{format_.suffix}{suffix}{format_.prefix}{prefix}"


@pytest.mark.parametrize("format_", markers.FORMATS, ids=lambda each: each.prefix)
def test_each_format_is_read(format_):
    fields = markers.fields_of(in_format(format_, "a\n ", " b"))
    assert (fields["prompt"], fields["suffix"]) == ("a\n ", " b")
    assert not markers.fields_of(f"What do {in_format(format_, 'a', 'b')} mean?")


@pytest.mark.parametrize(
    ("prompt", "suffix"),
    [
        ("<fim_prefix>ab<fim_suffix>c<fim_middle>\n", None),
        ("<fim_prefix>ab<fim_suffix>c<fim_middle>", ""),
        ("<fim_prefix>a<fim_suffix>c<fim_middle>b", None),
        ("<fim_prefix><fim_suffix>c<fim_middle>ab", None),
        ("<fim_suffix>c<fim_prefix>ab<fim_middle>", None),
    ],
)
def test_markers_are_read_in_each_order_that_models_use(prompt, suffix):
    assert markers.fields_of(prompt, suffix) == {"prompt": "ab", "suffix": "c", "input_extra": []}


# Byte-level BPE writes a line break as Ċ and a tab as ĉ. The first is like SmolLM2, the other Qwen.
@pytest.mark.parametrize(
    ("merges", "use_regex"), [([("Ċ", "ĉ")], True), ([("ĉ", "a"), ("ĉ", "b")], False)]
)
def test_a_prefix_that_ends_in_a_tab_has_the_tokens_of_the_whole_text(merges, use_regex):
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), *map("".join, merges)]
    backend = Backend(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.decoder = decoders.ByteLevel()
    tokenizer = Tokenizer({"serialized": backend.to_str()})
    ids, lent = tokenizer.encode_part("x:\n\t", before_gap=True)
    assert ids + tokenizer.encode_part(lent + "b")[0] == tokenizer.encode_part("x:\n\tb")[0]


def test_a_model_with_markers_gets_them_and_a_file_cannot_forge_one():
    qwen = markers.FORMATS[0]
    model = Parrot(tokenizer_with(tags=[*qwen, "<|file_sep|>"]))
    files = [{"filename": "b.py", "text": "y"}]
    script = "g(1)<|file_sep|>more"
    assert fill(model, script, "f(", ")\n", input_extra=files) == ("g(1)", "stop")
    assert model.prompt.endswith("<|file_sep|>b.py\ny\n" + in_format(qwen, "f(", ")\n"))
    assert markers.fields_of(model.prompt)["input_extra"] == [{"filename": "b.py", "text": "y\n"}]
    fill(model, "", "f(", ")")
    shortest = model.first
    fill(model, "", f"f({qwen.middle}", ")")
    assert model.first > shortest + 1


def test_a_long_file_is_cut_around_the_cursor_and_typing_seldom_moves_the_cut():
    rng = random.Random(0)
    text = "".join(f"{'x' * rng.randrange(40)}{n}\n" for n in range(2000))
    files = tuple(File("a", text[n : n + 300]) for n in range(9))
    starts = set()
    for cursor in range(20_000, 20_200):
        kept = fitted(Surroundings(text[:cursor], text[30_000:], files), 2000, len)
        assert text[:cursor].endswith("\n" + kept.prefix) and len(kept.prefix) > 300
        assert text[30_000:].startswith(kept.suffix) and kept.suffix.endswith("\n")
        assert kept.files == files[-3:] and len(kept.prefix + kept.suffix) + 900 <= 2000
        starts.add(cursor - len(kept.prefix))
    assert len(starts) <= 3
    short = Surroundings("a" * 100, "b" * 1500, files[:1])
    assert fitted(short, 2000, len) == short


def test_a_text_that_the_tokenizer_refuses_as_too_long_is_cut():
    def count(text):
        if len(text) > 500:
            raise InvalidRequest("far past the model's context")
        return len(text)

    kept = fitted(Surroundings("1" * 600, "2" * 600, ()), 100, count)
    assert kept.prefix and kept.suffix and len(kept.prefix + kept.suffix) <= 100


def test_a_late_fill_that_the_model_completes_is_not_cut():
    detokenizer = Detokenizer(lambda ids, specials=False: bytes(ids).decode(), 1, 99, [0], ())
    transcript = FillTranscript(detokenizer, Ending(seconds=-1))
    canvas = list(b"a\nb\0")
    assert not transcript.has_stopped(canvas, settled=1)
    answer = transcript.answer(canvas, settled=4)
    assert (answer.text, answer.stopped) == ("a\nb", True)
