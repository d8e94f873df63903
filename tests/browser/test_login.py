from playwright.sync_api import expect

from tests.browser.driver import App, press


def test_auth_keeps_the_page_behind_a_login(page, tmp_path):
    with App(tmp_path, "--auth", "ada:pass:word") as app:
        assert page.request.get(app.url + "/config").status == 401
        assert page.request.get(app.url + "/download/result/any").status == 401
        page.goto(app.url)
        page.get_by_label("username").fill("ada")
        page.get_by_label("password").fill("pass:word")
        press(page, "Login")
        expect(page.get_by_label("Model name or folder")).to_be_visible()
        assert page.request.get(app.url + "/download/result/any").status == 404
        assert page.request.get(app.url + "/config", headers={"Sec-Fetch-Site": "cross-site"}).status == 403
        page.close()


def test_without_a_login_other_sites_are_refused(app, page):
    assert page.request.get(app.url, headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).ok
    for headers in ({"Host": "example.test"}, {"Origin": "http://localhost:3000"}, {"Origin": "null"}):
        refusal = page.request.get(app.url + "/config", headers=headers)
        assert refusal.status == 403
        assert "--auth" in refusal.text()
