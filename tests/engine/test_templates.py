"""Under published templates, any history gives a prompt in order, which ends in an open turn."""

import itertools
import json
import random
import re

import pytest
from pydantic import BaseModel

from engine import SamplingParams
from engine.params.resolution import resolve
from engine.text.tokenizer import Tokenizer
from tests.support.families import PUBLISHED, published, written
from tests.support.fixtures import DEMO, END_OF_TURN
from tests.support.parrot import Parrot, tokenizer_with
from tests.support.schemas import STRING, realistic_tools, record

TOOLS = [{"name": name, "parameters": record("q", q=STRING)} for name in ("look", "find")]
GEMMAS = [name for name in PUBLISHED if "gemma" in name]
# For each family: what opens the model's turn, and what ends any turn.
TURNS = {
    "qwen": ("<|im_start|>assistant\n", "<|im_end|>"),
    "nemotron": ("<|im_start|>assistant\n", "<|im_end|>"),
    "llama": ("<|start_header_id|>assistant<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<|turn>model\n", "<turn|>"),
}


def prompt_of(model, **fields):
    ids = model.prompter.tokenize(resolve(SamplingParams(**fields), {})[0])
    return model.tokenizer.decode(ids, specials=True)


def random_conversation(rng):
    """Return messages, and the labels of their texts, arguments and results in the right order."""
    numbers = itertools.count()
    labels = []

    def label(kind):
        labels.append(f"{kind}{next(numbers)}x")
        return labels[-1]

    messages = [{"role": "system", "content": label("SYSTEM")}] if rng.random() < 0.5 else []
    messages.append({"role": "user", "content": label("USER")})
    for _ in range(rng.randint(1, 4)):
        turn = {"role": "assistant", "content": ""}
        if rng.random() < 0.4:
            turn["reasoning_content"] = label("THOUGHT")
        count = rng.choice([0, 1, 1, 2])
        if not count or rng.random() < 0.6:
            turn["content"] = label("TEXT")
        calls = []
        for _ in range(count):
            function = {"name": rng.choice(["look", "find"]), "arguments": {"q": label("CALL")}}
            calls.append({"id": rng.choice(["same", labels[-1]]), "function": function})
        messages.append(turn | {"tool_calls": calls} if calls else turn)
        for call in calls if rng.random() < 0.9 else ():
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": label("RESULT")}
            )
        if rng.random() < (0.2 if messages[-1]["role"] == "tool" else 0.8):
            messages.append(
                {"role": rng.choice(["user", "user", "system"]), "content": label("USER")}
            )
    if messages[-1]["role"] in ("assistant", "system"):
        messages.append({"role": "user", "content": label("USER")})
    return messages, labels


@pytest.mark.parametrize("name", PUBLISHED)
def test_any_history_is_in_order_and_ends_inside_the_models_turn(name):
    family = PUBLISHED[name][0]
    opener, end = TURNS[family]
    rng = random.Random(name)
    for _ in range(150):
        messages, labels = random_conversation(rng)
        thinking = rng.choice([None, {"enable_thinking": True}, {"enable_thinking": False}])
        fields = {"tools": rng.choice([TOOLS, TOOLS, None]), "chat_template_kwargs": thinking}
        prompt = prompt_of(published(name), messages=messages, **fields)
        assert prompt.rfind(opener) > prompt.rfind(end), prompt
        assert not re.search(rf"{re.escape(end)}\s*(TEXT|<\|channel>|<.?tool_call)", prompt), prompt
        shown = re.findall(r"[A-Z]+\d+x", prompt)
        # Templates leave out old thoughts on purpose.
        expected = [each for each in labels if each in shown or "THOUGHT" not in each]
        if family == "llama":  # whose turn holds one call, which its result follows
            for kind in ("CALL", "RESULT"):
                assert [e for e in shown if kind not in e] == [e for e in expected if kind not in e]
        else:
            assert shown == expected, prompt


class Place(BaseModel):
    street: str
    floor: int | None = None


class Visit(BaseModel):
    home: Place
    work: Place | None
    stops: list[Place]
    when: int | Place


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tool_is_shown_with_every_field_that_the_model_is_held_to(name):
    tools = [{"name": "visit", "parameters": Visit.model_json_schema()}]
    prompt = prompt_of(published(name), prompt="Go.", tools=tools)
    assert all(field in prompt for field in (*Visit.model_fields, *Place.model_fields))
    if name in GEMMAS:
        assert 'type:<|"|><|"|>' not in prompt and prompt.count("street") >= 4


@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_template_writes_of_a_call_is_read_back(name):
    arguments = {"first name": 'a "b"\n', "n": [1.5, None, True], "deep": {"é": {"x y": "z"}}}
    call = {"id": "1", "function": {"name": "look", "arguments": arguments}}
    tools = [{"name": "look", "parameters": {"type": "object"}}]
    asked = [{"role": "user", "content": "ASKED"}]
    messages = [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "RESULT"})
    after = prompt_of(published(name), messages=messages, tools=tools).partition("ASKED")[2]
    example = written(PUBLISHED[name][0], "look", {})
    closer = "}}}" if "llama" in name else example[example.rindex("<") :]
    script = after[after.index(example[:8]) : after.index(closer) + len(closer)]
    script += "}" if "llama" in name else ""
    (read,) = published(name).say(script, "causal", messages=asked, tools=tools)[1].tool_calls
    assert json.loads(read["arguments"]) == arguments


@pytest.mark.parametrize("name", GEMMAS)
@pytest.mark.parametrize("method", ["causal", "renoising"])
def test_gemmas_empty_thought_is_allowed_and_takes_none_of_max_tokens(name, method):
    model = published(name)
    empty_thought = "<|channel>thought\n<channel|>"

    def script(prompt):
        return ("" if prompt.endswith(empty_thought) else empty_thought) + "12"

    fields = {"json_schema": {"type": "integer"}, "max_tokens": 2}
    assert model.say(script, method, prompt="a", **fields)[1].text == "12"
    assert model.say("123", method, prompt="a", **fields)[1].text == "12"
    forced = prompt_of(model, prompt="a", tools=TOOLS, tool_choice="required")
    assert forced.endswith(f"{empty_thought}<|tool_call>")


@pytest.mark.parametrize("text", ["Hi", "<|startoftext|>Hi"])
def test_a_raw_prompt_has_one_bos_if_the_model_needs_it(text):
    tokenizer = Tokenizer(DEMO, needs_bos=True)
    assert tokenizer.decode(tokenizer.encode(text), specials=True) == "<|startoftext|>Hi"


def test_a_chat_stops_at_its_templates_end_of_turn_though_no_config_lists_it():
    model = Parrot(tokenizer_with())
    script = [
        *model.tokenizer.encode("Hi", False),
        END_OF_TURN,
        *model.tokenizer.encode("!", False),
    ]
    assert model.say(script, "causal", prompt="a")[1].text == "Hi"
    assert model.say(script, "causal", prompt="a", raw=True)[1].text == "Hi!"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_kept_first_turn_gives_the_tokens_of_the_whole_text(name):
    tokenizer = published(name).tokenizer
    options = {"tools": [{"type": "function", "function": each} for each in realistic_tools(12)]}
    for text in ("Hi ", "Again\n"):
        messages = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": text}]
        whole = tokenizer.encode(tokenizer.render(messages, **options), framed=False)
        assert tokenizer.encode_chat(messages, options) == whole
