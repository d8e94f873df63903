import shutil
from dataclasses import replace

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from quantui.jobs.store import Order, State, new_job, save_job
from quantui.progress import Progress
from quantui.recipe import Recipe
from tests.browser.driver import name_model, open_tab, press


def test_axe_finds_nothing_serious_and_nothing_overflows_a_phone(app, page, tiny_model, tiny_quantized, monkeypatch):
    monkeypatch.setenv("QUANTUI_HOME", str(app.home))
    shutil.copytree(tiny_quantized(), app.home / "models" / "result")
    progress = Progress("Quantizing", 2, 4, "blocks", 0.5, 9, (0.1, 0.2))
    job = replace(new_job(Order("a/b", Recipe())), name="b", state=State.FAILED, error="Why.", progress=progress)
    job.folder.mkdir(parents=True)
    save_job(job)
    faults = []

    def check(ready):
        expect(page.locator(ready).first).to_be_visible()
        for dark, width in ((True, 390), (False, 1440)):
            page.set_viewport_size({"width": width, "height": 900})
            page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
            page.evaluate("document.getAnimations().forEach(each => each.cancel())")
            if page.evaluate("document.documentElement.scrollWidth") > width:
                faults.append((ready, width, "overflows"))
            for found in Axe().run(page).response["violations"]:
                if found["impact"] in ("serious", "critical"):
                    faults.extend((ready, width, found["id"], node["html"]) for node in found["nodes"])

    page.goto(app.url)
    check(".offers")
    name_model(page, tiny_model())
    press(page, "Continue")
    page.get_by_role("button", name="Expert settings").click()
    check("#advice .callout")
    for tab, ready in {
        "Calibration": "#preview button",
        "Review": ".command",
        "Hardware": "#hardware:has(.capacity):has(.rows)",
        "Jobs": ".job .columns",
        "Models": "#models :text('result')",
        "Chat": "#chat textarea",
    }.items():
        open_tab(page, tab)
        check(ready)
    assert faults == []
