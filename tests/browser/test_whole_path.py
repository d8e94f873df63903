import re
import sys

import psutil
import pytest
from playwright.sync_api import expect

from quantui.backends.registry import choose_backend
from quantui.calibration.text import held_out_text
from quantui.hardware.cpu import probe_cpu
from quantui.results.record import read_record
from tests.browser.driver import PATIENCE_MS, App, answers, radio, tab_to


@pytest.fixture(scope="module")
def running_app(tmp_path_factory):
    """As users start it, with children that are spawned."""
    with App(tmp_path_factory.mktemp("app")) as app:
        yield app


def test_from_a_hub_name_to_a_chat_beside_the_original_by_keyboard_alone(app, page, smollm, tmp_path):
    def press(role, name):
        target = page.get_by_role(role, name=name, exact=role == "tab" or name == "Review")
        expect(target).to_be_enabled()
        tab_to(page, target)
        page.keyboard.press("Enter")

    def write(label, text):
        tab_to(page, page.get_by_label(re.compile(rf"^\s*{label}\b")).filter(visible=True))
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(text)

    def choose(group, name):
        tab_to(page, page.locator("fieldset", has_text=group).get_by_role("radio", checked=True))
        for _ in range(4):
            if not radio(page, name).is_checked():
                page.keyboard.press("ArrowRight")
        expect(radio(page, name)).to_be_checked()

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(app.url)
    press("tab", "Hardware")
    expect(page.locator("#machine")).to_contain_text(probe_cpu().model)
    expect(page.locator("#capacity")).to_contain_text(re.compile(r"70B.*reads memory at [\d.]+ GB/s", re.DOTALL))
    expect(page.locator("#backends")).to_contain_text(re.compile(rf"{choose_backend('auto')}\s+Available"))

    press("tab", "Quantize")
    press("button", re.compile(smollm.partition("/")[2]))
    expect(page.locator("#fit")).to_contain_text("135 million parameters in 30 blocks")
    choose("Method", "GPTQ")
    choose("Effort", "Fast")
    press("button", "Calibration text")
    write("Samples", "2")
    write("Tokens per sample", "256")
    press("button", "Score the result on my own text")
    (tmp_path / "short.txt").write_text(held_out_text()[:3000])
    with page.expect_file_chooser() as chooser:
        tab_to(page, page.locator("#scoring-upload button:has(input[type=file]), #scoring-upload button.center").first)
        page.keyboard.press("Enter")
    chooser.value.set_files(tmp_path / "short.txt")
    expect(page.locator("#scoring-upload .file-preview")).to_be_visible()
    press("button", "Review")
    expect(page.locator(".command")).to_contain_text(re.compile(r"--samples 2 --length 256 --report-text \S+short.txt"))
    press("button", "Start quantizing")

    expect(page.locator(".progress")).to_contain_text(re.compile(r"\d+ of 30 blocks.*left", re.DOTALL))
    expect(page.locator(".job .pill")).not_to_have_text("Running", timeout=3 * PATIENCE_MS)
    assert page.locator(".job .pill").inner_text() == "Finished", page.locator(".job").inner_text()
    name = "SmolLM2-135M-Instruct-gptq-4bit"
    record = read_record(app.home / "models" / name)
    assert record.calibration_tokens == 2 * 256
    expect(page.locator(".job .figures")).to_contain_text(f"{record.report.kl:.3f}")
    expect(page.locator(".columns i[title]")).to_have_count(30)

    press("button", "Open the report")
    expect(page.locator("#models")).to_contain_text(record.report.verdict)
    press("tab", "Jobs")
    press("button", "Chat beside the original")
    press("button", "Chat settings")
    write("Temperature", "0")
    write("Longest reply, in tokens", "16")
    write("Message", "What is the capital of France?")
    press("button", "Send")
    left, right = answers(page, 2)
    for answer, model in ((left, name), (right, smollm)):
        assert answer.locator("h3").inner_text() == model
        assert "Paris" in answer.inner_text()
        assert re.search(r"[\d.]+ tokens/s", answer.inner_text())
    assert left.locator(".backend").inner_text() == choose_backend("auto")

    assert [url for url in requests if not url.startswith(app.url + "/")] == []
    if sys.platform == "linux":
        mapped = " ".join(region.path for region in psutil.Process(app.process.pid).memory_maps())
        assert "libtorch" not in mapped
