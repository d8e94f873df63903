"""A public app, whose Hub is a stand-in on loopback."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from quantui.jobs.review import DEMO, DEMO_PROMPT
from tests.browser.driver import App, answers, name_model, open_tab, press, radio, start_job
from tests.hub_stand_in import serve_hub

TOKEN, MACHINE_TOKEN = "hf_belongsToAda", "hf_belongsToTheMachine"


@pytest.fixture(scope="module")
def public(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("public")
    own_code = shutil.copytree(tiny_model(), folder / "own-code")
    (own_code / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((own_code / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (own_code / "config.json").write_text(json.dumps(config))
    with serve_hub() as hub:
        hub.models = {DEMO.model: tiny_model(), "ada/secret": tiny_model(), "owner/own-code": own_code}
        hub.private["ada/secret"] = TOKEN
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hub"), "HF_TOKEN": MACHINE_TOKEN}
        with App(folder, "--public", forks=True, **variables, HF_HUB_OFFLINE="0") as app:
            yield app
        assert TOKEN in hub.tokens_seen
        assert MACHINE_TOKEN not in hub.tokens_seen
    assert not (folder / "ran").exists()
    assert not [file for file in folder.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def in_another_sites_frame(page, app):
    """As a Space's page shows it. To a browser, localhost and 127.0.0.1 are different sites."""
    page.goto(app.url.replace("127.0.0.1", "localhost") + "/robots.txt")
    page.set_content(f'<iframe src="{app.url}" width="1400" height="1400"></iframe>')
    return page.frame_locator("iframe")


def test_two_visitors_at_once_see_only_their_own(public, new_page, tiny_model, tmp_path):
    ada, bobs_window = new_page(), new_page()
    ada.goto(public.url)
    ada.get_by_role("button", name="Token for a gated").click()
    ada.get_by_label("Hugging Face token").fill(TOKEN)
    press(ada, "Use token")
    expect(ada.locator("#token")).to_contain_text("Your token is in use")
    name_model(ada, "secr")
    ada.get_by_role("button", name="secret").click()
    expect(ada.locator("#advice")).to_contain_text("4 bits take it")
    ada.get_by_role("button", name="Expert settings").click()
    expect(ada.get_by_label(re.compile("Trust the model|Ray cluster|Threads"))).to_have_count(0)
    open_tab(ada, "Calibration")
    expect(radio(ada, "File or folder")).to_have_count(0)
    ada.get_by_label("Samples", exact=True).fill("2")
    radio(ada, "Upload").check()
    (tmp_path / "diary.txt").write_text("Dear diary. " * 200)
    with ada.expect_response(re.compile(r"/upload\?")) as uploaded:
        ada.locator("#calibration-upload input[type=file]").set_input_files(tmp_path / "diary.txt")
    expect(ada.locator("#calibration-upload .file-preview")).to_be_visible()
    start_job(ada)

    bob = in_another_sites_frame(bobs_window, public)
    for name, refusal in (
        (tiny_model(), "takes only models from the Hub"),
        ("ada/secret", "lets you read"),
        ("owner/own-code", "code"),
    ):
        name_model(bob, name)
        open_tab(bob, "Review")
        expect(bob.locator("#plan").get_by_role("alert")).to_contain_text(refusal)
        open_tab(bob, "Model")
    [upload] = uploaded.value.json()
    assert ada.request.get(f"{public.url}/gradio_api/file={upload}").ok
    assert bobs_window.request.get(f"{public.url}/gradio_api/file={upload}").status == 403

    name_model(bob, "")
    press(bob, "Run the demo")
    expect(bob.locator(".prompt")).to_have_text(DEMO_PROMPT)
    assert all("tokens/s" in answer.inner_text() for answer in answers(bob, 2))

    ada.reload()
    bob = in_another_sites_frame(bobs_window, public)
    for visitor, own, others in ((ada, "secret-gptq", "Instruct-gptq"), (bob, "Instruct-gptq", "secret")):
        for tab in ("Jobs", "Models"):
            open_tab(visitor, tab)
            expect(visitor.locator(f"#{tab.lower()}")).to_contain_text(own)
        html = visitor.locator("body").inner_html()
        assert others not in html
        assert str(public.home.parent) not in html

    # What a button carries is the visitor's to change.
    open_tab(ada, "Jobs")
    open_tab(bob, "Jobs")
    adas_job = ada.locator(".job-list button").get_attribute("value")
    remove = "(button, job) => { button.value = job; button.dataset.action = 'remove'; button.click(); }"
    bob.locator(".job-list button").evaluate(remove, adas_job)
    expect(bob.locator("#board")).to_contain_text("There is no job")
    assert (public.home / "jobs" / adas_job / "job.json").exists()


def test_gradios_own_routes_give_nothing_of_the_server(public, page):
    api, web = public.url + "/gradio_api/", page.request
    (public.home / "note.txt").write_text("Private.")
    for path in (public.home / "note.txt", Path(__file__), "app.log", f"{public.url}/config"):
        assert web.get(f"{api}file={path}").status == 403
    for route in ("file/app.log", "deep_link?session_hash=a", "openapi.json", "queue/status"):
        assert web.get(api + route).status == 404
    assert web.get(public.url + "/v1/models").status == 404
    assert web.get(api + "info").json()["named_endpoints"] == {}

    config = web.get(public.url + "/config")
    assert str(Path(__file__).parents[2]) not in config.text()
    assert str(public.home) not in config.text()
    [field] = [each["id"] for each in config.json()["components"] if each["props"].get("elem_id") == "scoring-upload"]
    handler = next(each for each in config.json()["dependencies"] if field in each["inputs"])

    def send(path):
        file = {"path": str(path), "meta": {"_type": "gradio.FileData"}}
        data = [file if each == field else None for each in handler["inputs"]]
        return web.post(api + "queue/join", data={"data": data, "fn_index": handler["id"], "session_hash": "a"})

    assert send(f"{public.url}/config").status == 403
    assert send(public.home / "note.txt").status == 403
    big = {"name": "big.txt", "mimeType": "text/plain", "buffer": b"a" * 10_000_001}
    assert web.post(api + "upload", multipart={"files": big}).status == 413
