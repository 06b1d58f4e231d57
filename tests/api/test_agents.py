"""Agents' clients finish a loop of call, result and answer, with their default settings."""

import asyncio
import gc
import json
import warnings

import anthropic
import openai
import pytest

from tests.support.schemas import STRING, record
from tests.support.server import Server

# The frameworks leave their connection pools open, and warn of each other's changes.
pytestmark = pytest.mark.filterwarnings("ignore")
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

QUESTION, ANSWER = "What is the weather?", "Mock response for: 'Rain.'"
ASKED = [{"role": "user", "content": QUESTION}]
CITY = record(city=STRING | {"minLength": 2})
THINKING = {"type": "enabled", "budget_tokens": 1024}


def get_weather(city: str) -> str:
    """Return the weather in a city."""
    return "Rain."


@pytest.fixture(autouse=True)
def settings(mock, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{mock.url}/v1",
        "ANTHROPIC_BASE_URL": mock.url,
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module", autouse=True)
def collected():
    yield
    with warnings.catch_warnings(action="ignore"):  # or a later test would get those warnings
        gc.collect()


@streamed_or_not
def test_openais_chat(stream):
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]

    def ask(messages):
        body = {"model": "any", "messages": messages, "tools": tools}
        if not stream:
            return client.chat.completions.create(**body).choices[0]
        with client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0]

    with openai.OpenAI() as client:
        first = ask(ASKED)
        (call,) = first.message.tool_calls
        assert first.finish_reason == "tool_calls" and json.loads(call.function.arguments)["city"]
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        assert ask([*ASKED, first.message, result]).message.content == ANSWER
        assert ask([{"role": "user", "content": "Hello"}]).message.tool_calls is None


@streamed_or_not
def test_openais_responses(stream):
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY}]

    def ask(items):
        body = {"model": "any", "input": items, "tools": tools, "reasoning": {"effort": "low"}}
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            return events.get_final_response()

    with openai.OpenAI() as client:
        thought, call = (first := ask(QUESTION)).output
        assert (thought.content[0].text, call.name) == ("Mock reasoning.", "get_weather")
        assert first.usage.output_tokens > first.usage.output_tokens_details.reasoning_tokens > 0
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
        last = ask([*ASKED, thought, call, result])
        assert (last.output_text, last.status) == (ANSWER, "completed")
    openai.types.responses.Response.model_validate(last.to_dict())


@streamed_or_not
def test_anthropics_messages(stream):
    tools = [{"name": "get_weather", "input_schema": CITY}]

    def ask(messages):
        body = {"model": "any", "max_tokens": 2000, "messages": messages, "tools": tools}
        if not stream:
            return client.messages.create(**body, thinking=THINKING)
        with client.messages.stream(**body, thinking=THINKING) as events:
            return events.get_final_message()

    with anthropic.Anthropic() as client:
        thought, call = (first := ask(ASKED)).content
        assert (thought.thinking, first.stop_reason) == ("Mock reasoning.", "tool_use")
        assert call.input["city"] and first.usage.input_tokens > 0
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
        turns = [{"role": "assistant", "content": first.content}]
        last = ask([*ASKED, *turns, {"role": "user", "content": [result]}])
        assert (last.content[-1].text, last.stop_reason) == (ANSWER, "end_turn")


@streamed_or_not
def test_openai_agents(stream):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    async def run():
        agent = Agent(name="helper", instructions="Be brief.", tools=[function_tool(get_weather)])
        async with openai.AsyncOpenAI() as client:  # its shared one cannot outlive an event loop
            provider = OpenAIProvider(openai_client=client)
            config = RunConfig(model_provider=provider, tracing_disabled=True)
            if not stream:
                return await Runner.run(agent, QUESTION, run_config=config)
            result = Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == ANSWER


@streamed_or_not
@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any", "anthropic:any"])
def test_pydantic_ai(model, stream):
    from pydantic_ai import Agent

    async def run():
        async with Agent(model, tools=[get_weather]) as agent:
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert asyncio.run(run()) == ANSWER


@streamed_or_not
@pytest.mark.parametrize("model", ["openai:any", "anthropic:any"])
def test_langchain(model, stream):
    from langchain.agents import create_agent

    agent = create_agent(model, [get_weather])
    if stream:
        chunks = [chunk for chunk, _ in agent.stream({"messages": ASKED}, stream_mode="messages")]
        assert "".join(chunk.text for chunk in chunks) == "Rain." + ANSWER
    else:
        assert agent.invoke({"messages": ASKED})["messages"][-1].text == ANSWER


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}),
        ("/v1/responses", {"background": True}),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        ("/v1/messages", {"tools": [{"type": "computer_20250124", "name": "computer"}]}),
        ("/v1/messages", {"max_tokens": None}),
    ],
)
def test_unknown_ids_and_new_images_are_refused_by_name(mock, path, fields):
    body = {"input": "a"} if "responses" in path else {"messages": ASKED, "max_tokens": 9}
    response = mock.post(body | fields, path)
    assert response.status_code == 400 and response.json()["error"]["param"] in fields
    assert (response.json().get("type") == "error") == (path == "/v1/messages")


def test_each_protocol_says_why_a_reply_ended():
    body = {"model": "any", "messages": ASKED}
    with anthropic.Anthropic() as client:
        assert client.messages.create(**body, max_tokens=2).stop_reason == "max_tokens"
        stopped = client.messages.create(**body, max_tokens=99, stop_sequences=[" for"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " for")
        assert client.models.list().data[0].id == "mock"
    with openai.OpenAI() as client:
        cut = client.responses.create(model="any", input=QUESTION, max_output_tokens=2)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_errors_are_each_clients_own_also_in_a_stream():
    body = {"model": "any", "messages": ASKED, "max_tokens": 9}
    with Server("--mock", "--mock-delay", 5, "--api-key", "secret", "--timeout", 0.3) as server:
        with anthropic.Anthropic(base_url=server.url, max_retries=0) as client:
            with pytest.raises(anthropic.AuthenticationError):
                client.messages.create(**body)
            with pytest.raises(anthropic.APIStatusError, match="--timeout"):
                list(client.with_options(api_key="secret").messages.create(**body, stream=True))
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret") as client:
            with pytest.raises(openai.APIError, match="--timeout"):
                list(client.responses.create(model="any", input="a", stream=True))
