"""The gate of a public app, in front of a stand-in for Gradio's routes."""

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from quantui.jobs.caller import Limits
from quantui.web.gate import Gate
from quantui.web.visitor import COOKIE, Visitors, caller_of

LIMITS = Limits(own_daily_upload_bytes=2000, daily_upload_bytes=3000)


@pytest.fixture
def client():
    routes = [
        Route("/gradio_api/upload", lambda request: JSONResponse([]), methods=["POST"]),
        Route("/gradio_api/queue/join", lambda request: JSONResponse(caller_of(request).owner), methods=["POST"]),
    ]
    return TestClient(Starlette(routes=routes, middleware=[Middleware(Gate, Visitors(LIMITS), has_login=False)]))


def test_a_days_uploads_are_limited_for_each_visitor_and_for_all(client):
    def upload(browser):
        return client.post("/gradio_api/upload", content=b"a" * 1000, headers={"cookie": f"{COOKIE}={browser}"})

    assert [upload(browser).status_code for browser in "aaabb"] == [200, 200, 429, 200, 429]


def test_a_browser_that_refuses_cookies_is_known_by_its_window(client):
    first, again, other = (
        client.post("/gradio_api/queue/join", json={"session_hash": window}).json() for window in "aab"
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("body", "status"), [(b"[]", 400), (b"{", 400), (b"[" * 100_000, 400), (b" " * 10**7, 413)], ids=range(4)
)
def test_a_form_that_the_page_would_not_send_is_refused(client, body, status):
    assert client.post("/gradio_api/queue/join", content=body).status_code == status
