"""The checker accepts just what is valid, refuses by name, and does a bounded amount of work."""

import itertools
import json
import random
import re

import pytest

from engine import InvalidRequest
from engine.constraints import grammar
from engine.constraints.admission import checked_schema, is_valid
from engine.constraints.context import Context
from engine.constraints.grammar import Constraint
from engine.worker.lanes import constrained
from tests.support.families import parrot, written
from tests.support.fixtures import END, FIXTURES
from tests.support.instances import valid_values, validator_of
from tests.support.models import load_runner
from tests.support.schemas import (
    INTEGER,
    PERSON,
    SCHEMAS,
    STRING,
    array,
    collected,
    realistic_tools,
    record,
)
from tests.support.worker import Loop, constraint, job


def matches(regex, text):
    checker = Constraint(regex=regex).checker().feed(text.encode())
    return bool(checker and checker.is_complete)


def accepts(schema, text):
    return is_valid(checked_schema(schema, "json_schema"), text)


def work_for(held, text):
    checker = held.checker().feed_all(text.encode())
    assert checker.is_complete
    return checker.context.work


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", "é", ".", "[^a]", "[a-é]", "[\u07ff-👋]", r"\d", ""])
    form = rng.choice(
        ["{}{}", "{}{}", "({}|{})", "({})*{}", "({})+?{}", "({})?{}", "({}){{1,2}}{}"]
    )
    return form.format(random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth)))


def test_a_regex_matches_what_re_matches():
    rng = random.Random(0)
    texts = ["".join(t) for n in range(4) for t in itertools.product("ab1é\n\u0800👋", repeat=n)]
    usual = ["a|ab", "(ab)*", "^a$|^b$", "(?=.*1)(?!a).+", "(?i)A+", r"a\b.*", "(?<!a)b|.(?<=a)1"]
    for regex in [*usual, *(random_regex(rng) for _ in range(30))]:
        own = [text for text in texts if "é" not in text and "\u0800" not in text]
        own = own if r"\b" in regex else texts  # beyond ASCII, dialects disagree on words
        expected = list(filter(re.compile(regex).fullmatch, own))
        assert [text for text in own if matches(regex, text)] == expected, regex


def test_bounds_admit_every_number_within_and_nothing_outside():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(rng.sample(range(-1200, 1200, 3), 2))
        schema = {
            "type": rng.choice(["integer", "number"]),
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        for value in [edge + step for edge in (low, high, 0) for step in (-1, -0.5, 0, 0.5, 1)]:
            assert accepts(schema, str(value)) == validator_of(schema).is_valid(value)


@pytest.mark.parametrize("name", ["own", "public", "typed"])
def test_all_schemas_are_accepted_and_judge_each_others_values_as_jsonschema_does(name):
    rng = random.Random(name)
    schemas = SCHEMAS if name == "own" else collected(name)
    values = [value for each in schemas.values() for value in valid_values(each, rng, 2)]
    for key, schema in schemas.items():
        held = checked_schema(schema, "json_schema")
        validator = validator_of(schema)
        for value in rng.sample(values, 40):
            assert is_valid(held, json.dumps(value)) == validator.is_valid(value), (key, value)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (array({"const": 1}, uniqueItems=True, minItems=2), "uniqueItems"),
        (record(a=record(b={"$dynamicRef": "#x"})), r"\$.a.b: \$dynamicRef"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum, maximum"),
        (STRING | {"pattern": "^a{4}$", "maxLength": 3}, "pattern, maxLength"),
        (STRING | {"format": "date-time", "maxLength": 19}, "format, maxLength"),
        ({"allOf": [PERSON, record(a=STRING)]}, "name"),
        (record(next={"$ref": "#"}), "recursive"),
        ({"$ref": "other.json"}, "no schema within"),
        ({"type": "text"}, "type is not valid"),
        ("(?<=ab)c", "lookbehind"),
        (r"(a)\1", "back-reference"),
        ("a(", "no regular expression"),
        ("a{999999}", "too large"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequest, match=cause):
        constraint(schema)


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
    assert accepts(schema, good) and not accepts(schema, bad)


@pytest.mark.parametrize("regex", ["(a+)+b?", "(a|aa)*(a|b)*", "[ab]*a[ab]{30}", "(.*a){12}"])
def test_a_pattern_takes_work_that_is_linear_in_the_text(regex):
    short, long = (work_for(Constraint(regex=regex), "a" * length) for length in (300, 3000))
    assert long < 11 * short


def test_an_enum_takes_work_that_is_linear_in_its_size():
    def work(size):
        schema = checked_schema({"enum": [f"value {n}" for n in range(size)]}, "json_schema")
        return work_for(Constraint(schema), '"value 299"')

    assert work(3000) < 11 * work(300)


@pytest.fixture
def contexts(monkeypatch):
    """The contexts that are made from now on, each of which counts its checker's work."""
    made = []
    monkeypatch.setattr(grammar, "Context", lambda texts: made.append(Context(texts)) or made[-1])
    return made


def test_a_call_takes_the_same_work_among_ten_tools_as_among_256(contexts):
    def work(count, script):
        contexts.clear()
        _, reply = parrot("qwen").say(script, "causal", prompt="hi", tools=realistic_tools(count))
        assert reply.finish_reason == "stop"
        return sum(context.work for context in contexts)

    arguments = {"path": "a", "options": {"a": [1]}, "since": "2024-02-29T12:00:00Z"}
    script = written("qwen", realistic_tools(1)[0]["name"], arguments)
    assert work(256, script) == work(10, script) > 0
    assert work(256, "Hello.") < 10


def test_a_costly_schema_holds_up_no_other_request(monkeypatch, contexts):
    monkeypatch.setattr(constrained, "_CHECK_SECONDS_PER_TICK", 0)  # so that no clock decides
    operators = [record(**{f"op{n}": array({"$ref": "#"}, minItems=1)}) for n in range(12)]
    costly = constraint({"oneOf": [*operators, STRING | {"pattern": "[ab]*a[ab]{30}$"}]})
    jobs = [job([7], 64, 1, key=0, constraint=costly, stop_ids=(END,)), job([7], 8, 1, key=1)]
    loop = Loop(load_runner(FIXTURES / "random-qwen3"), jobs)
    work = [0]
    while not loop.scheduler.idle:
        loop.scheduler.step()
        work.append(contexts[-1].work)
        assert (1 in loop.finished) == (len(work) > 8)
    assert loop.finished == [1, 0]
    assert max(after - before for before, after in itertools.pairwise(work)) < 100_000
