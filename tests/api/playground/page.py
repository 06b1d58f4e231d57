"""What a user does on the playground's page."""

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

COUNT = "Count from 3 to 12."
COUNTED = "3, 4, 5, 6, 7, 8, 9, 10, 11, 12"
HTML = """<img src=x onerror="document.title='ran'"><script>alert(1)</script> <b>it's</b> &amp;"""
KEY = {"Authorization": "Bearer secret"}
WORDS = " ".join(["word"] * 120)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def message_box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def send(page, text):
    message_box(page).fill(text)
    button(page, "Send").click()


def last_reply(page):
    card = page.get_by_role("article").last
    expect(card).to_have_attribute("aria-busy", "false")
    return card


def unlock(page, key="secret"):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def clipboard(page, name):
    button(page, name).last.click()
    expect(button(page, "Copied").last).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def chat(page, text):
    with page.expect_response("**/generate"):
        send(page, text)
    expect(button(page, "Stop")).to_be_hidden()
    return last_reply(page)


def questions(page):
    return page.locator("#chat .question")


def titles(page):
    return page.locator("#conversations .open")


def manage(page, title, action):
    button(page, f"Options for {title}").click()
    button(page, action).click()


def delete(page, title):
    manage(page, title, "Delete…")
    button(page, "Delete").click()


def said(request):
    return [message["content"] for message in request.value.post_data_json["messages"]]
