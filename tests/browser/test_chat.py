import csv
import json
import shutil

import pytest
from playwright.sync_api import expect

from quantui.backends.registry import list_backends
from tests.browser.accessibility import faults_in
from tests.browser.driver import answers, choose, open_tab, press, send, tab_to

MARKUP = '=<img src="/a" onerror="throw 1"> ![x](/b) **bold** ${1+1} {{value}} `a`'


def test_a_conversation_and_a_batch_by_keyboard_with_markup_kept_as_text(app, page, tiny_quantized, tmp_path):
    def hit(name, role="button"):
        tab_to(page, page.locator("#chat").get_by_role(role, name=name))
        page.keyboard.press("Enter")

    def write(label, text):
        tab_to(page, page.locator("#chat").get_by_label(label).first)
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(text)

    def exported(name):
        with page.expect_download() as download:
            hit(name, "link")
        return download.value.path().read_text(encoding="utf-8-sig")

    shutil.copytree(tiny_quantized(bits=3), app.home / "models" / "result")
    page.goto(app.url + "?tab=chat")
    expect(page.get_by_label("Left model")).to_have_value("result")
    hit("Chat settings")
    write("System prompt", "Be brief.")
    write("Longest reply, in tokens", "24")
    write("Seed", "7")
    write("Message", MARKUP)
    hit("Send")
    for answer in answers(page, 2):
        expect(answer.locator(".readings")).to_contain_text("tokens/s")
        expect(answer.locator(".memory")).to_contain_text("MB RAM")
    assert page.locator(".prompt").inner_text() == MARKUP
    assert page.locator("#transcript :is(img, strong, code)").count() == 0

    write("Seed", "8")
    hit("Regenerate")
    expect(page.locator(".footnote").first).to_contain_text("with seed 8")
    [turn] = json.loads(exported("Export JSON"))["turns"]
    assert [message["content"] for message in turn["answers"][1]["messages"]] == ["Be brief.", MARKUP]
    hit("Show disagreement", "switch")
    expect(answers(page, 2)[0].locator(".disagreement")).to_contain_text("The original would choose otherwise")
    expect(page.locator(".marked rt").first).to_be_visible()

    hit("Run a file of prompts")
    (tmp_path / "prompts.txt").write_text(f"{MARKUP}\nAnother\n")
    page.locator("#prompts-upload input[type=file]").set_input_files(tmp_path / "prompts.txt")
    expect(page.locator("#prompts-upload .file-preview")).to_be_visible()
    hit("Run the prompts")
    expect(page.locator(".batch.done")).to_contain_text("2 of 2 prompts answered")
    expect(page.locator(".batch tbody th")).to_have_text([MARKUP, "Another"])
    rows = list(csv.DictReader(exported("Export CSV").splitlines(keepends=True)))
    assert [row["prompt"] for row in rows] == [f"'{MARKUP}", "Another"]
    assert faults_in(page, "#chat") == []

    page.reload()
    expect(page.locator(".prompt")).to_have_text(MARKUP)
    choose(page, "Right model", tmp_path / "<i>nothing")
    send(page, "Go on")
    left, right = answers(page, 4)[2:]
    assert "tokens/s" in left.inner_text()
    assert "<i>nothing' is neither a folder" in right.get_by_role("alert").inner_text()

    page.set_viewport_size({"width": 390, "height": 844})
    page.evaluate("scrollTo(0, 0)")
    for part in (page.get_by_label("Message", exact=True), page.locator(".chat-tools")):
        expect(part).to_be_in_viewport(ratio=1)
    open_tab(page, "Models")
    press(page, "Chat with result")
    expect(page.locator(".saved").first).to_contain_text("2 messages")
    expect(page.locator(".answer")).to_have_count(0)


def test_stop_ends_the_reply_and_the_chat_goes_on(app, page, tiny_model):
    page.goto(app.url + "?tab=chat")
    expect(page.get_by_label("Left model")).not_to_have_value("")
    choose(page, "Left model", tiny_model(max_position_embeddings=65_536))
    page.get_by_role("button", name="Chat settings").click()
    for label, option in (
        ("Right model", "No model"),
        ("Left backend", "torch"),
        ("Longest conversation", "65,536 tokens"),
    ):
        page.get_by_label(label).click()
        page.get_by_role("option", name=option).click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Longest reply, in tokens").fill("60000")
    send(page, "Hello")
    expect(page.locator(".answer .backend")).to_have_text("torch")
    press(page, "Stop")
    assert answers(page, 1)[0].locator(".readings .warn").inner_text() == "stopped"

    page.get_by_label("Longest reply, in tokens").fill("5")
    page.get_by_label("Top-p").fill("most")
    send(page, "Again")
    expect(page.locator("#transcript").get_by_role("alert")).to_contain_text("top-p cannot be 'most'")
    page.get_by_label("Top-p").fill("")
    press(page, "Send")
    assert answers(page, 2)[1].locator(".count").inner_text() == "5 tokens"


def test_a_list_may_shrink_while_it_is_open(app, page, tiny_quantized):
    for name in ("kept", "gone"):
        shutil.copytree(tiny_quantized(bits=3), app.home / "models" / name)
    page.goto(app.url + "?tab=chat")
    models, options = page.get_by_label("Left model"), page.get_by_role("option")
    models.click()
    expect(page.get_by_role("option", name="gone")).to_be_visible()
    open_tab(page, "Jobs")
    shutil.rmtree(app.home / "models" / "gone")
    held = []
    page.route("**/queue/join*", lambda route: held.append(route))
    open_tab(page, "Chat")
    models.click()
    expect(options).to_have_count(5)
    page.route("**/queue/join*", lambda route: route.continue_())
    for route in held:
        route.continue_()
    expect(options).to_have_count(4)
    expect(options).to_contain_text(["kept", "tiny-llama", "SmolLM2", "No model"])
    expect(models).to_be_focused()


@pytest.mark.slow
def test_the_models_that_chat_was_opened_with_outlast_a_reload(app, page, tiny_quantized):
    for name in ("first", "second"):
        shutil.copytree(tiny_quantized(bits=3), app.home / "models" / name)
    page.goto(app.url + "?tab=models")
    oldest = page.get_by_role("button", name="Chat with").nth(1)  # Unasked, Chat takes the newest.
    name = oldest.get_attribute("value")
    oldest.click()
    page.wait_for_function("JSON.stringify(sessionStorage).includes('revision')")
    page.reload()
    expect(page.get_by_label("Left model")).to_have_value(name)
    backends = ["auto", *(backend.name for backend in list_backends() if backend.available)]
    page.get_by_label("Left backend").click()
    expect(page.get_by_role("option")).to_have_count(len(backends))
    expect(page.get_by_role("option")).to_contain_text(backends)
