import shutil
from http.client import IncompleteRead
from urllib.request import Request, urlopen

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from tests.browser.driver import App, press


def test_auth_keeps_the_page_behind_a_login_until_it_logs_out(page, new_page, tmp_path, tiny_quantized):
    with App(tmp_path, "--auth", "ada:pass:word") as app:
        assert page.request.get(app.url + "/config").status == 401
        assert page.request.get(app.url + "/download/result/any").status == 401
        elsewhere = new_page()
        for window in (page, elsewhere):
            window.goto(app.url)
            window.get_by_label("username").fill("ada")
            window.get_by_label("password").fill("pass:word")
            press(window, "Login")
            expect(window.get_by_label("Model name or folder")).to_be_visible()
        assert page.request.get(app.url + "/download/result/any").status == 404
        assert page.request.get(app.url + "/config", headers={"Sec-Fetch-Site": "cross-site"}).status == 403

        result = shutil.copytree(tiny_quantized(), app.home / "models" / "result")
        ballast = {"ballast": torch.zeros(25_000_000)}  # More than the sockets hold.
        save_file(
            load_file(tiny_quantized() / "model.safetensors") | ballast, result / "model.safetensors", {"format": "pt"}
        )
        cookies = [f"{cookie['name']}={cookie['value']}" for cookie in page.context.cookies()]
        address = app.url + "/download/result/result"
        with urlopen(Request(address, headers={"Cookie": "; ".join(cookies)})) as download:
            press(page, "Log out")
            expect(page.get_by_label("password")).to_be_visible()
            with pytest.raises(IncompleteRead):
                download.read()
        for cookie in cookies:
            for route in (address, app.url + "/config"):
                assert page.request.get(route, headers={"Cookie": cookie}).status == 401
        assert elsewhere.request.get(app.url + "/config").ok
        page.close()
        elsewhere.close()


def test_without_a_login_other_sites_are_refused(app, page):
    assert page.request.get(app.url, headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).ok
    for headers in ({"Host": "example.test"}, {"Origin": "http://localhost:3000"}, {"Origin": "null"}):
        refusal = page.request.get(app.url + "/config", headers=headers)
        assert refusal.status == 403
        assert "--auth" in refusal.text()
