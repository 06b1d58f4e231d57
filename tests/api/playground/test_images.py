"""Images in a chat."""

from tests.api.playground.page import button, chat, expect, last_reply, message_box
from tests.support.vision import picture, saved


def attach(page, name, data):
    page.locator("input[type=file]").set_input_files(
        {"name": name, "mimeType": "image/png", "buffer": data}
    )


def test_an_image_is_sent_kept_and_sent_again_with_an_edit(visit, seeing):
    page = visit(seeing)
    expect(button(page, "Add image")).to_be_visible()
    attach(page, "notes.png", b"no image")
    expect(page.get_by_text("notes.png is not an image")).to_be_visible()
    for number in (1, 2):
        attach(page, "a.png", saved(picture(number, 30 * number, 60)))
        expect(button(page, f"Remove image {number}")).to_be_visible()
    button(page, "Remove image 1").click()
    with page.expect_request("**/generate") as first:
        chat(page, "What is it?")
    (message,) = first.value.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "text"]
    expect(button(page, "Remove image 1")).to_be_hidden()
    expect(last_reply(page).locator(".error")).to_be_hidden()

    page.reload()
    expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 60)
    expect(message_box(page)).to_be_focused()
    button(page, "Edit").click()
    page.get_by_label("Edited message").fill("And now?")
    with page.expect_request("**/generate") as second:
        button(page, "Send edit").click()
    assert second.value.post_data_json["messages"][0]["content"][0] == message["content"][0]


def test_a_model_that_cannot_see_offers_no_images(visit, mock):
    page = visit(mock)
    chat(page, "Hello")
    expect(button(page, "Add image")).to_be_hidden()
