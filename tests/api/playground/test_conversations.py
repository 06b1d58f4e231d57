"""The list of conversations, and what can be done to a turn."""

import json

from tests.api.playground.page import (
    WORDS,
    button,
    chat,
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


def test_conversations_are_listed_renamed_exported_and_deleted(visit, mock):
    page = visit(mock)
    chat(page, "first")
    message_box(page).fill("unsent")
    button(page, "New conversation").click()
    expect(message_box(page)).to_have_value("")
    chat(page, "second")
    expect(titles(page)).to_have_text(["second", "first"])
    button(page, "first").click()
    expect(questions(page)).to_have_text(["first"])
    expect(message_box(page)).to_have_value("unsent")

    button(page, "Options for first").click()
    page.get_by_role("textbox", name="Name").fill("<b>A/B</b>")
    page.keyboard.press("Enter")
    chat(page, "more")
    page.reload()
    expect(titles(page)).to_have_text(["<b>A/B</b>", "second"])
    page.get_by_role("searchbox").fill("SEC")
    expect(titles(page)).to_have_text(["second"])

    with page.expect_download() as download:
        manage(page, "second", "Export Markdown")
    assert download.value.suggested_filename == "second.md"
    markdown = "# second\n\n## You\n\nsecond\n\n## mock\n\nMock response for: 'second'\n"
    assert download.value.path().read_text() == markdown

    page.get_by_role("searchbox").clear()
    manage(page, "second", "Delete…")
    button(page, "Cancel").click()
    delete(page, "<b>A/B</b>")
    expect(questions(page)).to_have_count(0)
    expect(titles(page)).to_have_text(["second"])
    page.reload()
    expect(titles(page)).to_have_text(["second"])


def test_an_earlier_turn_is_retried_and_edited_in_its_place(visit, mock):
    page = visit(mock, expects=[503])
    chat(page, "one")
    busy = {"error": {"message": "it is busy"}}
    page.route("**/generate", lambda route: route.fulfill(status=503, json=busy), times=1)
    expect(chat(page, "two").get_by_role("alert")).to_have_text("Error 503 it is busy")
    chat(page, "three")
    turn = page.locator(".turn").nth(1)
    with page.expect_request("**/generate") as request:
        button(turn, "Try again").click()
    assert said(request) == ["one", "Mock response for: 'one'", "two"]
    expect(turn.locator(".reading")).to_have_text("Mock response for: 'two'")
    expect(turn.locator(".versions")).to_be_hidden()

    button(turn, "Edit").click()
    turn.get_by_role("textbox").fill("deux")
    button(turn, "Send edit").click()
    expect(turn.locator(".reading")).to_have_text("Mock response for: 'deux'")
    expect(questions(page)).to_have_text(["one", "deux", "three"])
    button(turn, "Previous version").click()
    page.reload()
    expect(questions(page)).to_have_text(["one", "two", "three"])
    with page.expect_request("**/generate") as request:
        chat(page, "four")
    assert said(request)[::2] == ["one", "two", "three", "four"]

    with page.expect_download() as download:
        manage(page, "one", "Export JSON")
    second = json.loads(download.value.path().read_text())["turns"][1]
    assert second["reply"] == "Mock response for: 'two'"
    assert [version["message"] for version in second["other_versions"]] == ["deux"]


def test_a_reply_that_was_cut_is_continued(visit, demo):
    page = visit(demo)
    page.get_by_role("radio", name="Threshold").check()
    page.get_by_role("slider", name="Max tokens").press("Home")
    expect(chat(page, "Count from 3 to 30.")).to_contain_text("Cut off at the limit of 32 tokens")
    page.get_by_role("slider", name="Max tokens").press("End")
    button(page, "Continue").click()
    whole = ", ".join(map(str, range(3, 31)))
    expect(page.locator(".reading")).to_have_text(whole)
    assert last_reply(page).locator(".canvas").text_content() == whole


def test_old_turns_are_left_out_of_a_full_context_and_the_page_says_so(visit, mock):
    page = visit(mock, expects=[400])
    page.get_by_role("textbox", name="System message").fill("Be brief.")
    page.get_by_role("slider", name="Max tokens").press("Home")
    texts = [f"{word} " * 900 for word in "abc"]
    for text in texts[:2]:
        expect(chat(page, text).locator(".omitted")).to_be_hidden()
    with page.expect_request("**/generate") as request:
        card = chat(page, texts[2])
    system, *turns = said(request)
    assert [system, *turns[::2]] == ["Be brief.", *texts[1:]]
    expect(card).to_contain_text("The oldest turn was left out")
    expect(card.locator(".reading")).to_contain_text("Mock response for: 'c c")

    alert = chat(page, "d " * 5000).get_by_role("alert")
    expect(alert).to_contain_text("too long for the model. Edit it to be shorter")


def test_a_reply_goes_on_while_another_conversation_is_open(visit, slow):
    page = visit(slow, expects=[401])
    unlock(page)
    send(page, "one two three")
    button(page, "New conversation").click()
    send(page, WORDS)
    expect(titles(page)).to_have_count(2)
    delete(page, WORDS[:80].strip())
    button(page, "one two three").click()
    expect(last_reply(page).locator(".reading")).to_have_text("Mock response for: 'one two three'")
    page.reload()
    expect(titles(page)).to_have_text(["one two three"])
