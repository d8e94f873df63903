import csv
import json
import shutil

import pytest
from playwright.sync_api import expect

from quantui.backends.registry import list_backends
from tests.browser.accessibility import faults_in
from tests.browser.chat_steps import field, pick, reopen, seed, unfold
from tests.browser.driver import answers, choose, open_tab, press, send, tab_to
from tests.web.conversations import turn_of, with_reply

MARKUP = '=<img src="/a" onerror="throw 1"> ![x](/b) **bold** ${1+1} {{value}} `a`'
SELECT_START = """reply => {
    const texts = document.createTreeWalker(reply, NodeFilter.SHOW_TEXT);
    while (!texts.nextNode().data.trim());
    getSelection().setBaseAndExtent(texts.currentNode, 0, texts.currentNode, Math.min(3, texts.currentNode.length));
    return String(getSelection()) || "Nothing was selected";
}"""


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
    assert page.locator(".asked :is(img, strong, code)").count() == 0
    expect(page.get_by_role("meter")).to_contain_text("of 4,096 tokens")

    write("Seed", "8")
    hit("Retry")
    expect(page.locator(".footnote").first).to_contain_text("with seed 8")
    expect(page.locator(".versions")).to_have_text("2 / 2")
    tab_to(page, page.locator(".menu summary"))
    page.keyboard.press("Enter")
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

    open_tab(page, "Models")
    press(page, "Chat with result")
    expect(page.locator(".saved").first).to_contain_text("2 messages")
    expect(page.locator(".answer")).to_have_count(0)


def test_a_growing_reply_leaves_the_reader_alone_and_stop_ends_it(app, page, tiny_model):
    def grown():
        before = page.locator(".count").last.inner_text()
        expect(page.locator(".count").last).not_to_have_text(before)

    name, log = str(tiny_model(max_position_embeddings=65_536)), page.locator(".transcript")
    seed(app, "a", with_reply(turn_of("Earlier", "A\n\n" * 40, name=name), reasoning="Hm"))
    page.goto(app.url + "?tab=chat")
    reopen(page, "Earlier")
    expect(page.get_by_label("Left model")).to_have_value(name)
    unfold(page, "Chat settings")
    pick(page, "Left backend", "torch")
    pick(page, "Longest conversation", "As memory allows")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Longest reply, in tokens").fill("60000")
    send(page, "Hello")
    expect(page.locator(".answer .backend").nth(1)).to_have_text("torch")
    expect(page.get_by_role("meter")).to_contain_text("of 65,536 tokens")
    grown()
    assert log.evaluate("log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 2")

    page.get_by_text("Reasoning", exact=True).first.click()
    top = log.evaluate("log => log.scrollTop")
    grown()
    selected = page.locator(".text").last.evaluate(SELECT_START)
    grown()
    assert (page.evaluate("String(getSelection())"), log.evaluate("log => log.scrollTop")) == (selected, top)
    expect(page.locator(".reasoning .markdown")).to_be_visible()
    press(page, "Stop")
    assert answers(page, 2)[1].locator(".readings .warn").inner_text() == "stopped"

    page.get_by_label("Longest reply, in tokens").fill("5")
    page.get_by_label("Top-p").fill("most")
    send(page, "Again")
    expect(page.locator("#transcript").get_by_role("alert")).to_contain_text("top-p cannot be 'most'")
    page.get_by_label("Top-p").fill("")
    press(page, "Send")
    assert answers(page, 3)[2].locator(".count").inner_text() == "5 tokens"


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
    unfold(page, "Chat settings")
    backends = ["auto", *(backend.name for backend in list_backends() if backend.available)]
    page.get_by_label("Left backend").click()
    expect(page.get_by_role("option")).to_have_count(len(backends))
    expect(page.get_by_role("option")).to_contain_text(backends)


@pytest.mark.slow
def test_a_trained_model_calls_a_tool_and_answers_from_the_typed_result(app, page):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city now.", "parameters": parameters}
    page.goto(app.url + "?tab=chat")
    expect(page.get_by_label("Left model")).not_to_have_value("")
    for side in ("Left", "Right"):
        choose(page, f"{side} model", "ibm-granite/granite-4.0-350m")
    unfold(page, "Chat settings")
    unfold(page, "Tools and format")
    field(page, "Temperature").fill("0")
    field(page, "Longest reply").fill("40")
    page.locator("#chat").get_by_role("textbox", name="Tools").fill(json.dumps(tool))
    send(page, "What is the weather in Oslo?")
    page.get_by_label("}, for both sides").fill('{"celsius": 17}')
    expect(page.locator(".answer .call").first).to_contain_text("Oslo")
    press(page, "Send the result")
    expect(answers(page, 4)[2]).to_contain_text("17")
    page.get_by_role("switch").click()
    expect(page.locator(".marked").first).to_contain_text("<tool_call>")
    expect(page.locator(".disagreement b")).to_have_text(["0", "0"])
