import shutil

from playwright.sync_api import expect

from tests.browser.driver import answers, choose, press, send

MARKUP = '<img src="/a" onerror="throw 1"> ![x](/b) **bold** ${1+1} {{value}} `a`'


def test_markup_stays_text_and_a_failing_side_leaves_the_other_working(app, page, tiny_quantized, tmp_path):
    shutil.copytree(tiny_quantized(), app.home / "models" / "result")
    page.goto(app.url + "?tab=chat")
    expect(page.get_by_label("Left model")).to_have_value("result")
    choose(page, "Right model", tmp_path / "<i>nothing")
    send(page, MARKUP)
    left, right = answers(page, 2)
    assert page.locator(".prompt").inner_text() == MARKUP
    assert "tokens/s" in left.inner_text()
    assert "<i>nothing' is neither a folder" in right.get_by_role("alert").inner_text()
    assert page.locator("#transcript :is(img, i, strong, code)").count() == 0
    press(page, "New conversation")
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
    page.get_by_label("number input for Temperature").fill("0")
    page.get_by_label("Longest reply, in tokens").fill("60000")
    send(page, "Hello")
    expect(page.locator(".answer .backend")).to_have_text("torch")
    press(page, "Stop")
    assert answers(page, 1)[0].locator(".tags .warn").inner_text() == "stopped"

    page.get_by_label("Longest reply, in tokens").fill("5")
    send(page, "Again")
    assert answers(page, 2)[1].locator(".count").inner_text() == "5 tokens"
