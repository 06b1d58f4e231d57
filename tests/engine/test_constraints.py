"""A reply always validates, and a valid reply is never changed."""

import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel, Field

from engine import InvalidRequest
from engine.proposers.ngram import NgramProposer
from engine.text.tokenizer import Tokenizer
from engine.worker.speculation.controller import FixedController
from model.demo import tasks
from tests.support.families import parrot, written
from tests.support.fixtures import DEMO, END, FIXTURES
from tests.support.instances import as_json, in_gemmas_notation, valid_values, validator_of
from tests.support.models import load_runner
from tests.support.schemas import INTEGER, PERSON, SCHEMAS, STRING, array, collected, record
from tests.support.worker import Loop, constraint, job

TOKENIZER = Tokenizer(DEMO)
ADA = "Write JSON: Ada is 31 years old and lives in Oslo."
METHODS = {
    "causal": {},
    "diffusion": {"threshold": 0.5},
    "block_diffusion": {"block_length": 8, "threshold": 0.5},
    "renoising": {},
}
SETS = ["own", "public", "typed"]


def schemas_in(name):
    return SCHEMAS if name == "own" else collected(name)


def answer(schema, script, method="causal", **fields):
    fields = {"max_tokens": 1024} | METHODS[method] | fields
    appends, reply = parrot("plain").say(script, method, prompt="a", json_schema=schema, **fields)
    assert "".join(each.text for each in appends) == reply.text
    return reply


def call(family, schema, script, method, **fields):
    fields = {"max_tokens": 1024} | METHODS[method] | fields
    tools = [{"name": "run", "parameters": schema}]
    return parrot(family).say(script, method, prompt="a", tools=tools, **fields)[1]


@pytest.mark.parametrize("name", SETS)
def test_valid_values_come_back_token_for_token(name):
    rng = random.Random(name)
    schemas = schemas_in(name)
    drawn = {key: valid_values(schema, rng, 4) for key, schema in schemas.items()}
    assert sum(map(bool, drawn.values())) >= 0.9 * len(schemas)
    for key, values in drawn.items():
        for value, method in zip(values, rng.sample(list(METHODS), 4), strict=False):
            text = as_json(value, rng)
            reply = answer(schemas[key], text, method)
            assert (reply.text, reply.finish_reason) == (text, "stop"), (key, method)
            assert reply.token_ids == list(parrot("plain").script)


@pytest.mark.parametrize("name", SETS)
def test_valid_calls_come_back_token_for_token(name):
    rng = random.Random(name)
    count = 0
    for key, schema in schemas_in(name).items():
        values = [each for each in valid_values(schema, rng, 2) if isinstance(each, dict)]
        for value, family in zip(values, ["gemma", rng.choice(["qwen", "llama"])], strict=False):
            arguments = (in_gemmas_notation if family == "gemma" else as_json)(value, rng)
            method = rng.choice(list(METHODS))
            reply = call(family, schema, written(family, "run", arguments), method)
            assert reply.token_ids == list(parrot(family).script), (key, method, arguments)
            assert json.loads(reply.tool_calls[0]["arguments"]) == value, (key, arguments)
            count += 1
    assert count > len(schemas_in(name))


def spoiled(text, rng):
    at = rng.randrange(len(text) + 1)
    wrong = rng.choice(['"', "}", "]", ",", "x", "-", "\\", "99999", '"zz": 1,', "é", "\n", ""])
    return text[:at] + wrong + text[at + rng.choice([0, 1, 3, len(text)]) :]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "public")) for name in SETS],
)
def test_spoiled_values_and_noise_come_back_valid(name):
    rng = random.Random(name)
    for key, schema in schemas_in(name).items():
        validator = validator_of(schema)
        room = len(constraint(schema).shortest) + rng.choice([0, 16, 100])
        scripts = [spoiled(as_json(value, rng), rng) for value in valid_values(schema, rng, 1)]
        for script in [*scripts, rng.choices(range(6, 799), k=30)]:
            method = rng.choice(list(METHODS))
            reply = answer(schema, script, method, max_tokens=room, temperature=rng.choice([0, 1]))
            assert validator.is_valid(json.loads(reply.text)), (key, script, reply.text)


@pytest.mark.parametrize("family", ["gemma", "qwen", "nemotron"])
def test_spoiled_calls_come_back_valid(family):
    rng = random.Random(family)
    for key, schema in SCHEMAS.items():
        for value in valid_values(schema, rng, 2) if schema.get("type") == "object" else ():
            whole = written(family, "run", value)
            head = whole[: whole.index("run")]
            script = head + spoiled(whole.removeprefix(head), rng)
            reply = call(family, schema, script, rng.choice(list(METHODS)))
            assert reply.tool_calls, (key, script, reply.text)
            validator_of(schema).validate(json.loads(reply.tool_calls[0]["arguments"]))


DEEP = '{"bool": {"must": [{"term": {"colour": "green"}}]}}'
READ = record("offset", "limit", path=STRING, offset=INTEGER, limit=INTEGER)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (READ, '{"path": "c.txt", "limit": 20, "offset": 40}'),
        (INTEGER, "1234567890123456789"),
        ({"type": "object"}, DEEP),
        ({}, "[" * 60 + "]" * 60),
        (array(INTEGER, uniqueItems=True), "[11, 22, 33]"),
        (array(STRING, uniqueItems=True, minItems=1), '["red", "b"]'),
        (STRING | {"minLength": 1}, '"tea"'),
        ({"type": "number"}, "-1.50E+300"),
        (array(INTEGER), "[" + " " * 200 + "1]"),
    ],
)
def test_what_a_narrowed_schema_would_change_comes_through(schema, text, method):
    reply = answer(schema, text, method)
    assert (reply.text, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("schema", "script", "expected"),
    [
        (PERSON, '{"name": "Ada", "age": 31, "city": "Oslo"} Done.', None),
        (PERSON, '{"name": "Ada", "age": 31, "city": "Oslo", "pet": 1}', None),
        (PERSON, '{"name": "Ada", "age": 31, "city": "Oslo', None),
        (array(INTEGER, maxItems=2), "[1, 2, 3]", [1, 2]),
        ({"enum": ["green", "grey"]}, '"greenish"', "green"),
    ],
)
@pytest.mark.parametrize("method", METHODS)
def test_steering_keeps_what_was_right(schema, script, expected, method):
    expected = expected or {"name": "Ada", "age": 31, "city": "Oslo"}
    assert json.loads(answer(schema, script, method).text) == expected


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    bark: str


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize("script", ["", "Hello", '{"pet": 7}', '{"pet": {"lives": "nine"}}'])
def test_a_steered_union_has_the_tag_that_pydantic_needs(script):
    assert Home.model_validate_json(answer(Home.model_json_schema(), script).text)


def test_a_steered_string_has_the_usual_form_of_its_format():
    host = json.loads(answer(STRING | {"format": "hostname"}, f'"{"a" * 80}.com"').text)
    assert max(map(len, host.split("."))) == 63
    mail = json.loads(answer(STRING | {"format": "email"}, f'"{"a" * 80}@example.com"').text)
    assert re.fullmatch(r"[^@]{1,64}@.+\.[a-z]+", mail)


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"minLength": 400},
        STRING | {"pattern": "^.{1,500}$"},
        array(STRING, uniqueItems=True, minItems=2),
        array(INTEGER | {"minimum": 1, "maximum": 3}, uniqueItems=True, minItems=3),
        INTEGER | {"not": {"minimum": -3}},
    ],
)
def test_what_is_hard_to_meet_is_served(schema):
    jsonschema.validate(json.loads(answer(schema, "No.").text), schema)


@pytest.mark.parametrize("model", ["random-llada", "random-dream", "random-llada2", "random-qwen3"])
def test_noise_is_valid_under_every_rule_and_with_no_room_to_spare(model):
    runner = load_runner(FIXTURES / model)
    rng = random.Random(model)
    jobs = []
    for key, held in enumerate(map(constraint, SCHEMAS.values())):
        size = len(held.shortest) + rng.choice([0, 1, 20])
        rule = rng.choice([{}, {"threshold": 0.01}, {"remasking": "random"}, {"cache": "prefix"}])
        rule |= rng.choice([{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 2}])
        rule |= {"constraint": held, "stop_ids": (END,)}
        jobs.append(job([9, 8, 7], size, rng.choice([4, 16]), -(-size // 2), key, size + 9, **rule))
    plain = Loop(runner, jobs).run()
    for request, schema in zip(jobs, SCHEMAS.values(), strict=True):
        tokens = plain.canvases[request.key][: plain.reports[request.key][-1].settled]
        assert len(tokens) <= request.max_tokens + 1
        validator_of(schema).validate(json.loads(TOKENIZER.decode(tokens)))
    proposer = NgramProposer() if model == "random-qwen3" else None
    guessing = Loop(runner, jobs, controller=FixedController(3), proposer=proposer).run()
    assert guessing.canvases == plain.canvases


@pytest.mark.parametrize("rule", [{}, {"threshold": 0.5}, {"steps": 4}, {"temperature": 0.7}])
def test_a_trained_models_valid_reply_is_the_same_under_its_schema(demo, drafted, rule):
    rng = random.Random(0)
    count = 0
    for seed in range(6):
        for server in [demo] if rule.keys() - {"temperature"} else [demo, drafted]:
            body = {"prompt": tasks.to_json(rng)[0], "seed": seed, "max_tokens": 64} | rule
            free = server.generate(**body)
            held = server.generate(**body, json_schema=PERSON)
            jsonschema.validate(json.loads(held["text"]), PERSON)
            if re.fullmatch(r'{"name": "\w+", "age": [1-9]\d?, "city": "\w+"}', free["text"]):
                assert held["token_ids"] == free["token_ids"]
                count += 1
    assert count >= 3


def test_a_malformed_tool_is_refused_even_if_nobody_calls_it():
    with pytest.raises(InvalidRequest, match=r"tools\[0\] \(run\): \$.properties.a.type"):
        call("qwen", record(a={"type": "text"}), "Hello.", "causal")


def test_a_reply_that_its_budget_closes_is_valid_and_says_so(demo, drafted):
    for server in (demo, drafted):
        body = {"prompt": ADA, "json_schema": PERSON, "open_ended": True}
        whole = server.generate(**body)
        cut = server.generate(**body, max_tokens=whole["usage"]["completion_tokens"] - 2)
        jsonschema.validate(json.loads(cut["text"]), PERSON)
        assert (whole["finish_reason"], cut["finish_reason"]) == ("stop", "length")


def test_the_models_own_answer_comes_through(demo, drafted):
    for server in (demo, drafted):
        *_, reply = server.stream({"prompt": ADA, "json_schema": PERSON})
        assert json.loads(reply["text"]) == {"name": "Ada", "age": 31, "city": "Oslo"}
        reply = server.generate(prompt="Count from 3 to 9.", regex=r"(\d, ){3}\d!", max_tokens=32)
        assert re.fullmatch(r"(\d, ){3}\d!", reply["text"]) and reply["finish_reason"] == "stop"
    assert drafted.generate(prompt=ADA, json_schema=PERSON)["speculation"]["accepted"] > 10


def test_a_request_that_could_not_be_valid_is_refused_up_front(demo):
    for body, field in (
        ({"regex": r"\d{33}", "max_tokens": 32}, "max_tokens"),
        ({"regex": "a", "stop": "b"}, "stop"),
        ({"json_schema": {}, "max_nfe": 3}, "max_nfe"),
        ({"json_schema": {}, "regex": "a"}, "regex"),
        ({"json_schema": {"not": {}}}, "json_schema"),
    ):
        response = demo.post({"prompt": "a"} | body)
        assert response.status_code == 400 and response.json()["error"]["param"] == field
    body = {"prompt": "a", "regex": r"\d{33}", "max_tokens": 33}
    assert len(demo.post(body, "/v1/completions").json()["choices"][0]["text"]) == 33


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=1, le=30)


class Owner(BaseModel):
    """Somebody with pets."""

    name: str = Field(max_length=8)
    pets: list[Pet] = Field(min_length=1, max_length=2)
    verified: bool | None = None


@pytest.fixture(params=["mock", "demo"])
def url(request):
    return request.getfixturevalue(request.param).url + "/v1"


def test_openais_parse_and_forced_calls(url):
    body = {"model": "any", "messages": [{"role": "user", "content": ADA}]}
    tools = [
        {"type": "function", "function": {"name": m.__name__, "parameters": m.model_json_schema()}}
        for m in (Pet, Owner)
    ]
    with OpenAI(base_url=url, api_key="unused") as client:
        completions = client.chat.completions
        assert completions.parse(**body, response_format=Owner).choices[0].message.parsed.pets
        anything = completions.create(
            **body, response_format={"type": "json_object"}, max_tokens=40
        )
        assert isinstance(json.loads(anything.choices[0].message.content), dict)
        (choice,) = completions.create(**body, tools=tools, tool_choice="required").choices
        function = choice.message.tool_calls[0].function
        assert {"Pet": Pet, "Owner": Owner}[function.name].model_validate_json(function.arguments)
        assert choice.finish_reason == "tool_calls" and choice.message.content is None
        named = {"type": "function", "function": {"name": "Owner"}}
        with completions.stream(**body, tools=tools, tool_choice=named) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
        assert call.function.name == "Owner" and Owner.model_validate_json(call.function.arguments)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(url, method):
    model = ChatOpenAI(base_url=url, api_key="unused", model="any")
    assert isinstance(model.with_structured_output(Owner, method=method).invoke(ADA), Owner)


def test_openais_errors_name_its_own_fields(mock):
    unsupported = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
    for extra, field in (
        ({"response_format": unsupported}, "response_format"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "required", "tools": [{"type": "function"}]}, "tools"),
    ):
        body = {"messages": [{"role": "user", "content": "a"}]} | extra
        assert mock.post(body, "/v1/chat/completions").json()["error"]["param"] == field
