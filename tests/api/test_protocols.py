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
        ({"response_format": {}, "n": None}, "json_schema", None),
        ({"tools": [{"type": "web_search"}], "tool_choice": "none"}, "tools", None),
        ({"guided_json": '{"const": 1}'}, "json_schema", {"const": 1}),
        ({"structured_outputs": {"json": {"const": 1}}}, "json_schema", {"const": 1}),
        ({"response_format": {"type": "json_object", "schema": {}}}, "json_schema", {}),
        ({"guided_regex": "a+"}, "regex", "a+"),
        ({"repeat_penalty": 1.1}, "repetition_penalty", 1.1),
        ({"n_predict": -1}, "max_tokens", None),
        ({"logit_bias": [[7, False]]}, "logit_bias", {"7": -100}),
        ({"min_p": 0.1, "presence_penalty": 1.5}, "min_p", 0.1),
        ({"think": False}, "chat_template_kwargs", {"enable_thinking": False}),
    ],
)
def test_a_clients_spelling_reaches_the_engine_as_ours(fields, name, value):
    (params,) = ChatRequest.read(CHAT | fields).choices()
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
            "tools[1].function.name must be a string of 1 to 128 characters, not 7",
        ),
    ],
)
def test_an_error_gives_the_fields_whole_path(fields, message):
    with pytest.raises(InvalidRequest) as caught:
        ChatRequest.read(CHAT | fields)
    error = caught.value
    assert (str(error), error.param, error.code) == (message, next(iter(fields)), "invalid_value")


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "a"'},
        {"bad_words": ["a"]},
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"best_of": 2},
        {"functions": [{"name": "f"}]},
        {"tools": [{"type": "computer_use_preview"}]},
        {"include_stop_str_in_output": True},
        {"structured_outputs": {"grammar": "a"}},
        {"chat_template_kwargs": {"chat_template": "a"}},
        {"max_tokens": 1, "max_new_tokens": 2},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_would_change_the_answer_is_refused_by_name(mock, fields):
    error = mock.post(CHAT | fields, "/v1/chat/completions").json()["error"]
    assert error["param"] == next(iter(fields)) and error["param"] in error["message"]


def test_choices_are_text_and_no_regex(demo):
    choices = ["a.b (c) [d]", "1 + 1\n= é#"]
    reply = demo.post(CHAT | {"guided_choice": choices}, "/v1/chat/completions").json()
    assert reply["choices"][0]["message"]["content"] in choices


def test_a_huge_number_is_exact_and_a_deep_schema_is_refused(mock):
    assert mock.generate(prompt="a", json_schema={"const": 10**40 + 7})["text"] == str(10**40 + 7)
    deep = '{"prompt": "a", "json_schema": ' + '{"items": ' * 500 + "{}" + "}" * 501
    assert mock.call("POST", "/generate", data=deep).json()["error"]["param"] == "json_schema"
    assert "did you mean max_tokens?" in mock.post({"prompt": "a", "gen_length": 8}).text


def test_tokens_go_there_and_back(demo):
    found = demo.post({"prompt": "Count é", "return_token_strs": True}, "/tokenize").json()
    assert found["count"] == len(found["tokens"]) == len(found["token_strs"])
    assert demo.post({"tokens": found["tokens"]}, "/detokenize").json() == {"prompt": "Count é"}
    counted = demo.post(CHAT, "/v1/chat/completions").json()["usage"]["prompt_tokens"]
    assert demo.post(CHAT, "/tokenize").json()["count"] == counted
    assert demo.post(CHAT, "/v1/messages/count_tokens").json() == {"input_tokens": counted}
    assert demo.post({"tokens": [10**6]}, "/detokenize").json()["error"]["param"] == "tokens"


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
