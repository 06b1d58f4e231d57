"""Each editor's own request, against real servers."""

import json

import ollama
import pytest

from api.http.protocols.inception import EditRequest
from tests.support.server import wait_for

# What llama.vim sends with every request.
VIM = {
    "id_slot": 0,
    "input_extra": [],
    "n_predict": 12,
    "n_indent": 0,
    "stop": [],
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


def post(server, path, **body):
    response = server.post(body, path)
    assert response.status_code == 200, response.text
    return response.json()


def fills_by_editor(server, prefix, suffix):
    def completion(path, **body):
        return post(server, path, max_tokens=12, **body)["choices"][0]

    above, newline, line = prefix.rpartition("\n")
    vim = VIM | {"input_prefix": above + newline, "prompt": line, "input_suffix": suffix}
    chunks = server.stream(
        {"prompt": prefix, "suffix": suffix, "max_tokens": 12}, "/v1/completions"
    )
    with server.post(vim | {"stream": True}, "/infill") as response:
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line]
    region = f"<|code_to_edit|>\n{line}<|cursor|>\n<|/code_to_edit|>"
    file = f"current_file_path: a.py\n{above}{newline}{region}{suffix}"
    message = f"<|current_file_content|>\n{file}\n<|/current_file_content|>"
    edit = completion("/v1/edit/completions", messages=[{"role": "user", "content": message}])
    edited = edit["message"]["content"]
    assert edited.startswith(f"```\n{line}") and edited.endswith("\n```")
    marked = f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"
    with ollama.Client(server.url) as client:
        options = {"num_predict": 12}
        return {
            "native": server.generate(prompt=prefix, suffix=suffix, max_tokens=12)["text"],
            "llama.vim": post(server, "/infill", **vim)["content"],
            "llama.cpp, streamed": "".join(event["content"] for event in events),
            "Continue": "".join(chunk["choices"][0]["text"] for chunk in chunks),
            "Inception": completion("/v1/fim/completions", prompt=prefix, suffix=suffix)["text"],
            "Inception's edit": edited[4 + len(line) : -4],
            "Zed": completion("/v1/completions", prompt=marked, stop=["<fim_prefix>"])["text"],
            "Ollama": client.generate("any", prefix, suffix, options=options).response,
            "Ollama, raw": client.generate("any", marked, raw=True, options=options).response,
        }


@pytest.mark.parametrize("name", ["noise", "drafted", "seeing", "mock"])
def test_every_editor_gets_the_same_fill_from_every_kind_of_model(request, name):
    server = request.getfixturevalue(name)
    fills = fills_by_editor(server, "import os\nx = 3, 4,", "\nprint(x)\n")
    assert fills["native"] and fills == dict.fromkeys(fills, fills["native"])
    assert post(server, "/v1/fim/completions", prompt="", suffix="a", max_tokens=2)["choices"]


def edit_of(message):
    return EditRequest.read({"messages": [{"role": "user", "content": message}]}).choices()[0]


@pytest.mark.parametrize("line", ["bc", "b<|cursor|>c"])
def test_a_region_that_stands_apart_is_found_in_its_file(line):
    file = f"<|current_file_content|>\na\n{line}\nd\n<|/current_file_content|>"
    fill = edit_of(f"{file}<|code_to_edit|>b<|cursor|>c<|/code_to_edit|>")
    assert (fill.prompt, fill.suffix) == ("a\nb", "c\nd")


def test_a_region_with_windows_line_endings_gains_no_line():
    text = "<|code_to_edit|>\r\na\r\nb<|cursor|>c\r\n<|/code_to_edit|>"
    request = EditRequest.read({"messages": [{"role": "user", "content": text}]})
    assert request.region == ("a\r\nb", "c")


def test_an_empty_snippet_hides_no_later_one():
    tag = "recently_viewed_code_snippet"
    texts = ["", "code_snippet_file_path: a.py\nx"]
    snippets = "".join(f"<|{tag}|>\n{text}\n<|/{tag}|>" for text in texts)
    fill = edit_of(f"{snippets}<|code_to_edit|><|cursor|><|/code_to_edit|>")
    assert fill.input_extra == [{"filename": "a.py", "text": "x"}]


def test_a_gap_has_the_tokens_of_the_same_parts(noise):
    body = {"prompt": "def f(", "suffix": "):\n", "steps": 3, "gap_tokens": 3}
    reply = post(noise, "/v1/completions", **body)
    parts = post(noise, "/infill", parts=["def f(", {"tokens": 3}, "):\n"])
    assert reply["choices"][0]["text"] == parts["fills"][0].rstrip("\ufffd") != ""
    assert reply["usage"].items() >= parts["usage"].items()
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("suffix", ["", "<|endoftext|>"])
def test_an_empty_suffix_is_bounded(noise, suffix):
    reply = post(noise, "/v1/completions", prompt="a", suffix=suffix)
    assert reply["usage"]["completion_tokens"] == 16
    assert reply["choices"][0]["finish_reason"] == "length"


def test_llama_vim_gets_the_fields_that_it_names(noise):
    fields = ["content", "timings/predicted_n", "generation_settings/n_ctx", "truncated", "other"]
    reply = post(
        noise, "/infill", **VIM, input_prefix="a", input_suffix="b", response_fields=fields
    )
    assert sorted(reply) == sorted(fields[:-1]) and 0 < reply["timings/predicted_n"] <= 12
    assert reply["generation_settings/n_ctx"] == noise.health()["context_length"]


@pytest.mark.parametrize("name", ["noise", "drafted"])
def test_a_file_of_any_length_is_cut_to_fit(request, name):
    server = request.getfixturevalue(name)
    text = "x = 1, 2\n" * 100_000
    body = VIM | {"input_prefix": text, "input_suffix": text, "n_predict": 2}
    reply = post(server, "/infill", **body)
    context = server.health()["context_length"]
    assert reply["truncated"] and context / 2 < reply["tokens_evaluated"] < context


def test_keystrokes_share_their_context_even_if_they_are_aborted(seeing):
    files = [{"filename": "other.py", "text": "y = 2\n" * 40, "time": 0}]
    body = VIM | {"input_extra": files, "input_prefix": "", "input_suffix": ""}
    warmed = post(seeing, "/infill", **body | {"n_predict": 0, "samplers": []})
    assert warmed["content"] == "" and warmed["tokens_predicted"] == 0
    body |= {"input_prefix": "z = 3\n" * 40, "input_suffix": "\nprint(z)"}
    slow = {"n_predict": 256, "max_denoising_steps": 4096, "stability_threshold": 4096}
    with seeing.post(body | slow | {"stream": True, "request_id": "key"}, "/infill", stream=True):
        passes = seeing.metric("unmask_forward_passes_total")
        wait_for(lambda: seeing.metric("unmask_forward_passes_total") > passes + 2)
    seeing.await_status("key", "cancelled")
    reply = post(seeing, "/infill", **body | {"prompt": "z"})
    assert reply["tokens_evaluated"] - reply["tokens_cached"] <= 2


@pytest.mark.parametrize(
    "path, body, field",
    [
        ("/generate", {"prompt": [5], "suffix": "a"}, "suffix"),
        ("/generate", {"prompt": "a", "n_indent": 4}, "n_indent"),
        ("/generate", {"prompt": "a", "suffix": "b", "regex": "c"}, "regex"),
        ("/infill", {"input_prefix": "a", "input_extra": ["b"]}, "input_extra"),
        ("/infill", {"input_prefix": "a", "temperature": 1, "samplers": ["xtc"]}, "samplers"),
        ("/v1/edit/completions", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
    ],
)
def test_a_bad_request_names_its_field(mock, path, body, field):
    response = mock.post(body, path)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
