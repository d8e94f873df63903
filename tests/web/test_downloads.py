import io
import shutil
import zipfile

import pytest
from gradio.routes import App
from starlette.testclient import TestClient

from quantui.jobs.caller import Limits
from quantui.jobs.results import add_result
from quantui.web.downloads import router
from quantui.web.visitor import COOKIE, Visitors, caller_of


@pytest.fixture
def visit():
    """Makes a browser of a public app, and returns it with the owner that it is known as."""
    app = App(routes=list(router.routes))
    app.state.visitors = Visitors(Limits())
    app.add_route("/owner", lambda request: app.router.default_response_class.value(caller_of(request).owner))

    def browser(secret):
        client = TestClient(app, cookies={COOKIE: secret})
        return client, client.get("/owner").json()

    return browser


def test_a_result_downloads_whole_to_its_owner_alone(visit, tiny_quantized, tmp_path):
    (ada, owner), (bob, _) = visit("ada"), visit("bob")
    folder = shutil.copytree(tiny_quantized(), tmp_path / "模型")
    add_result(folder, owner)
    archive = zipfile.ZipFile(io.BytesIO(ada.get("/download/result/模型").content))
    top = "model-compressed-tensors"
    assert archive.testzip() is None
    assert sorted(archive.namelist()) == sorted(f"{top}/{file.name}" for file in folder.iterdir())
    assert archive.read(f"{top}/model.safetensors") == (folder / "model.safetensors").read_bytes()
    assert bob.get("/download/result/模型").status_code == 404
