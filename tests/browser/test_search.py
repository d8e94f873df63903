"""The wizard's search for the smallest size, from an upload to the result's report."""

import json

from playwright.sync_api import expect

from tests.browser.driver import name_model, open_tab, press, radio, upload
from tests.pipeline.own_answers import model_and_task


def test_a_search_is_set_up_followed_and_reported(app, page, tiny_model, tmp_path):
    (few := tmp_path / "few.jsonl").write_text(json.dumps({"prompt": "Why?", "expected": "So"}))
    model, task = model_and_task(tiny_model(), tmp_path)
    page.goto(app.url)
    name_model(page, model)
    press(page, "Continue")
    radio(page, "The smallest that keeps my task's score").check()
    expect(page.get_by_label("Target size")).to_be_hidden()
    expect(page.locator("#advice")).to_contain_text("The search needs your task")
    page.get_by_label("Or the task's path").fill(str(few))
    radio(page, "Plain rounding").check()
    expect(page.locator("#advice")).to_contain_text("a search needs at least 20")

    page.get_by_label("Or the task's path").fill("")
    upload(page, "#task-upload", task)
    page.get_by_label("Score to keep").fill("80")
    page.get_by_role("button", name="Search settings").click()
    page.get_by_label("Sizes to try").fill("2bit, 8bit")
    page.get_by_label("Longest reply").fill("1")
    open_tab(page, "Review")
    expect(page.locator(".command pre")).to_contain_text("--keep-score 0.8 --among 2-bit,8-bit --max-tokens 1")
    expect(page.locator("#plan")).to_contain_text("It searches on 20 rows, and confirms its pick on 20 others")

    press(page, "Start quantizing")
    expect(page.locator(".job .verdict")).to_contain_text("8-bit is the smallest size tried that keeps 80%")
    expect(page.locator(".job .tried tbody tr")).to_contain_text(["original", "falls short", "picked"])
    press(page, "Open the report")
    expect(page.locator(".result-report")).to_contain_text("merger.jsonl")
    expect(page.locator(".result-report .tried .picked")).to_contain_text("8-bit")
