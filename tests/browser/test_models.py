"""The Models tab by keyboard, in an app whose Hub is a stand-in on loopback."""

import re
import shutil
import zipfile
from dataclasses import replace
from itertools import combinations

import pytest
from playwright.sync_api import expect

from quantui.jobs.results import add_result
from quantui.results.record import BUILT_IN_TEXT, LayerError, Passage, Report, read_record, write_record
from tests.browser.accessibility import faults_in
from tests.browser.driver import App, tab_to
from tests.results.hub_for_uploads import TOKEN, serve_uploads

LAYERS = (LayerError(0.1, 0.05), LayerError(0.3, 0.2))
REPORT = Report(
    0.0812, 0.85, 21.0, 20.0, 4096, BUILT_IN_TEXT, LAYERS, (Passage("To be <b>", " or", 1.5, "a", 0.9, "b", 0.4),)
)


@pytest.fixture(scope="module")
def hub():
    with serve_uploads() as server:
        yield server


@pytest.fixture(scope="module")
def running_app(hub, tmp_path_factory):
    with App(tmp_path_factory.mktemp("app"), HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1") as app:
        yield app


def test_add_report_download_convert_publish_and_delete(page, app, hub, tiny_quantized, tmp_path):
    def press(name, role="button"):
        tab_to(page, shelf.get_by_role(role, name=name, exact=True).first)
        page.keyboard.press("Enter")

    def write(label, text):
        expect(shelf.get_by_label(re.compile(rf"^\s*{label}"))).to_be_focused()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(str(text))

    shelf, folder = page.locator("#shelf"), shutil.copytree(tiny_quantized(), tmp_path / "my model")
    (folder / "secrets.env").touch()
    write_record(folder, replace(read_record(folder), report=REPORT))
    page.goto(app.url + "?tab=models")
    expect(shelf).to_contain_text("No models yet")
    for named, outcome in ((tmp_path, "has no config.json"), (folder, "Added as my-model")):
        press("Add a checkpoint")
        write("Checkpoint", named)
        page.keyboard.press("Enter")
        expect(shelf).to_contain_text(outcome)

    press("my-model")
    expect(shelf.locator(".verdict")).to_have_text(REPORT.verdict)
    expect(shelf.locator(".layers")).to_contain_text("Block 2 is hurt most, by 30.0%")
    expect(shelf.locator(".passage")).to_have_text("…To be <b> or…")
    with page.expect_download() as download:
        press("Download", "link")
    weights = (folder / "model.safetensors").read_bytes()
    assert zipfile.ZipFile(download.value.path()).read("model-compressed-tensors/model.safetensors") == weights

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
    listed = shelf.locator(".upload code").all_inner_texts()
    expect(shelf.locator("form")).to_contain_text("Left out, since no runtime needs them: secrets.env")
    press("Upload")
    expect(shelf.locator(".activity")).to_contain_text(f"Published at {hub.url}/ada/small")
    repository = hub.repositories["ada/small"]
    assert (repository.private, repository.files["model.safetensors"]) == (True, weights)
    assert b"| 0.0812 | 85.0% |" in repository.files["README.md"]
    assert repository.files.keys() == {".gitattributes", *listed}
    press("Publish")
    write("Repository", "ada/small")
    page.keyboard.press("Tab")
    write("Token", TOKEN)
    shelf.get_by_label("Keep it private").uncheck()
    press("Upload")
    expect(shelf.locator(".activity")).to_contain_text("ada/small was already private, and stays so.")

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
    assert not [file for file in app.home.parent.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_the_list_follows_the_disk_and_a_report_has_an_address(page, app, tiny_quantized, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTUI_HOME", str(app.home))
    shelf = page.locator("#shelf")
    page.goto(app.url + "?tab=models")
    expect(shelf).to_contain_text("No models yet")
    for number, kl in enumerate([0.03] * 6 + [0.031, 0.4, 0.02]):
        folder = shutil.copytree(tiny_quantized(), tmp_path / f"a&b {number}")
        write_record(folder, replace(read_record(folder), report=replace(REPORT, kl=kl), size_bytes=10**9 + number))
        add_result(folder)
    expect(shelf.locator(".result")).to_have_count(9)
    for width in (390, 1440):
        page.set_viewport_size({"width": width, "height": 844})
        boxes = [each.bounding_box() for each in shelf.locator(".size-plot text").all()]
        assert shelf.locator("text.number").count() == 9
        assert [pair for pair in combinations(boxes, 2) if overlap(*pair)] == []

    shelf.get_by_role("button", name="a-b-7", exact=True).click()
    expect(page).to_have_url(re.compile("result=a-b-7"))
    page.go_back()
    expect(shelf.locator(".result")).to_have_count(9)
    page.go_forward()
    page.reload()
    expect(shelf.locator("h2")).to_have_text("a-b-7")

    moved = (tmp_path / "a&b 7").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "a&b 8")
    expect(shelf).to_contain_text("There is no result named 'a-b-7'")
    expect(shelf.locator(".missing .result")).to_have_count(2)
    shelf.get_by_role("button", name="Remove a-b-8").click()
    expect(shelf.get_by_role("button", name="Keep it")).to_be_focused()
    assert faults_in(page, "#shelf") == []
    shelf.get_by_role("button", name="Remove from the list").click()
    expect(shelf.locator(".missing .result")).to_have_count(1)
    shelf.get_by_role("button", name="Add a-b-7 from its new folder").click()
    shelf.locator("[name=model]").fill(str(moved))
    page.keyboard.press("Enter")
    expect(shelf).to_contain_text("Added as a-b-7")
    expect(shelf.locator(".missing")).to_have_count(0)

    shelf.get_by_role("button", name="Measure the speed of a-b-0").click()
    shelf.get_by_role("button", name="Cancel Timing a-b-0").click()
    expect(shelf.locator(".task.running")).to_contain_text("Stop it?")
    shelf.get_by_role("button", name="Stop it").click()
    expect(shelf.locator(".task.running")).to_have_count(0)


def overlap(one, other):
    sides = (("x", "width"), ("y", "height"))
    return all(one[at] < other[at] + other[size] and other[at] < one[at] + one[size] for at, size in sides)
