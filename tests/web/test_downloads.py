import csv
import io
import json
import shutil
import zipfile
from dataclasses import replace

import pytest
from gradio.routes import App
from starlette.testclient import TestClient

from quantui.jobs.conversation import Run
from quantui.jobs.preflight import Limits
from quantui.jobs.results import add_result
from quantui.web.chats import Chat
from quantui.web.downloads import router
from quantui.web.visitor import COOKIE, Visitors, visitor_of
from tests.web.conversations import turn_of

FORMULAS = ["=1+1", "+1", "- a list", "@A1", " \t=1", "\r\n=1", "＝1"]


@pytest.fixture
def visit():
    """Makes a browser of a public app, and returns it with the owner that it is known as."""
    app = App(routes=list(router.routes))
    app.state.visitors = Visitors(Limits())
    app.add_route("/owner", lambda request: app.router.default_response_class.value(visitor_of(request).owner))

    def browser(secret):
        client = TestClient(app, cookies={COOKIE: secret})
        return client, client.get("/owner").json()

    return browser


def test_a_result_downloads_whole_to_its_owner_alone_and_names_no_folder(visit, tiny_quantized, tiny_model, tmp_path):
    (ada, owner), (bob, _) = visit("ada"), visit("bob")
    folder = shutil.copytree(tiny_quantized(), tmp_path / "模型")
    add_result(folder, owner)
    archive = zipfile.ZipFile(io.BytesIO(ada.get("/download/result/模型").content))
    assert archive.testzip() is None
    assert sorted(archive.namelist()) == sorted(f"模型/{file.name}" for file in folder.iterdir())
    assert archive.read("模型/model.safetensors") == (folder / "model.safetensors").read_bytes()
    assert not [name for name in archive.namelist() if str(tiny_model("llama")).encode() in archive.read(name)]
    assert bob.get("/download/result/模型").status_code == 404


def test_a_conversation_exports_exactly_and_to_its_owner_alone(visit):
    (ada, owner), (bob, _) = visit("ada"), visit("bob")
    chat = Chat(turns=[turn_of("Hi", "=1 <b>\n你好", "")])
    chat.turns[0].answers[1] = replace(chat.turns[0].answers[1], reply=None, error="No /srv/app/config.json.")
    chat.keep(owner)
    url = f"/download/chat/{chat.id}/conversation"
    assert ada.get(url + ".txt").text == "[You]\nHi\n\n[model]\n=1 <b>\n你好\n\n[model]\nNo config.json.\n"
    exported = ada.get(url + ".json")
    [turn] = exported.json()["turns"]
    assert (turn["sampling"]["seed"], turn["answers"][0]["text"]) == (7, "=1 <b>\n你好")
    assert "/srv" not in exported.text
    assert exported.headers["content-disposition"].startswith("attachment")
    assert bob.get(url + ".json").status_code == ada.get(url + ".html").status_code == 404


def test_no_cell_of_a_batch_is_a_formula_and_json_keeps_the_text(visit):
    ada, owner = visit("ada")
    plain = 'a, "b"\n=c;=d'
    chat = Chat(batch=Run([turn_of(text, text, plain, name=text) for text in FORMULAS]))
    chat.keep(owner)
    table = ada.get(f"/download/chat/{chat.id}/batch.csv").content.decode("utf-8-sig")
    for row, text in zip(csv.DictReader(io.StringIO(table, newline="")), FORMULAS, strict=True):
        assert row["prompt"] == row["left_text"] == row["right_model"] == f"'{text}"
        assert (row["right_text"], row["left_tokens_per_second"]) == (plain, "12.5")
    turns = json.loads(ada.get(f"/download/chat/{chat.id}/batch.json").content)["turns"]
    assert [turn["answers"][0]["text"] for turn in turns] == FORMULAS
