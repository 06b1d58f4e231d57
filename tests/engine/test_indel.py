"""LLaDA2.2 routes by blocks, and inserts and deletes tokens.

The goldens are from its authors' router and decoding loop, given our random draws. Each survives
noise of 2e-4 on the logits, and `has` says whether it inserts, deletes or escapes from a loop.
"""

import random
import re

import pytest
import torch
from safetensors.torch import load_file

from engine.worker.lanes import caching
from engine.worker.methods.indel import InsertAndDelete
from model.spans import Grid, Span
from tests.support.families import parrot, written
from tests.support.fixtures import FIXTURES, derived, goldens
from tests.support.interpreter import DEVICE, KERNELS, needs_triton
from tests.support.models import load_runner, static_output
from tests.support.server import Server
from tests.support.worker import Loop, job

CASES = goldens("llada2.2")
DELETE, SPLIT = 755, 135


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return derived(tmp_path_factory.mktemp("indel"), "llada2.2")


@pytest.fixture(scope="module")
def server(folder):
    with Server("--model", folder, "--device", "cpu") as server:
        yield server


def as_job(case, key=0, **changes):
    request = {name: value for name, value in case["request"].items() if name != "ignore_eos"}
    defaults = {"editing_threshold": 0.0} | ({} if "steps" in request else {"threshold": 0.5})
    return job(**defaults | request | changes, key=key, room=200)


@pytest.mark.parametrize("kernels", KERNELS)
def test_logits_match_the_reference(untried, folder, kernels):
    golden = load_file(FIXTURES / "llada2.2.safetensors")
    ids = golden["input_ids"][0].tolist()
    runner = load_runner(folder, device=DEVICE if kernels == "triton" else "cpu", kernels=kernels)
    # The span before it ends in part of a block, whose experts must not leak into the next.
    spans = [Span([9, 8, 7], 0, [0], grid=Grid(8)), Span(ids, 0, range(len(ids)), grid=Grid(8))]
    torch.testing.assert_close(runner.logits(spans)[1:].cpu(), golden["logits"], atol=1e-4, rtol=0)


@needs_triton
def test_the_padding_of_a_graph_takes_no_part_in_routing(untried, folder):
    golden = load_file(FIXTURES / "llada2.2.safetensors")
    options = {"device": DEVICE, "kernels": "triton", "capture": static_output, "graph_rows": 16}
    runner = load_runner(folder, **options)
    runner.forward = None  # so that the pass must be a replay
    runner.run([Span(golden["input_ids"][0, :8].tolist(), 0, range(8), grid=Grid(8))])
    logits = runner.last_logits(slice(0, 8)).cpu()
    torch.testing.assert_close(logits[:, 6:], golden["logits"][:8, 6:], atol=1e-4, rtol=0)


def test_tokens_are_the_authors_alone_and_in_a_batch(server, threads):
    assert {kind for case in CASES for kind in case["has"]} == {"insert", "delete", "loop"}
    alone = [server.generate(**case["request"]) for case in CASES]
    together = threads.map(lambda case: server.generate(**case["request"]), CASES)
    expected = [case["canvas"] for case in CASES]
    assert [reply["token_ids"] for reply in (*alone, *together)] == expected * 2


def test_the_goldens_that_loop_depend_on_the_escape(folder, monkeypatch):
    monkeypatch.setattr(InsertAndDelete, "_escape_loop", lambda *_: None)
    cases = [case for case in CASES if "loop" in case["has"]]
    loop = Loop(load_runner(folder), [as_job(case, key) for key, case in enumerate(cases)]).run()
    assert any(loop.canvases[key][:16] != case["canvas"] for key, case in enumerate(cases))


@pytest.mark.parametrize("how", ["eager", "no cache", "pieces"])
def test_no_way_of_running_changes_the_tokens(folder, how, monkeypatch):
    if how == "pieces":
        monkeypatch.setattr(caching, "PREFILL_CHUNK", 5)
        monkeypatch.setattr(caching, "RESERVE_AHEAD", 3)
    changes = {"cache": "none"} if how == "no cache" else {}
    jobs = [as_job(case, key, **changes) for key, case in enumerate(CASES)]
    loop = Loop(load_runner(folder, eager=how == "eager"), jobs, cache_tokens=130).run()
    assert [loop.canvases[key][:16] for key in range(len(CASES))] == [c["canvas"] for c in CASES]


def test_a_sampled_stream_takes_nothing_back_and_equals_the_solo_reply(server, threads):
    rng = random.Random(0)
    requests = [
        {
            "prompt": [rng.choice([DELETE, SPLIT, 9, 614, 347]) for _ in range(rng.randint(1, 12))],
            "max_tokens": 16,
            "temperature": 1.0,
            "editing_threshold": 0.15,
            "repetition_penalty": rng.choice([1, 1.2]),
            "logit_bias": {str(rng.choice([DELETE, SPLIT])): 4},
            "top_logprobs": 1,
            "seed": seed,
        }
        for seed in range(8)
    ]
    streams = threads.map(lambda r: server.stream(r | {"stream_mode": "block_append"}), requests)
    for request, (*appends, final) in zip(requests, list(streams), strict=True):
        assert final["token_ids"] == server.generate(**request)["token_ids"]
        assert [token for each in appends for token in each["token_ids"]] == final["token_ids"]
        assert "".join(each["text"] for each in appends) == final["text"]
        assert {DELETE, SPLIT}.isdisjoint(final["token_ids"])
        assert [each["id"] for each in final["tokens"]] == final["token_ids"]


def test_a_constrained_reply_matches(server):
    pattern = r"\[\d{3}(, (apple|moon|\d+)){2,4}\]"
    for seed, case in enumerate(CASES[:6]):
        request = {"prompt": case["request"]["prompt"], "max_tokens": 32, "regex": pattern}
        reply = server.generate(**request, temperature=seed % 2, seed=seed)
        assert re.fullmatch(pattern, reply["text"])


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"block_length": 12}, "multiple of 8"), ({"factor": 1}, "factor does not apply to LLaDA2.2")],
)
def test_what_it_cannot_honour_is_refused_by_name(server, fields, words):
    response = server.post({"prompt": "hi", "max_tokens": 24} | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_tools_are_declared_in_typescript_and_calls_are_numbered_in_the_history():
    properties = {
        "unit": {"enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer"}, "maxItems": 3},
        "where": {"type": "string", "description": "A city."},
    }
    schema = {"type": "object", "properties": properties, "required": ["where"]}
    tools = [{"name": "weather", "description": "Gives the forecast.", "parameters": schema}]
    call = {"id": "abc", "function": {"name": "weather", "arguments": '{"where": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abc", "content": "3"},
    ]
    script = written("kimi", "weather", {"days": [1], "where": "Bergen"})
    _, reply = parrot("kimi").say(script, "indel", messages=messages, tools=tools)
    assert [each["arguments"] for each in reply.tool_calls] == ['{"days": [1], "where": "Bergen"}']
    assert "<|tool_call_begin|>functions.weather:0<|" in parrot("kimi").prompt
    declared = """// Gives the forecast.
type weather = (_: {
  // A city.
  where: string,
  // maxItems: 3
  days?: Array<number>,
  // Default: "C"
  unit?: "C" | "F"
}) => any;"""
    assert declared in parrot("kimi").prompt
