import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.driver import PATIENCE_MS, App, chromium_path

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    # Playwright's routes could refuse the rest too, but they turn off the browser's caches.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
]
_OURS = re.compile(r"http://(127\.0\.0\.1|localhost):|blob:|data:")
# The timer of Gradio's loading screen outlives it, and draws 60 empty frames a second for as long as the page is open.
_SLOW_ENDLESS_ANIMATIONS = """{
    const request = requestAnimationFrame;
    let running = 0;
    window.requestAnimationFrame = (draw) => {
        const frames = running + 1;
        const next = () => request((time) => {
            running = frames;
            try { draw(time); } finally { running = 0; }
        });
        if (frames <= 90) return next();
        setTimeout(next, 1000);
        return 0;
    };
}"""


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=_FLAGS)


@pytest.fixture(scope="package")
def running_app(tmp_path_factory):
    with App(tmp_path_factory.mktemp("app"), forks=True) as app:
        yield app


@pytest.fixture
def app(running_app):
    """The shared app, with no results in it and its forms blank."""
    for folder in ("models", "listings", "forms", "conversations", "batches"):
        shutil.rmtree(running_app.home / folder, ignore_errors=True)
    return running_app


@pytest.fixture
def new_page(browser):
    """Makes a new visitor. The test fails if a page throws, or asks for anything from beyond loopback."""
    faults = []

    def visit():
        context = contexts.enter_context(browser.new_context(viewport={"width": 1440, "height": 1000}))
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: _OURS.match(request.url) or faults.append(request.url))
        context.add_init_script(_SLOW_ENDLESS_ANIMATIONS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        return page

    with ExitStack() as contexts:
        yield visit
    assert not faults, "\n".join(faults)


@pytest.fixture
def page(new_page):
    return new_page()
