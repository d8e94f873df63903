import re

from playwright.sync_api import expect

from quantui.quality.record import read_record
from tests.browser.driver import name_model, open_tab, press, start_job


def test_refusals_appear_inline_and_can_be_mended(app, page, tiny_model, tmp_path):
    page.goto(app.url)
    start, refusal = page.get_by_role("button", name="Start quantizing"), page.locator("#plan").get_by_role("alert")
    name_model(page, tmp_path / "<b>nothing")
    press(page, "Review")
    expect(refusal).to_contain_text("<b>nothing' is neither a folder nor a Hub name")
    expect(start).to_be_disabled()

    open_tab(page, "Model")
    name_model(page, tiny_model())
    open_tab(page, "Calibration")
    page.get_by_label("Samples", exact=True).fill("")
    press(page, "Review")
    expect(refusal).to_contain_text("number of samples")

    press(page, "Back")
    page.get_by_label("Samples", exact=True).fill("4")
    press(page, "Review")
    expect(start).to_be_enabled()
    expect(refusal).to_have_count(0)


def test_a_target_size_takes_the_place_of_bits(app, page, tiny_model):
    page.goto(app.url)
    name_model(page, tiny_model())
    open_tab(page, "Method")
    page.get_by_role("button", name="Expert settings").click()
    for target, words in (("lots", "'lots' is not a size"), ("1kB", "over the target"), (" 113 mb", "widths, 113 MB")):
        open_tab(page, "Method")
        page.get_by_label("Target size").fill(target)
        expect(page.get_by_role("radio", name="8", exact=True)).to_be_disabled()
        open_tab(page, "Review")
        expect(page.locator("#plan")).to_contain_text(words)
    expect(page.locator("#plan .tags")).not_to_contain_text("-bit")

    open_tab(page, "Method")
    page.get_by_label("Target size").fill("")
    page.get_by_role("radio", name="8", exact=True).check()
    open_tab(page, "Review")
    expect(page.locator("#plan .tags")).to_contain_text("8-bit")


def test_only_what_the_runtime_loads_is_offered(app, page, tiny_model):
    def radio(name):
        return page.get_by_role("radio", name=name, exact=True)

    page.goto(app.url)
    name_model(page, tiny_model())
    open_tab(page, "Method")
    page.get_by_role("button", name="Expert settings").click()
    radio("3").check()
    page.get_by_label("Asymmetric").check()
    radio("vLLM").check()
    expect(radio("GGUF")).to_have_count(0)
    expect(radio("3")).to_be_checked()
    radio("GPTQ format").check()
    expect(radio("3")).to_have_count(0)
    expect(page.get_by_label("Asymmetric")).to_be_disabled()
    expect(page.get_by_label("Asymmetric")).not_to_be_checked()
    radio("AWQ format").check()
    expect(page.get_by_label("Target size")).to_be_disabled()
    expect(radio("8")).to_have_count(0)

    radio("Ollama").check()
    expect(radio("GGUF")).to_be_checked()
    expect(radio("compressed-tensors")).to_have_count(0)
    radio("8").check()
    radio("Plain rounding").check()
    start_job(page)
    expect(page.locator(".job .pill").first).to_have_text("Finished")
    assert len(list(app.home.glob("models/*-rtn-8bit-gguf/*-Q8_0.gguf"))) == 1


def test_a_job_survives_a_reload_and_can_be_cancelled(app, page, tiny_model):
    page.goto(app.url)
    name_model(page, tiny_model(num_hidden_layers=48))
    open_tab(page, "Calibration")
    page.get_by_label("Samples", exact=True).fill("128")
    start_job(page)
    blocks = re.compile(r"\d+ of 48 blocks")
    expect(page.locator(".progress")).to_contain_text(blocks)
    name = page.locator(".job h2").inner_text()

    page.reload()
    expect(page.locator(".job h2")).to_have_text(name)
    expect(page.locator(".progress")).to_contain_text(blocks)
    expect(page.locator(".log")).to_contain_text("Quantizing")
    press(page, "Cancel job")
    expect(page.locator(".job .pill")).to_have_text("Cancelled")
    assert not (app.home / "models" / name).exists()


def test_settings_and_uploads_reach_the_result_which_is_deleted_only_once_confirmed(app, page, tiny_model, tmp_path):
    for name in ("my, notes.txt", "scoring.txt"):
        (tmp_path / name).write_text(" ".join(f"{name} line {number}." for number in range(100)))
    page.goto(app.url)
    name_model(page, tiny_model())
    open_tab(page, "Method")
    page.get_by_role("button", name="Expert settings").click()
    for choice in ("AWQ", "8", "Fast", "64"):
        page.get_by_role("radio", name=choice, exact=True).check()
    page.get_by_label("Asymmetric").check()
    page.get_by_label("Keep the basis").check()
    open_tab(page, "Calibration")
    page.get_by_label("Samples", exact=True).fill("2")
    page.get_by_role("radio", name="Upload a file").check()
    page.get_by_role("button", name="Score the result on my own text").click()
    for field, name in (("#calibration-upload", "my, notes.txt"), ("#scoring-upload", "scoring.txt")):
        page.locator(f"{field} input[type=file]").set_input_files(tmp_path / name)
        expect(page.locator(f"{field} .file-preview")).to_be_visible()
    start_job(page)
    expect(page.locator(".job h2")).to_contain_text("awq-8bit")
    expect(page.locator(".job .pill")).to_have_text(re.compile("Finished|Failed"))
    assert page.locator(".job .pill").inner_text() == "Finished", page.locator(".job").inner_text()

    folder = app.home / "models" / page.locator(".job h2").inner_text()
    record = read_record(folder)
    assert str(record.scheme) == "8-bit asymmetric, groups of 64"
    assert (record.recipe.method, record.recipe.effort, record.recipe.keep_basis) == ("awq", "fast", True)
    assert "notes.txt" in record.recipe.calibration[0]
    assert "scoring.txt" in record.report.text

    open_tab(page, "Models")
    press(page, "Delete")
    press(page, "Keep it")
    press(page, "Delete")
    assert folder.exists()
    press(page, "Delete for good")
    expect(page.locator("#shelf")).to_contain_text("No models yet")
    assert not folder.exists()
