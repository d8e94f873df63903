"""Retakes the docs' screenshots from the real app, quantizing SmolLM2-135M-Instruct with the wizard's defaults."""

import argparse
import os
import re
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.browser.driver import (
    PATIENCE_MS,
    App,
    answers,
    chromium_path,
    name_model,
    open_tab,
    press,
    radio,
    send,
    start_job,
)
from tests.conftest import SMOLLM

ROOT = Path(__file__).parents[2]
JOB_MS = 60 * 60_000
WIDTH = 1280
# What starts with a slash, a tilde or a drive, and goes on as a path does. Hub names and units do not.
LOCAL_PATH = re.compile(r"(?<!\S)(?:~?/\w+/|[A-Z]:\\)\S*")


def shoot(page, file, last):
    """From the top of the page to the bottom of the element `last`."""
    page.mouse.move(0, 0)
    page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
    page.wait_for_timeout(1000)  # For transitions to end.
    fields = page.locator("input:visible, textarea:visible").evaluate_all("all => all.map(field => field.value)")
    if path := LOCAL_PATH.search(" ".join([page.inner_text("body"), *fields])):
        raise SystemExit(f"{file.name} would show a path of this machine: {path[0]}")
    box = last.bounding_box()
    page.screenshot(
        path=file, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 12}
    )


def quantize(page, folder, quick):
    open_tab(page, "Hardware")
    expect(page.locator("#capacity")).to_contain_text("GB/s")
    shoot(page, folder / "hardware.png", page.locator("#capacity"))

    open_tab(page, "Quantize")
    name_model(page, SMOLLM)
    press(page, "Continue")
    expect(page.locator("#advice")).to_contain_text("4 bits")
    expect(page.locator("#fit")).to_contain_text("135 million parameters")
    shoot(page, folder / "quantize.png", page.get_by_role("tabpanel").filter(visible=True).first)

    if quick:
        radio(page, "Plain rounding").check()
    start_job(page)
    expect(page.locator(".job .pill")).to_have_text(re.compile("Finished|Failed"), timeout=JOB_MS)
    assert page.locator(".job .pill").inner_text() == "Finished", page.locator(".job").inner_text()


def chat(page, folder):
    press(page, "Chat beside the original")
    settings = page.get_by_role("button", name="Chat settings")
    settings.click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Longest reply, in tokens").fill("96")
    settings.click()
    for earlier in ("Name three rivers of Europe.", "What is gravity? Answer in one sentence."):
        send(page, earlier)
        answers(page, 2)
        press(page, "New conversation")
        answers(page, 0)
    send(page, "Write a one-line Python function that reverses a string.")
    answers(page, 2)
    page.get_by_role("switch", name="Show disagreement").click()
    expect(page.locator(".disagreement")).to_contain_text("The original would choose")
    page.set_viewport_size({"width": WIDTH, "height": 400})
    spare = page.locator(".transcript").evaluate("log => log.scrollHeight - log.clientHeight")
    layout = page.locator("#chat-layout").bounding_box()
    page.locator("#chat-layout").evaluate(
        "(each, height) => each.style.height = `${height}px`", layout["height"] + spare
    )
    shoot(page, folder / "chat.png", page.locator("#composer"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "assets" / "screenshots")
    parser.add_argument("--quick", action="store_true", help="round to nearest, to try this script out")
    options = parser.parse_args()
    expect.set_options(timeout=PATIENCE_MS)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        os.environ["QUANTUI_HOME"] = scratch
        with App(Path(scratch)) as app, playwright.chromium.launch(executable_path=chromium_path()) as browser:
            page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
            page.set_default_timeout(PATIENCE_MS)
            page.goto(app.url)
            quantize(page, options.folder, options.quick)
            chat(page, options.folder)


if __name__ == "__main__":
    main()
