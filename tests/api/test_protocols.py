"""OpenAI's bodies are read as strictly as the engine's own, and described in /openapi.json."""

import jsonschema
import pytest

from api.http.protocols.openai_requests import ChatRequest
from engine import InvalidRequest
from engine.params.fields import DECODING_FIELDS

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
FORCED = {"tools": [TOOL], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"max_tokens": 128.0}, "max_tokens", 128),
        ({"max_tokens": 9, "max_completion_tokens": 5}, "max_tokens", 5),
        ({"seed": -1}, "seed", 2**63 - 1),
        ({"top_k": -1}, "top_k", 0),
        ({"stop": ["", "x"]}, "stop", ("x",)),
        (
            {"response_format": {}, "n": None, "tools": [{"type": "web_search"}]},
            "json_schema",
            None,
        ),
        (FORCED, "json_schema", {"type": "object", "additionalProperties": False}),
    ],
)
def test_a_clients_spelling_reaches_the_engine_as_ours(fields, name, value):
    (params,) = ChatRequest.parse(CHAT | fields).choices()
    assert getattr(params, name) == value


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must be a string, not null"),
        ({"n": "2"}, 'n must be a whole number from 1 to 64, not "2"'),
        ({"top_p": True}, "top_p must be a number from 0 to 1, not true"),
        ({"stream_options": 1}, "stream_options must be a JSON object, not 1"),
        (
            {"stream_options": {"include_usage": 1}},
            "stream_options.include_usage must be true or false, not 1",
        ),
        (
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema.schema is required",
        ),
        ({"tool_choice": 7}, "tool_choice must be auto, none, required or a function, not 7"),
        (
            FORCED | {"tools": [TOOL, {"function": {"name": 7}}]},
            "tools[1].function.name must be a string, not 7",
        ),
    ],
)
def test_an_error_gives_the_fields_whole_path(fields, message):
    with pytest.raises(InvalidRequest) as caught:
        ChatRequest.parse(CHAT | fields)
    error = caught.value
    assert (str(error), error.param, error.code) == (message, next(iter(fields)), "invalid_value")


def test_openapi_describes_tools_and_response_formats(mock):
    document = mock.call("GET", "/openapi.json").json()
    post = document["paths"]["/v1/chat/completions"]["post"]
    body, reply = (
        part["content"]["application/json"]["schema"] | {"components": document["components"]}
        for part in (post["requestBody"], post["responses"]["200"])
    )
    assert set(DECODING_FIELDS) < set(body["properties"])
    is_valid = jsonschema.Draft202012Validator(body).is_valid
    for good in (
        FORCED,
        FORCED | {"tool_choice": TOOL},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
        dict.fromkeys(body["properties"].keys() - {"messages"}),
    ):
        assert is_valid(CHAT | good)
        jsonschema.validate(mock.post(CHAT | good, "/v1/chat/completions").json(), reply)
    for bad in ({"tools": [{}]}, {"tool_choice": "any"}, {"response_format": {"type": "xml"}}):
        assert not is_valid(CHAT | bad)
