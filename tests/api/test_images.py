"""Images over each protocol, against a tiny model whose reply changes with any pixel."""

import base64
import subprocess

import anthropic
import numpy as np
import ollama
import openai
import pytest
from PIL import Image

from api.http.bodies import MAX_BODY_BYTES
from tests.support.server import RUN, Server, environment
from tests.support.vision import encoded, part, picture, saved, user

QUESTION = "What is it?"


def answer(server, image):
    reply = server.generate(messages=[user(image, QUESTION)], open_ended=True, top_logprobs=0)
    return reply["text"], reply["usage"]["prompt_tokens"], reply["tokens"][0]["logprob"]


def test_each_protocol_shows_the_model_the_same_image(seeing):
    image = picture(1)
    text, tokens, logprob = answer(seeing, image)
    assert answer(seeing, picture(2))[2] != logprob
    url = part(image)["image_url"]["url"]
    native = seeing.generate(prompt=QUESTION, images=[encoded(image)], open_ended=True)
    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none") as client:
        chat = client.chat.completions.create(model="any", messages=[user(image, QUESTION)])
        parts = [
            {"type": "input_image", "image_url": url},
            {"type": "input_text", "text": QUESTION},
        ]
        response = client.responses.create(model="any", input=[{"role": "user", "content": parts}])
    source = {"type": "base64", "media_type": "image/png", "data": encoded(image)}
    messages = [user({"type": "image", "source": source}, QUESTION)]
    with anthropic.Anthropic(base_url=seeing.url, api_key="none") as client:
        message = client.messages.create(model="any", messages=messages, max_tokens=16)
        assert client.messages.count_tokens(model="any", messages=messages).input_tokens == tokens
    with ollama.Client(seeing.url) as client:
        turn = {"role": "user", "content": QUESTION, "images": [saved(image)]}
        ollama_chat = client.chat("any", [turn])
        generated = client.generate("any", QUESTION, images=[saved(image)])
        assert "vision" in client.show("any").capabilities
    # All but the last token were cached, so each was the very same prompt.
    cached = [
        native["cached_tokens"],
        chat.usage.prompt_tokens_details.cached_tokens,
        response.usage.input_tokens_details.cached_tokens,
        message.usage.cache_read_input_tokens,
    ]
    assert min(cached) >= tokens - 1
    texts = [native["text"], chat.choices[0].message.content, response.output_text]
    texts += [message.content[0].text, ollama_chat.message.content, generated.response]
    assert texts == [text] * 6
    assert ollama_chat.prompt_eval_count == generated.prompt_eval_count == tokens


def tool_loop(path, image):
    question = {"role": "user", "content": QUESTION}
    if path == "/v1/responses":
        output = [{"type": "input_image", "image_url": part(image)["image_url"]["url"]}]
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": output}
        return {"input": [question, call, result]}
    if path == "/v1/messages":
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        shown = [{"type": "image", "source": {"type": "base64", "data": encoded(image)}}]
        result = {"type": "tool_result", "tool_use_id": "a", "content": shown}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return {"messages": [question, *turns], "max_tokens": 16}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "name": "look", "arguments": {}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": [part(image)]}
    return {"messages": [question, call, result]}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_tools_result_may_be_an_image(seeing, path):
    def prompt_tokens(image):
        usage = seeing.post(tool_loop(path, image), path).json()["usage"]
        return usage["prompt_tokens"] if "prompt_tokens" in usage else _input_tokens(usage)

    assert prompt_tokens(picture(1, 70, 1)) - prompt_tokens(picture(1, 60, 60)) == 70 - 64


def _input_tokens(usage):
    return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


def test_a_phones_photo_may_be_larger_than_any_text(seeing):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    photo = encoded(Image.fromarray(noise), "JPEG", quality=100, subsampling=0)
    assert len(photo) > 2 * MAX_BODY_BYTES
    assert seeing.generate(prompt=QUESTION, images=[photo])["usage"]["prompt_tokens"] > 63
    too_long = seeing.post({"images": [photo], "prompt": "a" * MAX_BODY_BYTES})
    assert too_long.status_code == 413


def test_a_model_that_cannot_see_refuses_only_a_new_image(mock):
    for path, body, field in (
        ("/generate", {"prompt": "a", "images": [encoded(picture(0))]}, "images"),
        ("/api/generate", {"prompt": "a", "images": [encoded(picture(0))]}, "images"),
        ("/v1/chat/completions", {"messages": [user(picture(0))]}, "messages"),
    ):
        refusal = mock.post(body, path)
        assert refusal.status_code == 400
        assert f"{field} has an image, but this model reads only text" in refusal.text
    two_turns = {"messages": [user(picture(0)), user("Never mind.")], "max_tokens": 64}
    assert "[image: left out" in mock.post(two_turns, "/v1/messages").text


@pytest.mark.parametrize("role", ["assistant", "system"])
def test_an_image_is_still_new_before_a_prefill_or_a_system_message(mock, role):
    after = {"role": role, "content": "It is"}
    shown = {"role": "user", "content": [{"type": "input_image", "image_url": encoded(picture(0))}]}
    for path, body in (
        ("/v1/chat/completions", {"messages": [user(picture(0)), after]}),
        ("/v1/messages", {"messages": [user(picture(0)), after], "max_tokens": 8}),
        ("/v1/responses", {"input": [shown, after]}),
    ):
        assert "has an image, but this model reads only text" in mock.post(body, path).text


def test_a_list_of_images_is_seen_or_refused_on_every_route(seeing):
    images = [encoded(picture(1))]
    question = {"role": "user", "content": QUESTION}
    reply = seeing.generate(messages=[question | {"images": images}], open_ended=True)
    assert (reply["text"], reply["usage"]["prompt_tokens"]) == answer(seeing, picture(1))[:2]
    for path, body in (
        ("/v1/chat/completions", {"messages": [question]}),
        ("/v1/completions", {"prompt": QUESTION}),
        ("/api/chat", {"messages": [question]}),
    ):
        refusal = seeing.post(body | {"images": images}, path)
        assert refusal.status_code == 400 and "leave images out" in refusal.text


@pytest.mark.parametrize("start", [b"BM6", b"%PDF-1.7", b"\0\0\0\x18ftypheic", b"II*\0"])
def test_a_large_old_attachment_that_cannot_be_read_does_not_end_a_session(mock, start):
    data = base64.b64encode(start + bytes(MAX_BODY_BYTES)).decode()
    old = user({"type": "document", "source": {"type": "base64", "data": data}})
    messages = [old, {"role": "assistant", "content": "No."}, user("hi")]
    reply = mock.post({"messages": messages, "max_tokens": 64}, "/v1/messages").json()
    assert reply["content"][0]["text"] == "Mock response for: 'hi'"


@pytest.mark.exhaustive
def test_a_quantized_copy_keeps_its_tower_and_a_flag_leaves_it_out(seeing, seeing_gemma, tmp_path):
    command = [*RUN, "quantize", "--model", seeing_gemma, "--quantize", "int8"]
    command += ["-o", tmp_path / "int8"]
    subprocess.run(command, env=environment(), check=True, timeout=120)
    with Server("--model", tmp_path / "int8") as server:
        assert answer(server, picture(1))[1] == answer(seeing, picture(1))[1]
    with Server("--model", seeing_gemma, "--images", "off") as server:
        assert not server.health()["vision"]
        assert "without its vision tower" in server.post({"messages": [user(picture(1))]}).text
