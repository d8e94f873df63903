"""The wizard's search for the smallest size, from an upload to the result's report."""

import json

import peft
import pytest
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from tests.browser.driver import answers, name_model, open_tab, press, radio, send, start_job, upload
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
    upload(page, "#search-task", task)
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


@pytest.mark.slow
def test_an_adapter_with_a_moved_base_is_searched_again_for_a_lower_share(app, page, tiny_model, tmp_path):
    base, task = model_and_task(tiny_model(), tmp_path)
    untrained = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")  # It answers as its base does.
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), untrained).save_pretrained(tmp_path / "lora")
    moved = base.rename(tmp_path / "moved")
    page.goto(app.url)
    name_model(page, tmp_path / "lora")
    press(page, "Continue")
    expect(page.locator("#model-notice")).to_contain_text("field Base model")
    page.get_by_role("button", name="Base of a LoRA adapter").click()
    page.get_by_label("Base model").fill(str(moved))
    press(page, "Continue")
    radio(page, "The smallest that keeps my task's score").check()
    page.get_by_label("Or the task's path").fill(str(task))
    page.get_by_role("button", name="Search settings").click()
    page.get_by_label("Sizes to try").fill("2bit")
    page.get_by_label("Longest reply").fill("1")
    radio(page, "Plain rounding").check()
    start_job(page)

    expect(page.locator(".job .callout.bad")).to_contain_text("No size that was tried keeps 98%")
    expect(page.locator(".job .tried")).to_contain_text("falls short")
    page.locator(".job").get_by_label("Score to keep").fill("1")
    press(page, "Resume")
    expect(page.locator(".job .verdict")).to_contain_text("2-bit is the smallest size tried that keeps 1%")
    press(page, "Chat beside the original")
    send(page, "Hi")
    for answer in answers(page, 2):
        expect(answer).to_contain_text("tokens/s")
