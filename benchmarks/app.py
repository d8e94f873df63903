"""Times the app as a browser sees it: its start, its answers while a job runs, and with --demo the whole demo.

It starts `python app.py` from this checkout with an empty home folder, and needs Playwright and Chromium.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from measure import Target, judge_targets
from playwright.sync_api import Page, expect, sync_playwright

PATIENCE_SECONDS = 600
# From a click until the page shows the server's answer to it.
TIME_CLICK = """async (button, awaited) => {
    const started = performance.now();
    button.click();
    while (!document.querySelector(awaited)?.offsetParent) await new Promise((done) => setTimeout(done, 2));
    return performance.now() - started;
}"""


def wait_for_page(url: str, app: subprocess.Popen[bytes]) -> None:
    while app.poll() is None:
        try:
            urllib.request.urlopen(url).read()
            return
        except OSError:
            time.sleep(0.02)
    sys.exit("The app ended.")


def answer_times(page: Page, count: int) -> list[float]:
    """Milliseconds for the wizard's Back button, which goes through the server's queue."""
    page.get_by_role("tab", name="Quantize").click()
    page.get_by_role("tab", name="Recipe").click()
    times = []
    for _ in range(count):
        page.wait_for_timeout(300)
        times.append(page.get_by_role("button", name="Back").evaluate(TIME_CLICK, "#offers"))
        page.get_by_role("tab", name="Recipe").click()
    page.get_by_role("tab", name="Jobs").click()
    expect(page.locator(".job .pill")).to_have_text("Running", timeout=5000)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", action="store_true", help="wait for the demo's first reply too")
    parser.add_argument("--app", default=Path(__file__).parents[1] / "app.py", help="another checkout's app.py")
    parser.add_argument("--python", default=sys.executable, help="another environment's Python")
    options = parser.parse_args()
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        browser = shutil.which("chromium") or shutil.which("chromium-headless-shell")
        page = playwright.chromium.launch(executable_path=browser).new_page()
        started, url = time.monotonic(), f"http://127.0.0.1:{port}"
        variables = os.environ | {"QUANTUI_HOME": home, "GRADIO_SERVER_PORT": str(port)}
        app = subprocess.Popen([options.python, options.app], env=variables, cwd=Path(options.app).parent)
        try:
            wait_for_page(url, app)
            targets = [Target("seconds until the page is served", time.monotonic() - started, most=5)]
            page.goto(url)
            expect(page.get_by_role("button", name="Run the demo")).to_be_visible()
            targets.append(Target("seconds until it is drawn", time.monotonic() - started))
            page.get_by_role("button", name="Run the demo").click()
            clicked = time.monotonic()
            expect(page.locator(".progress:has-text('blocks'), .callout.bad").first).to_be_visible()
            if refusals := page.locator(".callout.bad").all_inner_texts():
                sys.exit(refusals[0])
            times = answer_times(page, 20)
            targets.append(Target("ms to answer a click during a job, median", statistics.median(times), most=300))
            targets.append(Target("the slowest of 20", max(times), most=300))
            if options.demo:
                expect(page.locator(".answer.done").first).to_contain_text("tokens/s")
                targets.append(Target("seconds from the demo's click to a reply", time.monotonic() - clicked, most=180))
                print(page.locator(".answer.done").first.inner_text())
        finally:
            app.terminate()
            app.wait()
    judge_targets(targets)


if __name__ == "__main__":
    main()
