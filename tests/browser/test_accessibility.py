from dataclasses import replace

from playwright.sync_api import expect

from quantui.core.progress import Progress
from quantui.jobs.store import State, new_job, save_job
from quantui.methods.recipe import Recipe
from quantui.planning.job_spec import JobSpec
from tests.browser.accessibility import faults_in
from tests.browser.driver import name_model, open_tab, press


def test_axe_finds_nothing_serious_and_nothing_overflows_a_phone(app, page, tiny_model, monkeypatch):
    monkeypatch.setenv("QUANTUI_HOME", str(app.home))
    progress = Progress("Quantizing", 2, 4, "blocks", 0.5, 9, (0.1, 0.2))
    job = replace(new_job(JobSpec("a/b", Recipe())), name="b", state=State.FAILED, error="Why.", progress=progress)
    job.folder.mkdir(parents=True)
    save_job(job)
    faults = []

    def check(ready):
        expect(page.locator(ready).first).to_be_visible()
        faults.extend((ready, *fault) for fault in faults_in(page))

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
    }.items():
        open_tab(page, tab)
        check(ready)
    assert faults == []


def test_the_check_finds_serious_faults_each_time(page):
    page.set_content("<main><h1>Fine</h1><h4>A lesser fault</h4></main>")
    assert faults_in(page) == []
    page.evaluate("""document.body.innerHTML += '<button></button><p style="color: #eee; width: 500px">Faint</p>'""")
    assert {fault[1] for fault in faults_in(page)} == {"button-name", "color-contrast", "overflows"}
