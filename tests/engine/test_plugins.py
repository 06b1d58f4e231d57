"""A plugin's rule decides what each step commits, and a trajectory shows every step."""

import math
import re

import pytest

from engine import EngineUnavailable, InvalidRequest, LLMEngine
from engine.frontend.requests import trajectory
from tests.conftest import EXACT
from tests.support.fixtures import MASK, RANDOM_LLADA, ROOT, derived, golden_cases, goldens
from tests.support.server import Server, ask, has_torch

RULES = ROOT / "tests" / "support" / "rules.py"
EXAMPLE = ROOT / "docs" / "localleap.py"
SHORT = {"prompt": [9, 8, 7], "max_tokens": 8, "block_length": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    flags = ["--plugin", RULES, "--plugin", EXAMPLE, "--self-speculation", "4"]
    with Server("--model", RANDOM_LLADA, *flags, *EXACT) as server:
        yield server


def restated(request):
    own = {name: value for name, value in request.items() if name not in ("threshold", "steps")}
    return own | {"rule": "restated", "rule_params": {"threshold": request["threshold"]}}


def failure(server, **fields):
    response = server.post(SHORT | fields)
    assert response.status_code != 200
    return response.status_code, response.json()["error"]["message"]


def test_the_worker_reports_its_rules_and_the_parent_never_imports_them(server):
    rules = server.health()["rules"]
    assert rules["localleap"] == {"anchor": 0.9, "relaxed": 0.75, "radius": 4}
    assert not any(has_torch(each) for each in server.family() if each != server.worker())


def test_a_restated_threshold_gives_the_published_tokens_alone_and_in_a_batch(server, threads):
    cases = [case for case in golden_cases("random-llada") if case["request"].get("threshold")]
    alone = [server.generate(**restated(case["request"])) for case in cases]
    together = threads.map(lambda case: server.generate(**restated(case["request"])), cases)
    expected = [case["canvas"] for case in cases]
    assert len(cases) > 2 and [reply["token_ids"] for reply in (*alone, *together)] == expected * 2


@pytest.mark.parametrize("name", ["llada2.1", "nemotron", "fast-dllm"])
def test_it_does_so_under_the_other_methods_that_unmask(tmp_path, name):
    cases = [case for case in goldens(name) if case["request"].get("threshold")]
    with LLMEngine(derived(tmp_path, name), device="cpu", plugin=[str(RULES)]) as engine:
        replies = [ask(engine, **restated(case["request"])).token_ids for case in cases]
    assert cases and replies == [case["canvas"] for case in cases]


def test_a_stream_shows_each_step_of_the_rule(server):
    request = SHORT | {"max_tokens": 4, "rule": "rightmost", "rule_params": {"count": 3}}
    steps = server.generate(**request, trajectory=True)["trajectory"]
    assert [step["token_ids"].count(None) for step in steps] == [1, 0]
    assert steps[0]["token_ids"][0] is None
    *appends, final = server.stream(request | {"stream_mode": "block_append"})
    assert [token for each in appends for token in each["token_ids"]] == steps[-1]["token_ids"]
    assert final["token_ids"] == steps[-1]["token_ids"]


def test_a_rule_reads_entropies_and_top_logprobs(server):
    built_in = server.generate(**SHORT, remasking="entropy")
    assert server.generate(**SHORT, rule="lowest_entropy")["token_ids"] == built_in["token_ids"]
    reply = server.generate(**SHORT, rule="runner_up", trajectory=True, top_logprobs=2)
    firsts = [step["candidates"][0] for step in reply["trajectory"]]
    assert reply["token_ids"] == [each["top_logprobs"][1]["id"] for each in firsts]
    assert not any(each["committed"] for each in firsts)


def test_each_request_has_its_own_state_and_an_impure_rule_sees_no_guess(server, threads):
    def count_from(first):
        return server.generate(**SHORT, rule="counting", rule_params={"first": first})

    for first, reply in zip(
        range(20, 80, 10), threads.map(count_from, range(20, 80, 10)), strict=True
    ):
        assert reply["token_ids"] == list(range(first, first + 8)) and reply["nfe"] == 8


def test_a_pure_rule_is_run_on_guesses_which_saves_passes(server):
    request = SHORT | {"max_tokens": 32, "block_length": 16}
    reply = server.generate(**request, rule="restated", rule_params={"threshold": 2})
    assert reply["token_ids"] == server.generate(**request)["token_ids"] and reply["nfe"] < 32


def test_a_rule_that_revises_masks_again_and_a_stream_takes_nothing_back(server):
    request = SHORT | {"rule": "second_thoughts"}
    steps = server.generate(**request, trajectory=True)["trajectory"]
    assert [step["token_ids"][0] for step in steps] == [20, None, 30, 30] * 2
    *appends, _ = server.stream(request | {"stream_mode": "block_append"})
    assert [token for each in appends for token in each["token_ids"]] == [30, 20, 20, 20] * 2


def test_a_constraint_holds_under_a_rule(server):
    reply = server.generate(prompt=[9], max_tokens=32, regex=r"\d{3}-\d{2}", rule="rightmost")
    assert re.fullmatch(r"\d{3}-\d{2}", reply["text"])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([], "has not finished a block in 5 steps"),
        (None, "returned None"),
        ([4], "position 4, which is not in block.candidates"),
        ([-1], "position -1"),
        ([0], "register with revises=True"),
        ([0.5], "0.5 where a position was expected"),
        (3, "raised TypeError"),
        ({"token": 799}, "799, which is not a token"),
        ({"token": MASK}, "5, which is not a token"),
    ],
)
def test_a_bad_result_fails_its_request_with_the_cause(server, value, words):
    assert words in failure(server, rule="returns", rule_params={"value": value})[1]


def test_an_exception_fails_its_request_alone(server, threads):
    expected = server.generate(**SHORT)["token_ids"]
    worker = server.worker()
    others = [threads.submit(server.generate, **SHORT) for _ in range(6)]
    _, message = failure(server, rule="raises")
    assert re.search(r"raises raised ZeroDivisionError.*\(rules.py, line \d+\)", message)
    assert "cannot use block.state" in failure(server, rule="pure_with_state")[1]
    assert [each.result()["token_ids"] for each in others] == [expected] * 6
    assert server.worker() == worker


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rule": "os.system"}, "rightmost"),
        ({"rule": "rightmost", "rule_params": {"cuont": 2}}, "cuont"),
        ({"rule": "counting"}, "first"),
        ({"rule_params": {"count": 2}}, "rule_params"),
        ({"rule": "rightmost", "threshold": 0.5}, "threshold"),
    ],
)
def test_a_request_that_misnames_something_is_refused(server, fields, words):
    status, message = failure(server, **fields)
    assert status == 400 and words in message


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1", "registers no rule"),
        ("def broken(", "SyntaxError"),
        ("import absent_package", r"absent_package.*\(mine.py, line 1\)"),
        ("from engine import register_rule\n@register_rule\ndef f(block): ...", "a name"),
    ],
)
def test_a_plugin_that_cannot_load_stops_the_start(tmp_path, source, words):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(EngineUnavailable, match=words):
        LLMEngine(mock=True, plugin=[str(tmp_path / "mine.py")]).__enter__()


def test_the_mock_runs_a_module_as_a_plugin_on_the_openai_routes():
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "trajectory": True}
    with Server("--mock", "--plugin", "tests.support.rules") as server:
        reply = server.post(body | {"rule": "rightmost"}, "/v1/chat/completions").json()
    first = reply["trajectory"][0]["token_ids"]
    assert set(first[:-1]) == {None} and first[-1] is not None


def test_the_documented_example_commits_the_neighbours_of_anchors(server):
    params = {"anchor": 0.4, "relaxed": 0.15, "radius": 2}
    request = SHORT | {"max_tokens": 32, "block_length": 16, "trajectory": True}
    leaps = 0
    for step in server.generate(**request, rule="localleap", rule_params=params)["trajectory"]:
        anchors = [each["position"] for each in step["candidates"] if each["confidence"] >= 0.4]
        for each in step["candidates"] if anchors else ():
            is_near = min(abs(each["position"] - anchor) for anchor in anchors) <= 2
            assert each["committed"] == (is_near and each["confidence"] >= 0.15)
            leaps += each["committed"] and each["confidence"] < 0.4
    assert leaps


def test_a_trajectory_has_every_step_with_the_candidates_that_lost(server):
    reply = server.generate(**SHORT, trajectory=True, top_logprobs=1)
    steps = reply["trajectory"]
    assert [(each["step"], each["offset"]) for each in steps] == [
        (number + 1, number // 4 * 4) for number in range(8)
    ]
    for step in steps:
        candidates = step["candidates"]
        (winner,) = [each for each in candidates if each["committed"]]
        assert len(candidates) == step["token_ids"].count(None) + 1
        assert winner["confidence"] == max(each["confidence"] for each in candidates)
        assert reply["token_ids"][winner["position"]] == winner["id"]
        assert math.exp(winner["top_logprobs"][0]["logprob"]) == pytest.approx(
            winner["confidence"], rel=1e-3
        )


def test_a_trajectory_past_its_limit_is_an_error_that_says_what_fits(monkeypatch):
    monkeypatch.setattr(trajectory, "MAX_ITEMS", 12)
    with LLMEngine(mock=True) as engine:
        with pytest.raises(InvalidRequest, match="max_nfe to 4"):
            ask(engine, **SHORT, trajectory=True)
        assert len(ask(engine, **SHORT, trajectory=True, max_nfe=4).trajectory) == 4
