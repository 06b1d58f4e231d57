"""Replies that always follow their schema or regex."""

import itertools
import json
import random
import re
from contextlib import suppress
from typing import Literal

import jsonschema
import numpy as np
import pytest
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel, Field

from engine import EngineError, InvalidRequest, SamplingParams
from engine.canvas import OPEN
from engine.constraints import compiler, strings
from engine.constraints.drafts import violation
from engine.constraints.grammar import compile_grammar
from engine.constraints.regex import compile_regex
from engine.constraints.task import Task
from engine.constraints.text import DEAD
from engine.params.resolution import resolve
from engine.proposers.ngram import NgramProposer
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.speculation.controller import FixedController
from tests.support.fixtures import CONFIGS, DEMO, END, FIXTURES
from tests.support.models import load_runner
from tests.support.parrot import Parrot
from tests.support.schemas import INTEGER, PERSON, SCHEMAS, STRING, array, automaton_of, record
from tests.support.server import wait_for
from tests.support.worker import Loop, job

TOKENIZER = Tokenizer(DEMO)
SPELLINGS = TOKENIZER.spellings(799)
ADA = "Write JSON: Ada is 31 years old and lives in Oslo."


def matches(automaton, text):
    state = automaton.start
    for byte in text.encode():
        state = automaton.next[state, automaton.kinds[byte]]
    return bool(automaton.accepting[state])


def text_automaton(schema):
    return compile_grammar(Task(schema))[0]


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", "é", ".", "[^a]", "[a-é]", "[\u07ff-👋]", r"\d", ""])
    form = rng.choice(
        ["{}{}", "{}{}", "({}|{})", "({})*{}", "({})+?{}", "({})?{}", "({}){{1,2}}{}"]
    )
    return form.format(random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth)))


def test_unique_strings_come_through_and_spoil_no_later_schema():
    strings.strings.cache_clear()  # as on a fresh server
    parrot = Parrot(TOKENIZER)
    unique = {"type": "array", "items": STRING, "uniqueItems": True, "minItems": 1}
    for schema, text in [(unique, '["red", "b"]'), (STRING | {"minLength": 1}, '"tea"')]:
        _, reply = parrot.say(text, "causal", prompt="Write.", json_schema=schema)
        assert reply.text == text


def test_the_automaton_matches_what_re_matches():
    rng = random.Random(0)
    texts = ["".join(t) for n in range(4) for t in itertools.product("ab1é\n\u0800👋", repeat=n)]
    for pattern in ["a|ab", "(ab)*", "^a$|^b$", *(random_regex(rng) for _ in range(80))]:
        automaton = compile_regex(pattern)
        assert [t for t in texts if matches(automaton, t)] == list(
            filter(re.compile(pattern).fullmatch, texts)
        )


def test_a_class_holds_just_its_characters_in_every_length_of_utf8():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(
            rng.randrange(0x80, rng.choice([0x900, 0x11000, 0x110000])) for _ in range(2)
        )
        automaton = compile_regex(f"[\\U{low:08x}-\\U{high:08x}]")
        for code in {low - 1, low, high, high + 1, *rng.sample(range(0x110000), 30)}:
            if not 0xD800 <= code <= 0xDFFF:
                assert matches(automaton, chr(code)) == (low <= code <= high)


def test_bounds_admit_every_whole_number_within_and_nothing_outside():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(rng.sample(range(-1200, 1200, 3), 2))
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema, whole = dict(zip(names, (low, high), strict=True)), rng.random() < 0.5
        schema["type"] = "integer" if whole else "number"
        automaton, valid = text_automaton(schema), jsonschema.Draft202012Validator(schema).is_valid
        near = [edge + step for edge in (low, high, 0) for step in (-1, -0.5, 0, 0.5, 1)]
        for value in [*near, *rng.sample(range(-1300, 1300), 60)]:
            assert matches(automaton, str(value)) == valid(value)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_walk_through_a_schemas_automaton_is_valid(name):
    automaton, rng = text_automaton(SCHEMAS[name]), random.Random(0)
    validator = jsonschema.Draft202012Validator(
        SCHEMAS[name], format_checker=jsonschema.FormatChecker()
    )
    for _ in range(25):
        state, text = automaton.start, bytearray()
        while not automaton.accepting[state] or (
            automaton.next[state].any() and rng.random() < 0.6
        ):
            row = automaton.next[state][automaton.kinds]
            state = rng.choice(sorted(set(row.tolist()) - {DEAD}))
            text.append(rng.choice(np.flatnonzero(row == state)))
        is_counted = "maxLength" in json.dumps(SCHEMAS[name]) or "maxItems" in str(SCHEMAS[name])
        for error in validator.iter_errors(json.loads(text)):  # a cursor does the counting
            assert is_counted and error.validator in ("maxLength", "maxItems")


def test_the_search_finds_the_best_path_that_can_still_close():
    spellings, rng = [b"", b"a", b"b", b"ab", b"c"], np.random.default_rng(0)
    automaton = automaton_of("(ab)+c{3}|b{1,2}", spellings, [0])

    def is_valid(tokens):
        cut = [*tokens, 0].index(0)
        return not any(tokens[cut:]) and re.fullmatch(
            b"(ab)+c{3}|b{1,2}", b"".join(spellings[t] for t in tokens)
        )

    whole = [path for path in itertools.product(range(5), repeat=6) if is_valid(path)]
    for _ in range(40):
        scores, pinned = (
            rng.normal(size=(4, 5)).astype(np.float32),
            whole[rng.integers(len(whole))][2],
        )
        best = max(
            (p[:4] for p in whole if p[2] == pinned),
            key=lambda p: scores[[0, 1, 3], [p[0], p[1], p[3]]].sum(),
        )
        by_class = np.full((3, automaton.class_count), -np.inf, np.float32)
        by_class[:, automaton.classes] = scores[[0, 1, 3]]
        guide = automaton.for_block(automaton.start, [OPEN, OPEN, pinned, OPEN], 6)
        allowed = guide.allowed(lambda _, by_class=by_class: by_class)[:, automaton.classes]
        assert np.where(allowed, scores[[0, 1, 3]], -np.inf).argmax(1).tolist() == [
            best[0],
            best[1],
            best[3],
        ]


@pytest.fixture(scope="module")
def automata():
    return {name: automaton_of(schema, SPELLINGS, [END]) for name, schema in SCHEMAS.items()}


@pytest.mark.parametrize("model", ["random-llada", "random-dream", "random-llada2", "random-qwen3"])
def test_noise_is_valid_under_every_rule_and_with_no_room_to_spare(automata, model):
    runner, rng, jobs = load_runner(FIXTURES / model), random.Random(model), []
    for key, automaton in enumerate(automata.values()):
        size, block = automaton.shortest + rng.choice([0, 1, 20]), rng.choice([4, 16])
        rule = rng.choice([{}, {"threshold": 0.01}, {"remasking": "random"}, {"cache": "prefix"}])
        rule |= rng.choice(
            [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 2, "top_p": 0.5}]
        )
        jobs.append(
            job(
                [9, 8, 7],
                size,
                block,
                -(-size // 2),
                key,
                size + 9,
                automaton=automaton,
                stop_ids=(END,),
                **rule,
            )
        )
    plain = Loop(runner, jobs).run()
    assert not plain.failures
    for request, schema in zip(jobs, SCHEMAS.values(), strict=True):
        tokens = [*plain.canvases[request.key][: request.max_tokens], END]
        jsonschema.validate(json.loads(TOKENIZER.decode(tokens[: tokens.index(END)])), schema)
    proposer = NgramProposer() if model == "random-qwen3" else None
    assert (
        Loop(runner, jobs, controller=FixedController(3), proposer=proposer).run().canvases
        == plain.canvases
    )


@pytest.mark.parametrize(
    "schema, cause",
    [
        (array(STRING, uniqueItems=True, minItems=2), "uniqueItems"),
        (record(a=record(b={"$dynamicRef": "#x"})), r"\$.a.b: \$dynamicRef"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no number"),
        (STRING | {"pattern": "^a{4}$", "maxLength": 3}, "no text can match"),
        ({"type": "integer", "not": {"minimum": 3}}, "not, oneOf or if"),
        ({"allOf": [PERSON, record(a=STRING)]}, "name"),
        (record(next={"$ref": "#"}), "recursive"),
        ({"$ref": "other.json"}, "no schema within"),
        ({"type": "text"}, "type is not valid"),
        ("a(?=b)", "lookaround"),
        (r"(a)\1", "back-reference"),
        ("(?i)a", "flag i"),
        ("a(", "no regular expression"),
        ("a{999999}", "too large"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequest, match=cause):
        automaton_of(schema, SPELLINGS, [END])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"pattern": r"\S"}, '"Paris"', '" "'),
        (STRING | {"pattern": "^[A-Z]"}, '"Paris"', '"paris"'),
        ({"const": 10**40 + 7}, str(10**40 + 7), str(10**39)),
        ({"type": "number", "minimum": 0.01}, "0.01", "0.009"),
        ({"type": "number", "multipleOf": 0.01}, "19.99", "19.995"),
        (INTEGER | {"multipleOf": 5}, "125", "126"),
        (STRING | {"format": "duration"}, '"P3DT2H"', '"3 days"'),
        (STRING | {"format": "date"}, '"2024-02-28"', '"2024-02-31"'),
        (SCHEMAS["tree"], '{"value": 1, "children": [{"value": 2, "children": []}]}', "{}"),
        ({"anyOf": [INTEGER, {"$dynamicRef": "#x"}]}, "1", '"a"'),
    ],
)
def test_a_schema_keeps_what_people_mean_by_it(schema, good, bad):
    automaton = text_automaton(schema)
    assert matches(automaton, good) and not matches(automaton, bad)


def test_a_large_limit_takes_no_more_states():
    small, large = (
        text_automaton(array(STRING | {"maxLength": most}, maxItems=most)) for most in (500, 10**6)
    )
    assert len(small.next) == len(large.next) < 100


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the collected schemas")
@pytest.mark.parametrize(("kind", "least"), [("public", 92), ("typed", 36)])
def test_real_schemas_are_accepted_and_noise_is_valid_under_them(kind, least):
    accepted = []
    for schema in json.loads((CONFIGS.parent / "schemas" / f"{kind}.json").read_text()).values():
        with suppress(InvalidRequest):
            accepted.append((schema, automaton_of(schema, SPELLINGS, [END])))
    assert len(accepted) >= least
    jobs = [
        job([9], each.shortest + 24, 1, key=key, automaton=each, stop_ids=(END,), temperature=2.0)
        for key, (_, each) in enumerate(accepted)
        if each.shortest < 200
    ]
    canvases = Loop(load_runner(FIXTURES / "random-qwen3"), jobs).run().canvases
    for key, tokens in canvases.items():
        assert violation(accepted[key][0], TOKENIZER.decode(tokens)) is None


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


def test_compiling_is_bounded_shared_and_stalls_nobody(threads, monkeypatch):
    runs, run = [], compiler.Compiler._run
    monkeypatch.setattr(
        compiler.Compiler, "_run", lambda self, *work: runs.append(work) or run(self, *work)
    )
    prompter = Prompter(TOKENIZER, 799)

    def encode(regex):
        return prompter.encode(*resolve(SamplingParams(prompt="a", regex=regex), {})).automaton

    assert len(set(threads.map(encode, ["ab+"] * 4))) == 1
    explosive = threads.submit(encode, "[ab]*a[ab]{30}")
    wait_for(lambda: len(runs) == 2)
    assert encode("ab+").shortest == 1 and not explosive.done() and len(runs) == 2
    with pytest.raises(InvalidRequest, match=r"regex: it (is too large|did not compile)"):
        explosive.result()


def test_work_that_nobody_wants_is_stopped_and_small_schemas_do_not_wait(threads):
    prompter, is_wanted = Prompter(TOKENIZER, 799), [True]

    def encode(regex):
        asked = resolve(SamplingParams(prompt="a", regex=regex), {})
        return prompter.encode(*asked, lambda: is_wanted[0])

    large = [threads.submit(encode, f"[ab]*a[ab]{{{n}}}" + "c" * 9000) for n in (29, 30, 31)]
    wait_for(lambda: sum(bool(w.helper) for w in list(prompter.compiler._unfinished)) == 2)
    assert encode("small").automaton
    is_wanted[0] = False
    assert all(isinstance(each.exception(), EngineError) for each in large)
    wait_for(lambda: not prompter.compiler._unfinished, 10)


def test_a_reply_that_broke_its_schema_would_be_caught():
    assert violation(PERSON, '{"name": "", "age": 1, "city": ""}') is None
    assert "120" in violation(PERSON, '{"name": "", "age": 121, "city": ""}')
    assert violation(PERSON, "{")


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
