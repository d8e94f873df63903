import re
import sys

import psutil
from playwright.sync_api import expect

from quantui.hardware.cpu import probe_cpu
from quantui.quality.record import read_record
from quantui.runtime.backends import choose_backend
from tests.browser.driver import PATIENCE_MS, answers, open_tab, press, send


def test_from_a_hub_name_to_a_chat_beside_the_original(app, page, smollm):
    page.goto(app.url)
    open_tab(page, "Hardware")
    expect(page.locator("#machine")).to_contain_text(probe_cpu().model)
    expect(page.locator("#backends")).to_contain_text(re.compile(rf"{choose_backend('auto')}\s+Available"))

    open_tab(page, "Quantize")
    expect(page.get_by_label("Model name or folder")).to_have_value(smollm)
    press(page, "Choose settings")
    page.get_by_role("radio", name="Fast").check()
    press(page, "Next")
    page.get_by_label("Samples", exact=True).fill("8")
    page.get_by_label("Tokens per sample").fill("256")
    press(page, "Review")
    expect(page.locator("#plan")).to_contain_text("135 million parameters in 30 blocks")
    expect(page.locator("#plan .callout.good")).to_be_visible()
    press(page, "Start quantizing")

    expect(page.locator(".progress")).to_contain_text(re.compile(r"\d+ of 30 blocks.*left", re.DOTALL))
    expect(page.locator(".job .pill")).not_to_have_text("Running", timeout=3 * PATIENCE_MS)
    assert page.locator(".job .pill").inner_text() == "Finished", page.locator(".job").inner_text()
    name = "SmolLM2-135M-Instruct-gptq-4bit"
    record = read_record(app.home / "models" / name)
    assert record.calibration_tokens == 8 * 256
    expect(page.locator(".job .figures")).to_contain_text(f"{record.report.kl:.3f}")

    press(page, "Chat beside the original")
    page.get_by_role("button", name="Chat settings").click()
    page.get_by_label("number input for Temperature").fill("0")
    page.get_by_label("Longest reply, in tokens").fill("16")
    send(page, "What is the capital of France?")
    left, right = answers(page, 2)
    for answer, model in ((left, name), (right, smollm)):
        assert answer.locator("h3").inner_text() == model
        assert "Paris" in answer.inner_text()
        assert re.search(r"[\d.]+ tokens/s\s+first token in [\d.]+ s", answer.inner_text())
    assert left.locator(".backend").inner_text() == choose_backend("auto")

    open_tab(page, "Models")
    expect(page.locator("#shelf")).to_contain_text(record.report.verdict)
    if sys.platform == "linux":
        mapped = " ".join(region.path for region in psutil.Process(app.process.pid).memory_maps())
        assert "libtorch" not in mapped
