"""Ollama's own client and LangChain's work against a real server."""

import gc
import json
import warnings

import ollama
import pydantic
import pytest

pytestmark = pytest.mark.filterwarnings("ignore")  # LangChain leaves its connection pools open
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

COUNT = "Count from 3 to 9."
COUNTED = "3, 4, 5, 6, 7, 8, 9"
WEATHER = "What is the weather?"


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


def get_weather(city: str) -> str:
    """Return the weather in a city."""
    return "Rain."


def user(text, **more):
    return [{"role": "user", "content": text, **more}]


def chunks(response, stream):
    found = list(response) if stream else [response]
    assert [chunk.done for chunk in found] == [False] * (len(found) - 1) + [True]
    return found


@pytest.fixture(scope="module", autouse=True)
def collected():
    yield
    with warnings.catch_warnings(action="ignore"):  # or a later test would get those warnings
        gc.collect()


@pytest.fixture
def real(demo):
    with ollama.Client(demo.url) as client:
        yield client


@pytest.fixture
def echo(mock):
    with ollama.Client(mock.url) as client:
        yield client


def test_the_model_is_listed_and_described(real, demo):
    health = demo.health()
    [listed] = real.list().models
    assert (listed.model, listed.size) == ("demo:latest", health["memory"]["weights_bytes"])
    [running] = real.ps().models
    assert (running.model, running.context_length) == (listed.model, health["context_length"])
    shown = real.show(listed.model)
    architecture = shown.modelinfo["general.architecture"]
    assert shown.modelinfo[f"{architecture}.context_length"] == health["context_length"]
    assert shown.capabilities == ["completion", "tools", "insert"]
    assert ".Suffix" in demo.post({"name": "demo"}, "/api/show").json()["template"]
    version = demo.call("GET", "/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


@streamed_or_not
def test_chat_and_generate(real, stream):
    said = chunks(real.chat("demo:latest", user(COUNT), stream=stream), stream)
    assert "".join(chunk.message.content for chunk in said) == COUNTED
    assert (said[-1].model, said[-1].done_reason) == ("demo:latest", "stop")
    assert said[-1].eval_count > 0 and 0 < said[-1].eval_duration <= said[-1].total_duration
    written = chunks(real.generate("other", COUNT, stream=stream), stream)
    assert "".join(chunk.response for chunk in written) == COUNTED
    assert written[-1].model == "demo"


def test_a_stream_of_json_lines_is_the_default(mock):
    response = mock.post({"prompt": "hi"}, "/api/generate")
    lines = list(map(json.loads, response.text.splitlines()))
    assert response.headers["Content-Type"] == "application/x-ndjson" and len(lines) > 1
    assert "".join(line["response"] for line in lines) == "Mock response for: 'hi'"


def test_options_are_honoured(real, demo):
    cut = real.generate("demo", COUNT, options={"num_predict": 3, "num_ctx": 8192})
    assert (cut.done_reason, cut.eval_count) == ("length", 3)
    stopped = real.generate("demo", COUNT, options={"stop": [", 6"], "num_predict": -2, "seed": -1})
    assert stopped.response == "3, 4, 5"
    sampling = {"temperature": 30, "seed": 5, "top_k": 20, "threshold": 0.5}
    ours = demo.generate(prompt=COUNT, open_ended=True, max_tokens=16, **sampling)["text"]
    assert real.generate("demo", COUNT, options=sampling | {"num_predict": 16}).response == ours
    assert not COUNTED.startswith(ours)


@streamed_or_not
def test_raw_prompts_and_suffixes(real, demo, stream):
    def written(**fields):
        found = chunks(real.generate("demo", stream=stream, **fields), stream)
        return "".join(chunk.response for chunk in found)

    def completed(**fields):
        return demo.post(fields | {"max_tokens": 4}, "/v1/completions").json()["choices"][0]["text"]

    short = {"num_predict": 4}
    assert written(prompt="3, 4,", raw=True, options=short) == completed(prompt="3, 4,")
    gap = {"prompt": "3, 4,", "suffix": ", 6, 7"}
    assert written(**gap, options=short) == completed(**gap) != ""


def test_a_final_assistant_message_is_continued(real):
    begun = "3, 4, 5"
    reply = real.chat("demo", [*user(COUNT), {"role": "assistant", "content": begun}])
    assert begun + reply.message.content == COUNTED
    assert real.chat("demo", [*user(COUNT), {"role": "assistant"}]).message.content == COUNTED


def test_logprobs(real):
    reply = real.chat("demo", user(COUNT), logprobs=True, top_logprobs=2)
    assert "".join(entry.token for entry in reply.logprobs) == COUNTED
    assert {len(entry.top_logprobs) for entry in reply.logprobs} == {2}


def test_structured_output(real):
    asked = user("Write JSON: Ada is 36 years old and lives in Paris.")
    reply = real.chat("demo", asked, format=Person.model_json_schema())
    assert Person.model_validate_json(reply.message.content).age == 36
    assert isinstance(json.loads(real.generate("demo", COUNT, format="json").response), dict)


@streamed_or_not
def test_a_call_its_result_and_the_answer(echo, stream):
    def ask(messages):
        found = chunks(echo.chat("any", messages, tools=[get_weather], stream=stream), stream)
        return [chunk.message for chunk in found]

    [calling] = [message for message in ask(user(WEATHER)) if message.tool_calls]
    [call] = calling.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": ""})
    result = {"role": "tool", "tool_name": "get_weather", "content": "Rain."}
    answer = ask([*user(WEATHER), calling, result])
    assert "".join(message.content for message in answer) == "Mock response for: 'Rain.'"


@pytest.mark.parametrize(
    ("think", "thought"), [(True, "Mock reasoning."), ("low", "Mock reasoning."), (False, None)]
)
def test_thinking(echo, think, thought):
    message = echo.chat("any", user("hi"), think=think).message
    assert (message.thinking, message.content) == (thought, "Mock response for: 'hi'")
    assert echo.generate("any", "hi", think=think).thinking == thought


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        ({"options": {"num_predict": "many"}}, "num_predict"),
        ({"options": [1]}, "options"),
        ({"images": ["aGk="]}, "images"),
        ({"context": [1, 2]}, "context"),
        ({"template": "{{ .System }}"}, "template"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"think": True}, "thinking"),
        ({"think": "hard"}, "think"),
        ({"format": "yaml"}, "format"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"prompt": "", "messages": user("hi")}, "/api/chat takes messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(demo, fields, name):
    response = demo.post({"prompt": COUNT} | fields, "/api/generate")
    assert response.status_code == 400 and name in response.json()["error"]


def test_only_a_new_image_is_refused(echo):
    pictured = user("look", images=[b"picture"])
    with pytest.raises(ollama.ResponseError, match="messages has an image"):
        echo.chat("any", pictured)
    history = [*pictured, {"role": "assistant", "content": "No."}, *user("hi")]
    assert echo.chat("any", history).message.content == "Mock response for: 'hi'"


def test_langchain(demo, mock, monkeypatch):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_ollama import ChatOllama

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = ChatOllama(model="demo", base_url=demo.url, validate_model_on_init=True)
    assert model.invoke(COUNT).content == COUNTED
    assert "".join(chunk.content for chunk in model.stream(COUNT)) == COUNTED
    asked = "Write JSON: Ada is 36 years old and lives in Paris."
    assert model.with_structured_output(Person).invoke(asked).age == 36

    agent = ChatOllama(model="mock", base_url=mock.url).bind_tools([get_weather])
    calling = agent.invoke(WEATHER)
    [call] = calling.tool_calls
    result = ToolMessage(get_weather(**call["args"]), tool_call_id=call["id"])
    answer = agent.invoke([HumanMessage(WEATHER), calling, result])
    assert answer.content == "Mock response for: 'Rain.'"
