"""These tests drive the playground in a real Chromium, against real servers."""

import json
import os
import random
import re
import signal
import subprocess

import pytest

from engine.params.fields import DECODING_FIELDS, FIELDS
from tests.api.playground.page import (
    COUNT,
    COUNTED,
    HTML,
    KEY,
    WORDS,
    button,
    chat,
    clipboard,
    expect,
    last_reply,
    message_box,
    said,
    send,
    unlock,
)
from tests.support.fixtures import GEMMA
from tests.support.server import Server, wait_for

OPEN_ENDED = {"open_ended": True, "suffix_window": 224, "threshold": 0.9, "token_details": True}


def test_the_page_and_its_files_need_no_key_and_carry_a_strict_policy(slow):
    page = slow.call("GET", "/")
    files = re.findall(r'(?:src|href)="(static/[^"]+)"', page.text)
    assert "static/main.js" in files
    for response in [page, *(slow.call("GET", f"/{name}") for name in [*files, "favicon.ico"])]:
        assert response.status_code == 200
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    for name in ("absent.js", "..%2Fapp.py"):
        assert slow.call("GET", f"/static/{name}", headers=KEY).status_code == 404


def test_a_chat_shows_the_servers_tokens_and_figures(visit, demo):
    page = visit(demo)
    page.get_by_role("radio", name="Threshold").check()
    send(page, COUNT)
    card = last_reply(page)
    reply = demo.generate(prompt=COUNT, **OPEN_ENDED)
    assert card.locator(".canvas").text_content() == reply["text"] == COUNTED
    tokens = reply["usage"]["completion_tokens"]
    expect(card.locator(".figures")).to_have_text(
        re.compile(rf"\d tokens/s{tokens} tokens\d+ pass")
    )


def test_the_slider_replays_each_step_with_its_tints(visit, demo):
    prompt = "Tell me a story about a fox."
    tokens = demo.generate(prompt=prompt, **OPEN_ENDED)["tokens"]
    words = [token for token in tokens if token["text"].strip()]
    page = visit(demo)
    page.get_by_role("radio", name="Threshold").check()
    button(page, prompt).click()
    card = last_reply(page)
    button(page, "Show denoising").click()

    colours = card.locator(".token").evaluate_all(
        "nodes => nodes.map(node => getComputedStyle(node).backgroundColor)"
    )
    confidences = [token["confidence"] for token in words]
    hues = [float(colour.rstrip(")").split()[-1]) for colour in colours]
    assert hues == pytest.approx([50 + 135 * each for each in confidences], abs=1)
    assert max(hues) - min(hues) > 50

    last = max(token["step"] for token in tokens)
    assert last > 2
    card.get_by_role("slider").press("Home")
    for step in range(last + 1):
        expect(card.locator(".position")).to_have_text(f"Step {step} of {last}")
        shown = [token["text"].strip() for token in words if token["step"] <= step]
        assert card.locator(".token").all_text_contents() == shown
        assert card.locator(".mask").count() == len(words) - len(shown)
        page.keyboard.press("ArrowRight")
    for name, step in (("Previous step", last - 1), ("Next step", last)):
        button(page, name).click()
        expect(card.locator(".position")).to_have_text(f"Step {step} of {last}")


def test_a_fast_reply_is_paced_and_can_be_played_again(visit, demo):
    page = visit(demo, prepare=lambda page: page.clock.install(), reduced_motion="no-preference")
    expect(button(page, "Send")).to_be_enabled()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)
    send(page, COUNT)
    card = last_reply(page)
    for _ in range(2):
        assert card.locator(".token").count() == 0 < card.locator(".mask").count()
        page.clock.run_for(1000)
        assert card.locator(".token").count() > 0 < card.locator(".mask").count()
        page.clock.run_for(10_000)
        assert card.locator(".canvas").text_content() == COUNTED
        if button(page, "Show denoising").is_visible():
            button(page, "Show denoising").click()
        button(page, "Replay").click()


@pytest.mark.parametrize("how", ["button", "escape"])
def test_stop_aborts_the_request_and_keeps_the_canvas(visit, slow, how):
    page = visit(slow, expects=[401])
    unlock(page)
    with page.expect_response("**/generate") as response:
        send(page, WORDS)
    expect(page.locator(".canvas .token").first).to_be_visible()
    button(page, "Stop").click() if how == "button" else page.keyboard.press("Escape")
    card = last_reply(page)
    expect(card).to_contain_text("Stopped.")
    expect(card.locator(".figures")).to_contain_text("/s")
    assert card.locator(".token").count() > 0
    expect(button(page, "Send")).to_be_enabled()
    path = f"/requests/{response.value.headers['x-request-id']}"
    wait_for(lambda: slow.call("GET", path, headers=KEY).json()["status"] == "cancelled")


def test_infill_writes_only_the_gap(visit, demo):
    page = visit(demo)
    page.get_by_role("tab", name="Infill").click()
    page.get_by_role("textbox", name="Prompt").fill("Count from 3 to 9.")
    text = page.get_by_role("textbox", name="Text")
    text.fill("3, 4, ")
    button(page, "Fill").click()
    assert "Mark a gap" in text.evaluate("node => node.validationMessage")
    button(page, "Insert gap").click()
    page.keyboard.type(", 7, 8, 9")
    button(page, "Fill").click()
    card = last_reply(page)
    assert page.get_by_role("article").count() == 1
    assert card.locator(".canvas").text_content() == "3, 4, 5, 6, 7, 8, 9"
    assert card.locator(".token").all_text_contents() == ["5", ",", "6"]
    text.fill("3, 4, ___, 8, 9")
    button(page, "Fill").click()
    expect(page.locator(".canvas").nth(1)).to_have_text("3, 4, 5, 6, 7, 8, 9")
    button(page, "JSON values").click()
    expect(page.get_by_role("article")).to_have_count(3)
    expect(text).to_have_value("3, 4, ___, 8, 9")


def test_a_format_binds_the_reply_and_a_broken_one_is_refused(visit, demo):
    page = visit(demo)
    page.get_by_role("radio", name="Regex").check()
    page.get_by_role("textbox", name="Regex").fill("yes|no")
    send(page, COUNT)
    assert last_reply(page).locator(".canvas").text_content() in ("yes", "no")

    page.get_by_role("radio", name="JSON Schema").check()
    send(page, "Write JSON: Ada is 36 years old and lives in Oslo.")
    assert json.loads(last_reply(page).locator(".canvas").text_content())["name"] == "Ada"
    schema = page.get_by_role("textbox", name="JSON Schema")
    schema.fill('{"type": "string",}')
    send(page, COUNT)
    expect(page.get_by_role("status")).to_contain_text("This is not JSON")
    expect(schema).to_be_focused()
    expect(message_box(page)).to_have_value(COUNT)
    assert page.get_by_role("article").count() == 2

    page.get_by_role("radio", name="Regex").check()
    page.get_by_role("textbox", name="Regex").fill(r"(\d+, )+99")
    page.get_by_role("slider", name="Block length").press("Home")
    page.get_by_role("slider", name="Max tokens").press("Home")
    send(page, COUNT)
    expect(last_reply(page)).to_contain_text("ran out of room")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"data: {json.dumps({'event': 'error', 'message': HTML})}\n\n", HTML),
        (": keep-alive\n\n", "connection was lost"),
    ],
    ids=["error event", "cut short"],
)
def test_a_stream_that_fails_says_so(visit, mock, body, message):
    page = visit(mock)
    page.route("**/generate", lambda route: route.fulfill(body=body))
    send(page, "hello")
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(button(page, "Send")).to_be_enabled()


def test_html_stays_text_and_survives_copy_as_curl(visit, mock):
    page = visit(mock)
    send(page, HTML)
    echo = f"Mock response for: '{HTML}'"
    assert last_reply(page).locator(".canvas").text_content() == echo
    assert page.locator(".question").text_content() == HTML
    assert page.locator(".question *, .canvas :not(span)").count() == 0
    assert page.title() == "unmask playground"

    # The shell splits the command, and this stand-in for curl prints what it would get.
    script = "curl() { printf '%s\\0' \"$@\"; }\n" + clipboard(page, "Copy as curl")
    url, flag, body, _ = subprocess.check_output(["sh", "-c", script], text=True).split("\0")
    assert (url, flag) == (f"{mock.url}/generate", "-d")
    assert mock.generate(**json.loads(body))["text"] == echo


def test_a_needed_key_is_asked_for_and_kept_out_of_curl(visit, slow):
    page = visit(slow, expects=[401])
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key")
    expect(button(page, "Send")).to_be_disabled()
    unlock(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That API key was refused")
    unlock(page)
    expect(button(page, "Send")).to_be_enabled()
    page.reload()
    send(page, "hi")
    expect(last_reply(page)).to_contain_text("Mock response for: 'hi'")
    command = clipboard(page, "Copy as curl")
    assert "$UNMASK_API_KEY" in command and "secret" not in command


def test_loading_shows_until_the_model_is_there(visit, mock):
    loading = {"status": "loading", "model": "big", "error": "downloading, 40%"}

    def hold(page):
        page.route("**/health", lambda route: route.fulfill(status=503, json=loading))

    page = visit(mock, expects=[503], prepare=hold)
    expect(page.get_by_role("status")).to_have_text("Loading the modeldownloading, 40%")
    expect(button(page, "Send")).to_be_disabled()
    page.unroute("**/health")
    expect(button(page, "Send")).to_be_enabled()
    expect(page.get_by_role("status")).to_be_hidden()


def test_it_works_under_a_prefix_by_keyboard_on_a_phone(visit, mock):
    def forward(route):
        assert "/under/" in route.request.url
        route.fulfill(response=route.fetch(url=route.request.url.replace("/under/", "/")))

    phone = {"viewport": {"width": 340, "height": 640}, "color_scheme": "dark"}
    page = visit(mock, prepare=lambda page: page.route("**/*", forward), path="/under/", **phone)
    expect(message_box(page)).to_be_focused()
    for text in ("first", "x" * 60):
        page.keyboard.type(text)
        with page.expect_request("**/generate") as request:
            page.keyboard.press("Enter")
        expect(last_reply(page)).to_contain_text(text)
    assert said(request) == ["first", "Mock response for: 'first'", "x" * 60]
    for box in page.locator("html, #chat .scroller").all():
        assert box.evaluate("node => node.scrollWidth <= node.clientWidth")

    button(page, "Settings").press("Enter")
    expect(page.get_by_role("slider", name="Temperature")).to_be_visible()
    button(page, "Close").click()
    expect(page.get_by_role("slider", name="Temperature")).to_be_hidden()
    page.get_by_role("tab", name="Chat").press("ArrowRight")
    expect(page.get_by_role("tabpanel", name="Infill")).to_be_visible()


def test_any_setting_of_the_controls_is_a_valid_request(visit, mock):
    page = visit(mock)
    rng = random.Random(0)
    expect(button(page, "Send")).to_be_enabled()
    scramble = """draws => {
        for (const [which, where] of draws) {
            const inputs = document.querySelectorAll("aside :is(input:not([name=format]), select)");
            const input = inputs[Math.floor(which * inputs.length)];
            if (input.type === "radio") input.checked = true;
            else if (input.options) input.selectedIndex = Math.floor(where * input.length);
            else input.value = Math.round(where * (input.max || 99));
            for (const kind of ["input", "change"]) input.dispatchEvent(new Event(kind));
        }
        document.querySelector("#chat .chip").click();
    }"""
    sent = set()
    for _ in range(25):
        with page.expect_response("**/generate") as response:
            page.evaluate(scramble, [[rng.random(), rng.random()] for _ in range(8)])
        assert response.value.status == 200, response.value.text()
        sent |= set(response.value.request.post_data_json)
        last_reply(page)
    assert sent >= {"max_tokens", "open_ended"}
    assert sent >= {"steps", "threshold", "factor", "entropy_bound", "top_p", "seed", "cfg_scale"}


def test_a_causal_model_gets_no_diffusion_settings_and_no_infill(visit, mock):
    applies = [name for name in DECODING_FIELDS if not FIELDS[name]["by_method"]]
    health = mock.health()
    health |= {"attention": "causal", "defaults": {n: health["defaults"][n] for n in applies}}
    page = visit(
        mock, prepare=lambda page: page.route("**/health", lambda r: r.fulfill(json=health))
    )
    with page.expect_request("**/generate") as request:
        send(page, "hello")
    assert set(request.value.post_data_json) & set(DECODING_FIELDS) == {"temperature"}
    page.get_by_role("tab", name="Infill").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("cannot infill")
    expect(button(page, "Fill")).to_be_hidden()


def test_a_token_that_changes_is_replayed_as_it_was(visit, mock):
    def snapshot(*tokens):
        details = [{"text": text, "confidence": 0.5, "step": step} for text, step in tokens]
        return f"data: {json.dumps({'nfe': 1, 'tokens': details})}\n\n"

    page = visit(mock)
    body = snapshot(("one", 1), (" too", 1)) + snapshot(("one", 1), (" two", 2))
    page.route("**/generate", lambda route: route.fulfill(body=body))
    send(page, "hello")
    card = last_reply(page)
    expect(card.locator(".canvas")).to_have_text("one two")
    card.get_by_text("two", exact=True).hover()
    expect(card.locator(".detail")).to_contain_text('in step 2, in place of " too"')
    card.get_by_role("slider").fill("1")
    expect(card.locator(".canvas")).to_have_text("one too")


def test_a_model_with_no_masks_gets_its_own_settings(visit):
    with Server("--model", GEMMA, "--device", "cpu") as server:
        page = visit(server)
        with page.expect_request("**/generate") as request:
            send(page, "Reverse: apple moon tree")
        expect(last_reply(page).locator(".canvas")).to_have_text("tree moon apple")
        sent = set(request.value.post_data_json) & set(DECODING_FIELDS)
        assert {"entropy_bound", "max_denoising_steps"} <= sent and "steps" not in sent
        page.close()  # which would go on asking for the server's health


def test_a_server_that_goes_or_changes_is_noticed_with_no_click(visit, mock):
    page = visit(mock, expects=[502])
    expect(button(page, "Send")).to_be_enabled()
    page.route("**/health", lambda route: route.fulfill(status=502))
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    masked_lm = mock.health() | {"model": "bert", "cache_tokens": 0}
    page.route("**/health", lambda route: route.fulfill(json=masked_lm))
    expect(page.get_by_role("tabpanel", name="Infill")).to_be_visible()
    expect(page.get_by_role("radio", name="Dual")).to_have_count(0)


def test_a_phone_on_its_side_has_room_for_the_reply_its_seed_and_a_tapped_token(visit, mock):
    page = visit(mock, viewport={"width": 740, "height": 320}, has_touch=True, is_mobile=True)
    button(page, "Settings").tap()
    page.get_by_role("slider", name="Temperature").fill("10")
    page.get_by_role("textbox", name="Seed").fill("77")
    button(page, "Close").tap()
    page.get_by_role("tab", name="Infill").tap()
    button(page, "A fact").tap()
    card = last_reply(page)
    assert page.locator("#infill .scroller").bounding_box()["height"] > 180
    expect(card.locator(".figures")).to_contain_text("seed 77")
    card.locator(".token").tap()
    expect(card.locator(".detail")).to_contain_text("sure, in step")
    card.locator(".figures").tap()
    expect(card.locator(".detail")).to_contain_text("This step")


def test_a_chat_runs_until_the_model_stops(visit, mock):
    page = visit(mock)
    long = " ".join(["word"] * 300)
    card = chat(page, long)
    expect(card.locator(".reading")).to_have_text(f"Mock response for: '{long}'")
    expect(card.locator(".figures")).to_contain_text("303 tokens")
    expect(card.locator(".note")).to_be_hidden()


def test_the_demo_is_right_at_the_end_of_the_slider(visit, demo):
    page = visit(demo)
    page.get_by_role("radio", name="Threshold").check()
    slider = page.get_by_role("slider", name="Max tokens")
    for key, limit in (("End", "Until it stops"), ("ArrowLeft", "256")):
        slider.press(key)
        expect(slider).to_have_attribute("aria-valuetext", limit)
        card = chat(page, "Count from 3 to 30.")
        assert card.locator(".canvas").text_content() == ", ".join(map(str, range(3, 31)))


def test_stop_does_not_wait_for_a_frozen_server(visit, slow):
    page = visit(slow, expects=[401])
    unlock(page)
    send(page, WORDS)
    expect(page.locator(".canvas .token").first).to_be_visible()
    os.killpg(slow.process.pid, signal.SIGSTOP)
    try:
        button(page, "Stop").click()
        card = last_reply(page)
    finally:
        os.killpg(slow.process.pid, signal.SIGCONT)
    expect(card.locator(".note")).to_have_text("Stopped.")
    expect(card.locator(".canvas")).to_contain_text("Mock")


def test_a_model_that_cannot_infill_says_so_above_earlier_fills(visit, mock):
    page = visit(mock)
    page.get_by_role("tab", name="Infill").click()
    button(page, "A fact").click()
    last_reply(page)
    causal = mock.health() | {"model": "llama", "attention": "causal"}
    page.route("**/health", lambda route: route.fulfill(json=causal))
    page.reload()
    expect(page.locator("#model-name")).to_have_text("llama")
    page.get_by_role("tab", name="Infill").click()
    expect(page.get_by_text("llama cannot infill")).to_be_visible()
    expect(page.locator(".author")).to_have_text("mock")


def test_a_chosen_model_is_loaded_and_answers_and_each_turn_names_its_own(visit, tmp_path):
    (tmp_path / "models.toml").write_text('[first]\n["org/second"]\ncache-tokens = 192\n')
    with Server("--mock", "--models", tmp_path / "models.toml") as server:
        page = visit(server)
        menu = page.get_by_role("combobox", name="Model")
        expect(menu.get_by_role("option")).to_have_text(["first", "org/second"])
        expect(chat(page, WORDS).locator(".note")).to_be_hidden()
        menu.select_option("org/second")
        expect(chat(page, WORDS)).to_contain_text("Cut off at the end of the model's context")

        assert server.post({"model": "org/second"}, "/models/unload").ok
        page.reload()
        expect(menu).to_have_value("org/second")
        expect(chat(page, "back").locator(".reading")).to_have_text("Mock response for: 'back'")
        expect(page.locator(".author")).to_have_text(["first", "org/second", "org/second"])
        page.close()


def test_a_double_click_sends_once(visit, slow):
    page = visit(slow, expects=[401])
    unlock(page)
    message_box(page).fill("one two")
    button(page, "Send").dblclick(delay=40)
    expect(last_reply(page).locator(".reading")).to_have_text("Mock response for: 'one two'")
    assert page.get_by_role("article").count() == 1
