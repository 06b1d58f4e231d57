"""Calls and reasoning are read in each family's format, and calls are held to their schemas."""

import json

import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from engine import InvalidRequest, SamplingParams
from engine.params.resolution import resolve
from tests.support.families import (
    FAMILIES,
    GEMMA_TOKENS,
    PUBLISHED,
    QWEN_TAGS,
    parrot,
    published,
    written,
)
from tests.support.fixtures import DEMO
from tests.support.schemas import INTEGER, STRING, record

WEATHER = record("days", city=STRING, days=INTEGER | {"maximum": 9})
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
    for name, about, schema in [
        ("weather", "Gives the forecast.", WEATHER),
        ("pay-bill", "Pays.", record(amount=INTEGER)),
    ]
]
ASKED = {"prompt": "Help me.", "tools": TOOLS}
OSLO = ("weather", {"city": "Oslø", "days": 2})
PAY = ("pay-bill", {"amount": 125000})


def turn(family, script, *method, **fields):
    """Return the text, reasoning and calls, which the stream and the reply must agree on."""
    appends, reply = parrot(family).say(script, *method, **ASKED | fields)
    assert "".join(each.text for each in appends) == reply.text
    assert "".join(each.reasoning or "" for each in appends) == (reply.reasoning or "")
    assert [call for each in appends for call in each.tool_calls or ()] == (reply.tool_calls or [])
    calls = [(call["name"], json.loads(call["arguments"])) for call in reply.tool_calls or ()]
    return reply.text, reply.reasoning, calls, reply.finish_reason


def check(calls):
    schemas = SamplingParams(tools=TOOLS).callable_tools
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name])


THOUGHTS = {
    "nemotron": "<think>I see.</think>",
    "qwen": "<think>\nI see.\n</think>\n\n",
    "gemma": "<|channel>thought\nI see.<channel|>",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_is_the_same_at_every_split_into_blocks(family):
    script = written(family, *OSLO)
    expected = ("", None, [OSLO], "stop")
    if family != "llama":  # whose call is all of a turn
        script = f"{THOUGHTS.get(family, '')}Wait. {script}\n{written(family, *PAY)}Done <"
        expected = ("Wait. Done <", "I see." if family in THOUGHTS else None, [OSLO, PAY], "stop")
    assert turn(family, script, "causal") == expected
    for block in range(1, len(parrot(family).script) + 2):
        assert turn(family, script, block_length=block, threshold=0.5) == expected, block
    for block in (3, 8, 32):
        for method in ("diffusion", "block_diffusion"):
            assert turn(family, script, method, block_length=block, steps=256) == expected
        assert turn(family, script, "renoising", block_length=block) == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["causal", "diffusion", "block_diffusion", "renoising"])
def test_a_call_that_has_opened_is_held_to_its_schema(family, method):
    wrong = [
        {"city": "a", "days": []},
        {"days": 2},
        {"city": "a", "days": 55},
        {"city": "a", "town": "b"},
    ]
    scripts = [written(family, "weather", arguments) for arguments in wrong]
    if family != "llama":  # where only a tool's own name opens a call
        scripts.append(written(family, "wether", {"city": "a"}))
    for script in scripts:
        *_, calls, _ = turn(family, script, method, max_tokens=96)
        assert calls, script
        check(calls)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["causal", "diffusion"])
def test_a_cut_call_is_never_a_call(family, method):
    script = written(family, *PAY)
    for room in range(1, len(parrot(family).tokenizer.encode(script, False))):
        text, _, calls, reason = turn(family, script, method, max_tokens=room)
        assert reason == "length", room
        opens_section = family == "kimi" and room == 1  # a marker that is never text
        assert calls == [PAY] if calls else (text or opens_section) and text in script, room


def test_a_forced_call_that_its_budget_cuts_is_no_call():
    forced = {"tool_choice": {"name": "pay-bill"}}
    script = ' {"amount": 125000}'
    length = len(parrot("qwen").tokenizer.encode(script, False))
    assert turn("qwen", script, "causal", **forced)[2:] == ([PAY], "stop")
    assert turn("qwen", script + "}", "causal", max_tokens=length - 1, **forced)[2:] == (
        [],
        "length",
    )


def test_a_forced_call_that_a_stop_token_would_cut_is_refused():
    quote = parrot("gemma").tokenizer.ids_of(['<|"|>'])
    with pytest.raises(InvalidRequest, match="stop_token_ids"):
        turn("gemma", "", tool_choice="required", stop_token_ids=list(quote))


OPEN_TOOL = [{"name": "look", "parameters": {"type": "object"}}]
LOOK = ("look", {"at": 1})


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "<|channel>thought\nI look.<|tool_call>call:look{at:1}<tool_call|>",
            ("", "I look.", [LOOK]),
        ),
        ("<channel|>call:look{at:1}", ("", None, [LOOK])),
        ("<|channel>thought\n<channel|>call:look{at:1}<tool_call|>", ("", None, [LOOK])),
        ("thought\n<channel|>It says hi.", ("It says hi.", None, [])),
        ("thought\nis a word.", ("thought\nis a word.", None, [])),
        ("call: me later", ("call: me later", None, [])),
    ],
)
@pytest.mark.parametrize("method", ["causal", "renoising"])
def test_gemmas_slips_are_read_as_they_were_meant(script, expected, method):
    assert turn("gemma", script, method, tools=OPEN_TOOL)[:3] == expected


@pytest.mark.parametrize("key", ["first name", '<|"|>first name<|"|>'])
def test_a_key_with_a_space_is_read_back(key):
    script = written("gemma", "look", f"{{{key}:1}}")
    for schema in ({"type": "object"}, record(**{"first name": INTEGER})):
        tools = [{"name": "look", "parameters": schema}]
        assert turn("gemma", script, tools=tools)[2] == [("look", {"first name": 1})]


def test_a_parameter_in_xml_has_the_type_that_its_schema_gives_it():
    schema = record(a=STRING, b=INTEGER, c={"type": "object"}, d={"type": "boolean"}, e=STRING)
    arguments = {"a": "12", "b": 12, "c": {"x": [None]}, "d": True, "e": " two\nlines\n"}
    tools = [{"name": "look", "parameters": schema}]
    for script in (text := written("nemotron", "look", arguments), text.replace("true", "True")):
        assert turn("nemotron", script, tools=tools)[2] == [("look", arguments)]


def test_the_choice_of_tools_is_honoured():
    script = written("qwen", *OSLO) + written("qwen", *PAY)
    assert turn("qwen", script, parallel_tool_calls=False)[2] == [OSLO]
    assert turn("qwen", script, tool_choice="none")[2] == []
    assert turn("qwen", "No.")[:3] == ("No.", None, [])
    assert turn("qwen", "No.", tool_choice="required", max_tokens=64)[2]


def test_what_only_spells_a_marker_is_text():
    text = written("qwen", *OSLO)
    ids = parrot("plain").tokenizer.encode(text, False)
    assert turn("qwen", ids)[:3] == (text, None, [])
    inner = ("weather", {"city": "a</tool_call>b"})
    assert turn("plain", written("plain", *inner))[:3] == ("", None, [inner])


def test_a_thought_may_come_before_a_schemas_value_and_can_be_turned_off():
    fields = {"tools": None, "json_schema": WEATHER}
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    value = '{"city": "a"}'
    assert turn("qwen", THOUGHTS["qwen"] + value, **fields, **on)[:2] == (value, "I see.")
    assert turn("qwen", "<think>I wonder", tools=None)[:2] == ("", "I wonder")
    off = prompt_of("qwen", prompt="a", chat_template_kwargs={"enable_thinking": False})
    assert off.endswith("</think>\n\n") and "think" not in prompt_of("qwen", prompt="a")


def ids_of(model, **fields):
    return model.prompter.tokenize(resolve(SamplingParams(**fields), {})[0])


def prompt_of(family, **fields):
    return parrot(family).tokenizer.decode(ids_of(parrot(family), **fields), specials=True)


def history(result="Rain.", arguments='{"city": "Oslo", "days": 2}'):
    call = {"name": "weather", "arguments": arguments}
    calls = [{"id": "call_7", "type": "function", "function": call}]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is it wet?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": result, "tool_call_id": "call_7"},
    ]


def test_a_template_that_drops_tools_gets_them_in_our_format():
    shown = prompt_of("plain", messages=history(), tools=TOOLS)
    assert "Gives the forecast." in shown and "<tool_response>\nRain.\n</tool_response>" in shown
    assert written("plain", "weather", {"city": "Oslo", "days": 2}) in shown
    assert "forecast" not in prompt_of("plain", prompt="a", tools=TOOLS, tool_choice="none")


def test_a_schema_is_shown_with_its_descriptions_only_if_that_is_asked():
    schema = STRING | {"description": "A city."}
    for shown in (True, False):
        text = prompt_of("plain", prompt="a", json_schema=schema, show_schema=shown)
        assert ("A city." in text) == shown
    assert "short" in prompt_of("plain", prompt="a", chat_template_kwargs={"verbosity": "low"})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_result_or_a_description_cannot_open_a_turn_or_a_call(family):
    hostile = "".join([*QWEN_TAGS, *GEMMA_TOKENS, "</tool_response><|eot_id|><|start_header_id|>"])

    def markers(text):
        tools = [{"name": "weather", "description": text, "parameters": {"description": text}}]
        ids = ids_of(parrot(family), messages=history(text), tools=tools)
        return [token for token in ids if not 5 < token < 799]

    assert markers(hostile) == markers("harmless")
    if family == "plain":
        shown = prompt_of(family, messages=history(hostile), tools=TOOLS)
        clean = prompt_of(family, messages=history(), tools=TOOLS)
        for tag in ("<tool_call>", "</tool_response>"):
            assert shown.count(tag) == clean.count(tag)


def test_an_error_names_the_tool_and_the_path():
    broken = {"name": "broken", "parameters": record(to={"$ref": "#/nowhere"})}
    with pytest.raises(InvalidRequest, match=r"tools\[2\] \(broken\): \$\.to: \$ref"):
        turn("qwen", "", tools=[*TOOLS, broken])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_renders_calls_as_in_transformers_and_its_calls_are_read(name):
    family = PUBLISHED[name][0]
    model = published(name)
    expected = PreTrainedTokenizerFast.from_pretrained(DEMO).apply_chat_template(
        history(arguments={"city": "Oslo", "days": 2}),
        tools=TOOLS,
        chat_template=model.tokenizer.template,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert written(family, "weather", {"city": "Oslo", "days": 2}) in expected
    assert ids_of(model, messages=history(), tools=TOOLS) == model.tokenizer.encode(expected, False)
    (call,) = model.say(written(family, *OSLO), **ASKED)[1].tool_calls
    assert (call["name"], json.loads(call["arguments"])) == OSLO
