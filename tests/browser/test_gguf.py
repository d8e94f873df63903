"""Someone else's GGUF on the Hub, through every tab that takes a model."""

import shutil
import subprocess

import openai
import pytest
from playwright.sync_api import expect

import quantui
from tests.browser.chat_steps import field, unfold
from tests.browser.driver import App, answers, name_model, open_tab, press, send
from tests.formats.gguf_cases import gguf_file, program
from tests.hub_stand_in import serve_hub


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.
def test_it_is_added_scored_chatted_with_served_and_planned(page, tiny_model, tmp_path):
    def add(model, original=""):
        press(page, "Add a checkpoint")
        shelf.locator("[name=model]").fill(model)
        shelf.locator("[name=source]").fill(original)
        press(page, "Add")

    original, shelf = tiny_model(hidden_size=256, head_dim=64), page.locator("#shelf")
    (repo := tmp_path / "repo").mkdir()
    floats = gguf_file(quantui.convert(original, tmp_path / "floats", format="gguf").output)
    command = [program("llama-quantize", "QUANTUI_TEST_LLAMA"), floats, repo / "Tiny-Q4_K_M.gguf", "Q4_K_M", "1"]
    subprocess.run(command, capture_output=True, check=True)
    shutil.copy(floats, repo / "Tiny-BF16.gguf")
    (repo / "Tiny-Q8_0.gguf").write_bytes(floats.read_bytes()[:-100])
    with serve_hub() as hub, App(tmp_path, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "cache")) as app:
        hub.models |= {"lab/Tiny": original, "fan/Tiny-GGUF": repo}
        page.goto(app.url + "?tab=models")
        add("fan/Tiny-GGUF:Q8_0")
        expect(shelf).to_contain_text("is damaged or cut short")
        add("fan/Tiny-GGUF:Q4_K_M", "lab/Tiny")
        expect(shelf.locator(".family h3")).to_contain_text("as it came")
        shelf.get_by_role("button", name="Tiny-Q4_K_M", exact=True).first.click()
        expect(shelf).to_contain_text("KL divergence")

        press(page, "Chat beside the original")
        expect(page.get_by_label("Right model")).to_have_value("lab/Tiny")
        unfold(page, "Chat settings")
        field(page, "Longest reply, in tokens").fill("8")
        send(page, "Hi")
        for answer in answers(page, 2):
            expect(answer.locator(".readings")).to_contain_text("tokens/s")
        client = openai.OpenAI(base_url=f"{app.url}/v1", api_key="none", max_retries=0)
        assert client.completions.create(model="Tiny-Q4_K_M", prompt="Once", max_tokens=2).usage.completion_tokens

        open_tab(page, "Quantize")
        name_model(page, "fan/Tiny-GGUF:")
        page.locator("#offers").get_by_role("button", name="BF16").click()
        expect(page.get_by_role("tab", name="Recipe")).to_have_attribute("aria-selected", "true")
        open_tab(page, "Review")
        expect(page.get_by_role("button", name="Start quantizing")).to_be_enabled()
        expect(page.locator(".command pre")).to_contain_text("fan/Tiny-GGUF:BF16")
        assert [file for file in hub.downloads if file.endswith(".gguf")] == ["Tiny-Q4_K_M.gguf"]
