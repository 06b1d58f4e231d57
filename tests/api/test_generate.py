"""/generate gives replies of the documented shape, and refuses bad requests by name."""

import json

import pytest

from api.http.bodies import MAX_BODY_BYTES
from engine import SamplingParams, validate_params
from engine.params.fields import FIELDS
from tests.support.fixtures import END_OF_TURN
from tests.support.server import Server

COUNT = "Count from 3 to 9."
NUMBERS = [
    name
    for name, field in FIELDS.items()
    if field["kind"].schema.get("type") in ("integer", "number")
]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_a_reply_is_complete(demo):
    reply = demo.generate(prompt=COUNT, model="anything", steps=None, seed=7)
    assert (reply["model"], reply["text"], reply["finish_reason"]) == (
        "demo",
        "3, 4, 5, 6, 7, 8, 9",
        "stop",
    )
    assert reply["full_token_ids"][:14] == [*reply["token_ids"], END_OF_TURN]
    assert reply["full_text"].startswith("3, 4, 5, 6, 7, 8, 9<|eot_id|>")
    assert reply["usage"] == {"prompt_tokens": 18, "completion_tokens": 13, "total_tokens": 31}
    assert 0 < reply["nfe"] <= 32  # of 128: it stopped early
    assert set(reply["timings"]) == {"queue_s", "first_token_s", "generate_s", "tokens_per_second"}
    resolved = {"max_tokens": 128, "block_length": 32, "steps": 128, "cache": "dual", "seed": 7}
    assert reply["params"].items() >= resolved.items()
    assert demo.generate(prompt=COUNT, **reply["params"])["text"] == reply["text"]
    assert demo.generate(messages=[{"role": "user", "content": COUNT}])["text"] == reply["text"]


@pytest.mark.parametrize("prompt", ["Hello", "it's <b>é</b>\n<|eot_id|>", "word " * 500])
def test_the_mock_echoes(mock, prompt):
    assert mock.generate(prompt=prompt)["text"] == f"Mock response for: '{prompt}'"
    chat = [{"role": "user", "content": "first"}, {"role": "user", "content": prompt}]
    assert mock.generate(messages=chat)["text"] == f"Mock response for: '{prompt}'"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"max_tokens": 100},
            "max_tokens (100) must be divisible by block_length (32). Use 96 or 128, or set "
            "open_ended to true, which takes any number",
        ),
        ({"steps": 10}, "steps (10) must be divisible by num_blocks (4) [max_tokens/block_length]"),
    ],
)
def test_the_divisibility_errors_read_exactly(mock, fields, message):
    assert refusal(mock.post({"prompt": "hi"} | fields))["message"] == message
    assert validate_params(SamplingParams(prompt="hi", **fields)) == message


def test_steps_are_unused_under_a_threshold(mock):
    assert mock.generate(prompt="hi", steps=10, threshold=0.9)["params"]["steps"] is None


@pytest.mark.parametrize("name", NUMBERS)
def test_a_bad_number_names_its_field(mock, name):
    bad = [
        "-1" if FIELDS[name]["kind"].schema.get("minimum", 0) >= 0 else "-3",
        "true",
        "NaN",
        "Infinity",
        "1e999",
        "9" * 400,
        '"8"',
        "[8]",
    ]
    bad += ["1.5"] * (FIELDS[name]["kind"].schema["type"] == "integer")
    bad += ["0"] * (name in ("max_tokens", "block_length", "steps", "threshold", "max_nfe"))
    for value in bad:
        error = refusal(
            mock.call("POST", "/generate", data=f'{{"prompt": "hi", "{name}": {value}}}')
        )
        assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "prompt", "required"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": " \n"}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": 5}, "prompt", "a string or a list"),
        ({"prompt": [1, 799]}, "prompt", "799, but ids end at 798"),
        ({"prompt": [1, -1]}, "prompt", "prompt[1]"),
        ({"prompt": [True]}, "prompt", "prompt[0]"),
        ({"prompt": "a\ud800"}, "prompt", "surrogate"),
        ({"prompt": "a", "stop": ["\udfff"]}, "stop", "surrogate"),
        ({"prompt": "a", "stop": ""}, "stop", "1 to 256 characters"),
        (
            {"prompt": [9] * 4000},
            "max_tokens",
            "(4000 tokens) plus max_tokens (128) is 4128, which is past the model's context (4096)",
        ),
        ({"prompt": "a", "cache": "both"}, "cache", "dual, prefix, none"),
        ({"prompt": "a", "raw": "yes"}, "raw", "true or false"),
        ({"prompt": "a", "max_token": 5}, "max_token", "did you mean max_tokens?"),
        ({"prompt": "a", "request_id": "a\nb"}, "request_id", "letters"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "prompt", "not both"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": ["a"]}, "messages", "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages", "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages", "surrogate"),
    ],
)
def test_bad_input_is_refused_and_the_worker_never_sees_it(demo, body, param, words):
    before = demo.health()["worker_pid"], demo.metric("unmask_queue_seconds_count")
    error = refusal(demo.post(body))
    assert error["param"] == param and words in error["message"]
    assert (demo.health()["worker_pid"], demo.metric("unmask_queue_seconds_count")) == before


def test_a_request_may_fill_the_context_exactly(noise):
    reply = noise.generate(prompt=[9] * 4094, max_tokens=2, block_length=2, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 4096


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",', "line 1 column 16"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt": ' + b"[" * 500 + b"]" * 500 + b"}", "prompt[0]"),
        (b'["a"]', "must be an object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a", "seed": ' + b"9" * 9999 + b"}", "seed"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
    ],
    ids=range(8),
)
def test_a_broken_body_is_explained(mock, raw, words):
    assert words in refusal(mock.call("POST", "/generate", data=raw))["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content_type", ["text/plain", "application/x-www-form-urlencoded"])
def test_a_body_is_json_however_it_was_saved(mock, encoding, content_type):
    body = '{\r\n"prompt": "é世", "max_tokens": 64.0}\r\n'.encode(encoding)
    reply = mock.call("POST", "/generate", data=body, headers={"Content-Type": content_type})
    assert reply.json()["text"] == "Mock response for: 'é世'"


def test_a_body_past_the_limit_gets_413_chunked_or_not(mock):
    body = json.dumps({"prompt": "a" * MAX_BODY_BYTES}).encode()
    for data in (body, iter([body[:100], body[100:]])):
        assert (
            str(MAX_BODY_BYTES)
            in refusal(mock.call("POST", "/generate", data=data), 413)["message"]
        )


def test_unknown_routes_and_methods_get_the_same_error_shape(mock):
    assert "/openapi.json" in refusal(mock.call("GET", "/nowhere"), 404)["message"]
    response = mock.call("GET", "/generate")
    assert refusal(response, 405) and "POST" in response.headers["Allow"]


def test_server_defaults_yield_to_the_request():
    defaults = json.dumps({"threshold": 0.5, "block_length": 16, "temperature": 1})
    with Server("--mock", "--default-params", defaults, "--cache-tokens", 200) as server:
        params = server.generate(prompt="hi")["params"]
        assert (params["threshold"], params["block_length"], params["temperature"]) == (0.5, 16, 1)
        params = server.generate(prompt="hi", steps=8, temperature=0)["params"]
        assert (params["threshold"], params["steps"], params["temperature"]) == (None, 8, 0)
        assert (
            "--cache-tokens (200)"
            in refusal(server.post({"prompt": "hi", "max_tokens": 256}))["message"]
        )
