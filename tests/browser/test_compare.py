import json
import re
import shutil

from playwright.sync_api import expect

import quantui
from tests.browser.accessibility import faults_in
from tests.browser.driver import open_tab, press, upload

MARKUP = "<img src=x onerror=alert(1)> **bold**"


def test_comparing_two_results_on_an_uploaded_task(app, page, tiny_model, tiny_quantized, tmp_path):
    shutil.copytree(tiny_quantized(bits=2), app.home / "models" / "coarse")
    prompts = [f"{MARKUP} {number}" for number in range(16)]
    replies = quantui.load(tiny_model("llama")).chat_many(prompts, temperature=0, max_tokens=6)
    rows = [{"prompt": prompt, "expected": reply.text} for prompt, reply in zip(prompts, replies, strict=True)]
    rows = [row for row in rows if row["expected"].strip()][:4]  # A random model may give no whole character.
    (task := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))

    page.goto(app.url)
    open_tab(page, "Compare")
    press(page, "Compare")
    expect(page.locator("#compare-notice")).to_contain_text("No model is chosen")
    page.get_by_role("checkbox", name="coarse").check()
    page.get_by_label("Other models").fill(str(tiny_quantized(bits=8)))
    page.get_by_label("Longest reply, in tokens").fill("6")
    upload(page, "#task-upload", task)
    press(page, "Compare")
    board = page.locator("#comparison")
    expect(board.get_by_role("status")).to_be_visible()
    page.reload()
    expect(board.get_by_role("status")).to_have_text(re.compile("Finished|Failed"))
    assert board.get_by_role("alert").all_inner_texts() == []

    expect(board.get_by_role("rowheader")).to_have_text(["1Original", "2coarse", "3tiny-llama-8bit"])
    expect(board.locator('[data-label="Task score"] b').first).to_have_text("100.0%")
    expect(board.locator(".findings")).to_contain_text("4 rows are too few to tell coarse from the original")
    expect(board.locator(".mark.fits .whisker")).to_have_count(3)
    expect(board.locator(".flips .asked").first).to_contain_text(MARKUP)
    expect(board.locator("img")).to_have_count(0)
    with page.expect_download() as download:
        press(page, "Download as JSON")
    coarse = json.loads(download.value.path().read_text())["models"][0]
    expect(board.locator(".flips .asked")).to_have_count(round(4 * (1 - coarse["task_score"])))
    assert faults_in(page, "#compare") == []

    press(page, "Delete")
    press(page, "Delete for good")
    expect(board).to_be_hidden()
