"""An agent's session goes on, whatever its history holds. The model is a parrot, behind HTTP."""

import json
import time

import anthropic
import openai
import pytest
import requests

from api.http import exchange
from api.http.response_store import ResponseStore
from tests.support.families import parrot, written
from tests.support.parrot import ParrotEngine
from tests.support.schemas import STRING, realistic_tools, record
from tests.support.server import Server

ASKED = [{"role": "user", "content": "Look."}]
LOOK = {"type": "function", "name": "look", "parameters": record(at=STRING)}
PIXEL = "data:image/png;base64,AAAA"


def look(at):
    return written("qwen", "look", {"at": at})


@pytest.fixture(scope="module")
def engine():
    with ParrotEngine(parrot("qwen")) as engine:
        yield engine


@pytest.fixture(scope="module")
def gpt(engine):
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{engine.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="module")
def claude(engine):
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=engine.url, **options) as client:
        yield client


def post(engine, path, **body):
    response = requests.post(f"{engine.url}/v1/{path}", json=body)
    assert response.ok, response.text
    return response.json()


def events(engine, path, **body):
    response = requests.post(f"{engine.url}/v1/{path}", json=body | {"stream": True})
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]


def without_ids(items):
    return [{key: value for key, value in item.items() if "id" not in key} for item in items]


SCRIPTS = [
    f"<think>\nI wonder.\n</think>\n\nFirst é👋. {look('a')}\nThen this. {look('b')} Done.",
    f"{look('a')}\n{look('b')}",
    "A stray </think> and <think>a late thought</think> end.",
    f"Cut: {look('a')[:-20]}" + "x" * 300,
    "",
]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("method", ["causal", "diffusion"])
def test_streamed_and_whole_replies_have_the_same_blocks_and_logprobs(
    engine, gpt, claude, script, method, monkeypatch
):
    monkeypatch.setattr(engine, "method", method)
    engine.script = script

    body = {
        "messages": ASKED,
        "tools": [LOOK],
        "logprobs": True,
        "top_logprobs": 1,
        "max_tokens": 160,
    }
    (whole,) = post(engine, "chat/completions", **body)["choices"]
    chunks = [each["choices"][0] for each in events(engine, "chat/completions", **body)]
    logprobs = [each for chunk in chunks for each in (chunk["logprobs"] or {}).get("content", ())]
    assert logprobs == whole["logprobs"]["content"]
    assert len(logprobs) == min(160, len(engine.parrot.script))
    text = "".join(chunk["delta"].get("content") or "" for chunk in chunks)
    assert text == (whole["message"]["content"] or "")

    body = {"input": "Look.", "tools": [LOOK], "top_logprobs": 1, "max_output_tokens": 160}
    whole = post(engine, "responses", **body)["output"]
    streamed = events(engine, "responses", **body)
    assert without_ids(streamed[-1]["response"]["output"]) == without_ids(whole)
    deltas = [each for each in streamed if each["type"] == "response.output_text.delta"]
    parts = [item["content"][0] for item in whole if item["type"] == "message"]
    assert [e for d in deltas for e in d["logprobs"]] == [e for p in parts for e in p["logprobs"]]

    tools = [{"name": "look", "input_schema": LOOK["parameters"]}]
    body = {"model": "any", "messages": ASKED, "tools": tools, "max_tokens": 160}
    body["thinking"] = {"type": "adaptive"}
    whole = claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    blocks = [[block.to_dict(exclude_none=True) for block in m.content] for m in (whole, streamed)]
    assert without_ids(blocks[0]) == without_ids(blocks[1])
    assert (whole.stop_reason, whole.usage) == (streamed.stop_reason, streamed.usage)


def test_text_between_two_calls_stays_there_and_is_accepted_back(engine, claude):
    engine.script = SCRIPTS[0]
    body = {"model": "any", "max_tokens": 200, "thinking": {"type": "adaptive"}}
    body["tools"] = [{"name": "look", "input_schema": LOOK["parameters"]}]
    content = claude.messages.create(messages=ASKED, **body).content
    types = ["thinking", "text", "tool_use", "text", "tool_use", "text"]
    assert [block.type for block in content] == types
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "Seen."} for b in content[2::2]
    ]
    history = [
        *ASKED,
        {"role": "assistant", "content": content},
        {"role": "user", "content": results},
    ]
    claude.messages.create(messages=history, **body)
    assert "Then this." in engine.prompts[-1] and engine.prompts[-1].count("Seen.") == 2


def test_a_cut_call_is_no_call_in_any_protocol(engine, gpt, claude):
    engine.script = look("a long place " * 9)
    (choice,) = post(engine, "chat/completions", messages=ASKED, tools=[LOOK], max_tokens=50)[
        "choices"
    ]
    assert choice["finish_reason"] == "length" and not choice["message"].get("tool_calls")
    response = gpt.responses.create(input="a", tools=[LOOK], max_output_tokens=50)
    assert response.status == "incomplete" and [i.type for i in response.output] == ["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_works_beside_a_hosted_one_which_is_left_out(engine, gpt, stream):
    patch = "*** Begin Patch\n+é\n*** End Patch"
    engine.script = written("qwen", "apply_patch", {"input": patch})
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        LOOK,
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "web_search"},
    ]
    body = {"input": ASKED, "tools": tools, "store": False}
    response = gpt.responses.create(**body, stream=stream)
    response = list(response)[-1].response if stream else response
    (call,) = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", patch)
    assert [tool.type for tool in response.tools] == ["function", "custom"]
    assert "start: PATCH" in engine.prompts[-1] and "web_search" not in engine.prompts[-1]

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied."}
    gpt.responses.create(**body | {"input": [*ASKED, call.to_dict(), output]})
    assert "Begin Patch" in engine.prompts[-1] and "Applied." in engine.prompts[-1]


def test_a_namespaces_tools_and_the_built_in_shells_are_called_by_their_own_names(engine, gpt):
    tools = [{"type": "namespace", "name": "files", "description": "a", "tools": [LOOK]}]
    engine.script = written("qwen", "files__look", {"at": "a"})
    engine.script += written("qwen", "local_shell", {"command": ["ls"]})
    first, second = post(engine, "responses", input="a", tools=[*tools, {"type": "local_shell"}])[
        "output"
    ]
    assert (first["namespace"], first["name"]) == ("files", "look")
    assert (second["type"], second["action"]["command"]) == ("local_shell_call", ["ls"])


CUT = '{"at": "the sh'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
GO_ON = {"role": "user", "content": "Go on."}
HISTORIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "function": {"name": "no such", "arguments": CUT}}],
            },
            {"role": "tool", "tool_call_id": "lost", "content": "Orphan."},
            {"role": "assistant", "content": None, "refusal": "No."},
            GO_ON,
        ]
    },
    "responses": {
        "input": [
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AAAA"},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": CUT},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": PIXEL}],
            },
        ]
    },
    "messages": {
        "max_tokens": 9,
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "server_tool_use", "id": "0", "name": "web_search", "input": {}},
                    {"type": "tool_use", "id": "1", "name": "look", "input": {"at": "the sh"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}],
            },
        ],
    },
}


@pytest.mark.parametrize("path", HISTORIES)
def test_what_the_model_cannot_read_in_a_history_becomes_a_placeholder(engine, path):
    post(engine, path, **HISTORIES[path])
    assert "image" in engine.prompts[-1] and "the sh" in engine.prompts[-1]
    assert "AAAA" not in engine.prompts[-1]


def test_a_billing_header_does_not_change_the_prompt(engine):
    for nonce in ("1a2b3", "99999"):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "Be brief."]
        system = [{"type": "text", "text": text} for text in texts]
        post(engine, "messages", messages=ASKED, system=system, max_tokens=1)
    post(engine, "messages", messages=ASKED, system="Be brief.", max_tokens=1)
    assert len(set(engine.prompts[-3:])) == 1


def test_256_tools_are_served(engine, gpt):
    engine.script = "Hello."
    tools = [{"type": "function"} | tool for tool in realistic_tools(256)]
    assert gpt.responses.create(input="hi", tools=tools).output_text == "Hello."


def test_the_list_of_models_validates(gpt, claude):
    assert [model.id for client in (gpt, claude) for model in client.models.list()] == [
        "parrot"
    ] * 2


def test_a_stream_opens_at_once_with_its_count_and_beats_with_events(engine, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(engine, "seconds_for_a_step", 0.1)
    engine.script = "a"
    opening, beat, *_, ending, _ = events(engine, "messages", messages=ASKED, max_tokens=9)
    assert opening["message"]["usage"]["input_tokens"] == ending["usage"]["input_tokens"] > 0
    assert beat == {"type": "ping"}
    types = [each["type"] for each in events(engine, "responses", input="a")]
    assert types[:3] == ["response.created", "response.in_progress", "response.in_progress"]


def test_a_stored_response_goes_on_as_its_replayed_history_does(engine, gpt):
    engine.script = f"<think>Hm.</think>I look. {look('a')}"
    first = gpt.responses.create(input=ASKED, tools=[LOOK], instructions="Only once.")
    result = {
        "type": "function_call_output",
        "call_id": first.output[-1].call_id,
        "output": "Seen.",
    }
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    engine.script = "Done."
    gpt.responses.create(input=[*ASKED, *(i.to_dict() for i in first.output), result], tools=[LOOK])
    gpt.responses.create(input=[*ASKED, *references, result], tools=[LOOK])
    second = gpt.responses.create(input=[result], tools=[LOOK], previous_response_id=first.id)
    assert len(set(engine.prompts[-3:])) == 1 and "Only once." not in engine.prompts[-1]

    assert gpt.responses.retrieve(first.id) == first
    gpt.responses.delete(first.id)
    gpt.responses.create(input="Again.", previous_response_id=second.id)
    assert all(text in engine.prompts[-1] for text in ("Look.", "Seen.", "Done.", "Again."))
    for fields in ({"previous_response_id": first.id, "input": "a"}, {"input": references}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            gpt.responses.create(**fields)


def test_a_stores_keys_are_ours_and_store_false_is_honoured(engine, gpt):
    named = gpt.responses.create(input="a", extra_body={"request_id": "guessable"})
    assert "guessable" not in named.id and gpt.responses.retrieve(named.id)
    for id_ in ("guessable", gpt.responses.create(input="a", store=False).id):
        with pytest.raises(openai.NotFoundError):
            gpt.responses.retrieve(id_)


@pytest.mark.parametrize(("ttl", "cause"), [(0, "--response-ttl 0"), (0.05, "expired")])
def test_entries_expire_and_a_flag_turns_the_store_off(ttl, cause):
    with Server("--mock", "--response-ttl", ttl) as server:
        id_ = server.post({"input": "a"}, "/v1/responses").json()["id"]
        time.sleep(2 * ttl)
        error = server.post({"input": "a", "previous_response_id": id_}, "/v1/responses").json()
    assert cause in error["error"]["message"]
    assert error["error"]["code"] == "previous_response_not_found"


def test_the_store_is_bounded_in_bytes_and_drops_what_was_used_longest_ago():
    store = ResponseStore(ttl=60, max_bytes=35_000)
    for id_ in "abcd":
        store.add({"id": id_, "output": [{"id": f"item_{id_}"}]}, [{"content": "x" * 10_000}])
        assert store.item("item_a")
    assert all(store.response(id_) for id_ in "acd")
    with pytest.raises(Exception, match="'b' is not found"):
        store.response("b")
