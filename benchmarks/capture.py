"""This program records the playground on the demo model, for the README."""

from __future__ import annotations

import io
import os
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.harness import Server, post

TARGET = Path(__file__).parents[1] / "docs" / "playground.webp"


class Film:
    """The page's clock moves only between frames, so a slow machine makes the same film."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.frames: list[Image.Image] = []
        self.durations: list[int] = []

    def hold(self, ms: int) -> None:
        self.frames.append(Image.open(io.BytesIO(self.page.screenshot(animations="disabled"))))
        self.durations.append(ms)
        self.page.clock.run_for(ms)

    def watch_reply(self) -> None:
        self.page.get_by_role("button", name="Stop").wait_for(state="hidden")
        while self.page.get_by_role("button", name="Pause").is_visible():
            self.hold(95)
        self.hold(1500)

    def save(self, path: Path) -> None:
        first, *rest = self.frames
        first.save(
            path,
            save_all=True,
            append_images=rest,
            duration=self.durations,
            lossless=True,
            minimize_size=True,
        )


def perform(page: Page) -> Film:
    film = Film(page)
    page.get_by_role("radio", name="Threshold").check()
    page.get_by_role("button", name="Tell me a story about a fox.").click()
    film.watch_reply()

    page.get_by_role("button", name="Show denoising").click()
    slider = page.get_by_role("slider", name="Step", exact=True)
    for key in ["ArrowLeft"] * 4 + ["ArrowRight"] * 4:
        slider.press(key)
        film.hold(330)

    page.get_by_role("tab", name="Infill").click()
    film.hold(700)
    page.get_by_role("radio", name="Steps").check()
    page.get_by_role("button", name="A story's details").click()
    film.watch_reply()
    return film


def main() -> None:
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if chromium is None:
        sys.exit("put chromium on PATH, or its path in CHROMIUM")
    with Server("serve", "--model", "demo") as server, sync_playwright() as playwright:
        post(server, {"prompt": "Hello"})  # the first request is slower than the rest
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1240, "height": 704}, device_scale_factor=1.5)
        page.clock.install(time=0)
        page.goto(f"http://localhost:{server.port}/")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.clock.pause_at(3600)
        film = perform(page)
    film.save(TARGET)
    print(f"{TARGET}: {len(film.frames)} frames, {TARGET.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
