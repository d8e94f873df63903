"""The Models tab by keyboard, in an app whose Hub is a stand-in on loopback."""

import re
import shutil
import zipfile
from dataclasses import replace

from playwright.sync_api import expect

from quantui.quality.record import LayerError, Passage, Report, read_record, write_record
from tests.browser.accessibility import faults_in
from tests.browser.driver import App, tab_to
from tests.quality.hub_for_uploads import TOKEN, serve_uploads

LAYERS, PASSAGES = (
    (LayerError(0.1, 0.05), LayerError(0.3, 0.2)),
    (Passage("To be <b>", " or", 1.5, "a", 0.9, "b", 0.4),),
)


def test_add_report_download_convert_publish_and_delete(page, tiny_quantized, tmp_path):
    def press(name, role="button"):
        tab_to(page, shelf.get_by_role(role, name=name, exact=True).first)
        page.keyboard.press("Enter")

    def write(label, text):
        expect(shelf.get_by_label(re.compile(rf"^\s*{label}"))).to_be_focused()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(str(text))

    shelf, folder = page.locator("#shelf"), shutil.copytree(tiny_quantized(), tmp_path / "my model")
    report = Report(0.0812, 0.85, 21.0, 20.0, 4096, "a text", LAYERS, PASSAGES)
    write_record(folder, replace(read_record(folder), report=report))
    with serve_uploads() as hub, App(tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1") as app:
        page.goto(app.url + "?tab=models")
        expect(shelf).to_contain_text("No models yet")
        for named, outcome in ((tmp_path, "has no config.json"), (folder, "Added as my-model")):
            press("Add a checkpoint")
            write("Checkpoint", named)
            page.keyboard.press("Enter")
            expect(shelf).to_contain_text(outcome)

        press("my-model")
        expect(shelf.locator(".verdict")).to_have_text(report.verdict)
        expect(shelf.locator(".layers")).to_contain_text("Block 2 is hurt most, by 30.0%")
        expect(shelf.locator(".passage")).to_have_text("…To be <b> or…")
        with page.expect_download() as download:
            press("Download", "link")
        weights = (folder / "model.safetensors").read_bytes()
        assert zipfile.ZipFile(download.value.path()).read("my-model/model.safetensors") == weights

        press("Convert")
        expect(shelf.get_by_role("radio", name="gptq")).to_be_focused()
        press("Save the copy")
        expect(shelf.locator("form")).to_have_count(0)
        press("Publish")
        write("Repository", "ada/small")
        page.keyboard.press("Tab")
        write("Token", TOKEN)
        expect(shelf).to_contain_text("Saved as my-model-gptq")  # Redrawing has kept what was typed.
        assert faults_in(page, "#shelf") == []
        press("Upload")
        expect(shelf.locator(".activity")).to_contain_text(f"Published at {hub.url}/ada/small")
        repository = hub.repositories["ada/small"]
        assert (repository.private, repository.files["model.safetensors"]) == (True, weights)
        assert b"| 0.0812 | 85.0% |" in repository.files["README.md"]

        press("All models")
        expect(shelf.locator(".point")).to_have_count(2)
        assert faults_in(page, "#shelf") == []
        press("my-model-gptq")
        press("Delete")
        expect(shelf.get_by_role("button", name="Keep it")).to_be_focused()
        assert (app.home / "models" / "my-model-gptq" / "config.json").exists()
        press("Delete for good")
        expect(shelf.locator(".result")).to_have_count(1)
        expect(shelf).not_to_contain_text("Saved as")
        assert list((app.home / "models").iterdir()) == []
        page.close()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
