"""The playground loses nothing to a reload, a second tab, a full disk or an upgrade."""

import json

from tests.api.playground.page import (
    WORDS,
    button,
    chat,
    clipboard,
    delete,
    expect,
    last_reply,
    manage,
    message_box,
    questions,
    said,
    send,
    titles,
    unlock,
)
from tests.support.fixtures import ROOT

# Both of a tab's storages, as the page of release 1edcdfa left them after a session on the mock.
# A second tab then cleared the chat and began another, so the two differ.
FORMAT_1 = json.loads((ROOT / "tests/fixtures/released/playground-1.json").read_text())


def test_nothing_typed_is_lost(visit, mock):
    page = visit(mock)
    send(page, "**first**")
    last_reply(page)
    message_box(page).fill("a draft")
    button(page, "Hello, mock!").click()
    expect(last_reply(page)).to_contain_text("Hello, mock!")
    page.get_by_role("textbox", name="System message").fill("Be brief.")
    page.get_by_role("radio", name="JSON Schema").check()
    page.get_by_role("textbox", name="JSON Schema").fill('{"const": 12345678901234567891}')
    button(page, "Reset").click()
    page.get_by_role("radio", name="Factor").check()
    for leave in (page.reload, lambda: (page.goto(f"{mock.url}/health"), page.go_back())):
        leave()
        expect(page.get_by_role("radio", name="Factor")).to_be_checked()
        expect(page.locator(".reading strong")).to_have_text("first")
        expect(message_box(page)).to_have_value("a draft")
    page.get_by_role("radio", name="JSON Schema").check()
    with page.expect_request("**/generate") as request:
        button(page, "Send").click()
    roles = [message["role"] for message in request.value.post_data_json["messages"]]
    assert roles == ["system", *["user", "assistant"] * 2, "user"]
    expect(last_reply(page).locator("pre")).to_have_text("12345678901234567891")
    page.reload()
    assert '"const":12345678901234567891' in clipboard(page, "Copy as curl")


def test_two_tabs_in_one_conversation_lose_nothing(visit, slow):
    left = visit(slow, expects=[401])
    unlock(left)
    chat(left, "start")
    right = visit(slow, expects=[401], beside=left)
    unlock(right)
    expect(questions(right)).to_have_text(["start"])
    send(left, "left")
    send(right, "right")  # while the first is still being answered
    replies = [f"Mock response for: '{text}'" for text in ("start", "left", "right")]
    for page in (left, right):
        expect(page.locator(".reading")).to_have_text(replies)
    button(right, "New conversation").click()
    chat(right, "apart")
    expect(titles(left)).to_have_text(["apart", "start"])
    expect(questions(left)).to_have_count(3)
    left.close()
    right.close()

    page = visit(slow, expects=[401], beside=left)
    expect(questions(page)).to_have_text(["apart"])
    button(page, "start").click()
    expect(page.locator(".reading")).to_have_text(replies)


def test_a_reload_during_a_reply_keeps_the_card(visit, slow):
    page = visit(slow, expects=[401])
    unlock(page)
    send(page, WORDS)
    expect(page.locator(".canvas .token").nth(2)).to_be_visible()
    seen = page.locator(".canvas .token").all_text_contents()
    page.reload()
    card = last_reply(page)
    expect(card.locator(".note")).to_have_text("Stopped when the page was closed or reloaded.")
    expect(card.locator(".canvas")).to_be_visible()
    assert card.locator(".token").all_text_contents()[: len(seen)] == seen
    with page.expect_request("**/generate") as request:
        button(page, "Continue").click()
    assert said(request)[-1].startswith("Mock response for:")


def test_a_reply_that_was_stopped_at_once_is_no_error_after_a_reload(visit, mock):
    page = visit(mock)
    page.route("**/generate", lambda route: None)  # which never answers
    send(page, "hello")
    page.keyboard.press("Escape")
    page.reload()
    expect(last_reply(page).locator(".note")).to_have_text("Stopped.")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_full_storage_is_reported_and_the_turn_is_stored_once_there_is_room(visit, mock):
    page = visit(mock, path="/health")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": mock.url, "quotaSize": 1})
    page.goto(mock.url)
    chat(page, "precious")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    button(page, "New conversation").click()
    with page.expect_download() as download:
        manage(page, "precious", "Export Markdown")
    assert "Mock response for: 'precious'" in download.value.path().read_text()

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": mock.url})
    chat(page, "later")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    button(page, "precious").click()
    expect(page.locator(".reading")).to_have_text("Mock response for: 'precious'")


def test_the_page_works_with_storage_blocked_and_says_so(visit, mock):
    block = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
        const get = () => { throw new DOMException("", "SecurityError"); };
        Object.defineProperty(window, name, { get });
    }"""
    page = visit(mock, prepare=lambda page: page.add_init_script(block))
    expect(chat(page, "hi").locator(".reading")).to_have_text("Mock response for: 'hi'")
    expect(page.locator("#unsaved")).to_contain_text("does not let this page store")


def test_what_the_released_page_stored_opens_whole(visit, mock):
    page = visit(mock, path="/health")
    page.evaluate("all => { for (const at in all) Object.assign(window[at], all[at]); }", FORMAT_1)
    page.goto(mock.url)
    turns = json.loads(FORMAT_1["sessionStorage"]["unmask-1:/:chat-turns"])
    cards = page.locator("#chat article")
    for _ in range(2):
        expect(titles(page)).to_have_count(3)
        expect(questions(page)).to_have_text([turn["question"] for turn in turns])
        expect(cards.nth(0).locator("strong")).to_have_text("old")
        expect(message_box(page)).to_have_value("an unsent draft")
        page.reload()
    expect(page.get_by_role("radio", name="Factor")).to_be_checked()
    expect(cards.nth(1).locator(".reading")).to_contain_text("2*3*4 in __init__.py")
    expect(cards.nth(2).locator(".canvas")).to_have_text(turns[2]["state"]["result"]["text"])
    expect(cards.nth(3).locator(".thought")).to_have_text("Mock reasoning.")
    expect(cards.nth(4).get_by_role("alert")).to_contain_text("is no regular expression")
    expect(cards.nth(5).locator("pre")).to_have_text("12345678901234567891")
    for stopped in (6, 7):
        expect(cards.nth(stopped).locator(".note")).to_have_text("Stopped.")
    expect(cards.last.locator("header")).to_contain_text("mock")

    with page.expect_request("**/generate") as request:
        chat(page, "new")
    answered = [turn for turn in turns if "result" in turn["state"]]
    history = [(turn["question"], turn["state"]["result"]["text"]) for turn in answered]
    assert said(request) == ["Be brief.", *(text for pair in history for text in pair), "new"]

    button(page, "The capital of France is ___.").click()
    expect(page.locator("#infill .canvas")).to_have_text("The capital of France is mock.")
    button(page, "from another tab").click()
    expect(page.locator("#chat .reading")).to_have_text(["Mock response for: 'from another tab'"])
    delete(page, "from another tab")
    expect(titles(page)).to_have_count(2)
    page.reload()
    expect(titles(page)).to_have_count(2)
