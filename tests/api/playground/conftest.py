import os
import re
import shutil

import pytest

from tests.api.playground.page import expect, sync_playwright
from tests.support.server import Server


@pytest.fixture(scope="module")
def browser():
    if sync_playwright is None:
        pytest.skip("the playground's browser tests need playwright: pip install playwright")
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    if path is None:
        pytest.skip("the playground's browser tests need chromium on PATH, or its path in CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def slow():
    with Server("--mock", "--mock-delay", 0.25, env={"UNMASK_API_KEY": "secret"}) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Open a page, in a new browser profile or `beside` another page.

    Any console error fails the test, but for the HTTP statuses it `expects`.
    """
    contexts = []
    faults = []

    def open_page(server, expects=(), prepare=None, path="/", beside=None, **options):
        def note(message):
            status = re.search(r"responded with a status of (\d+)", message.text)
            if message.type == "error" and not (status and int(status[1]) in expects):
                faults.append((message.text, message.location["url"]))  # as a broken policy gives

        options = {"reduced_motion": "reduce"} | options  # which shows a reply without pacing it
        if not beside:
            contexts.append(browser.new_context(**options))
            contexts[-1].grant_permissions(["clipboard-read", "clipboard-write"])
        page = (beside.context if beside else contexts[-1]).new_page()
        page.on("console", note)
        page.on("pageerror", faults.append)
        if prepare:
            prepare(page)
        page.goto(server.url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
