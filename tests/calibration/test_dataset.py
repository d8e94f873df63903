"""The real `datasets` and Hub clients, against a folder and against a stand-in for the Hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from quantui.calibration.sources import check_sources
from quantui.calibration.windows import calibration_windows
from quantui.core.errors import QuantUIError
from quantui.sources.hub import using_token
from tests.calibration.reading import documents

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
COMMIT = "c" * 40
CARD = """---
configs:
- {config_name: pets, data_files: [{split: train, path: cats-*.jsonl}, {split: test, path: dogs.jsonl}]}
- {config_name: chat, data_files: [{split: sft, path: chat.jsonl}]}
---
"""
FILES = {
    "README.md": CARD,
    "cats-0.jsonl": '{"text": "A cat sat."}\n' * 200,
    "cats-1.jsonl": '{"text": "A later cat."}\n',
    "dogs.jsonl": '{"text": "A dog ran."}\n',
    "chat.jsonl": json.dumps({"messages": CHAT}),
}


class StandInHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        self.server.tokens.add(self.headers.get("Authorization"))
        name = path.rpartition("/")[2]
        if path.endswith("/gated/auth-check"):
            self.answer(403, "", error="GatedRepo")
        elif "/org/broken" in path:
            self.answer(400, "")
        elif "/org/set" not in path and "/org/gated" not in path:
            self.answer(404, "", error="RepoNotFound")
        elif "/resolve/" in path and name in FILES:
            self.answer(200, FILES[name])
        elif "/resolve/" in path or ("/tree/" in path and name != COMMIT):
            self.answer(404, "", error="EntryNotFound")
        elif "/tree/" in path or "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            listed = [name for name in FILES if not asked or name in asked]
            self.answer(200, json.dumps([{"type": "file", "path": n, "size": len(FILES[n]), "oid": n} for n in listed]))
        else:
            self.answer(200, json.dumps({"id": "org/set", "sha": COMMIT, "gated": "gated" in path and "manual"}))

    do_HEAD = do_POST = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hash(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tokenizer, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    server.requests, server.tokens = [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for module, settings in {
        huggingface_hub.constants: {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        datasets.config: {
            "HF_ENDPOINT": endpoint,
            "HF_DATASETS_CACHE": tmp_path / "datasets-cache",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        },
    }.items():
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["hub", "folder"])
def name(request, save, tmp_path):
    for file, content in FILES.items():
        save(f"set/{file}", content)
    return "org/set" if request.param == "hub" else str(tmp_path / "set")


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ("config=pets", "A cat sat."),
        ("config=chat", CHAT),
        ("config=pets,split=test", "A dog ran."),
    ],
)
def test_config_and_split_choose_the_rows(name, settings, first):
    assert documents(f"{name},{settings}")[0] == first


def test_one_file_of_a_dataset():
    assert documents("org/set,file=dogs.jsonl") == ["A dog ran."]


def test_a_hub_dataset_cannot_read_this_machines_files(save, monkeypatch):
    private = save("private.jsonl", [{"text": "secret"}])
    card = f"---\nconfigs:\n- {{config_name: default, data_files: '{private}'}}\n---\n"
    monkeypatch.setitem(FILES, "README.md", card)
    for source, words in (("org/set", "belong to org/set"), (f"org/set,file={private}", "not a file inside")):
        with pytest.raises(QuantUIError, match=words):
            documents(source)


def test_a_visitors_token_reaches_every_request(hub):
    with using_token("visitor"):
        check_sources(["org/set"])
        documents("org/set,config=pets")
    assert hub.tokens == {"Bearer visitor"}


def test_only_the_files_needed_are_fetched(tokenizer, hub):
    windows = calibration_windows(tokenizer, ["org/set,config=pets"], 4, 16, 0)
    assert windows.tokens.flatten().tolist() == (tokenizer("A cat sat.\n\n").input_ids * 20)[:64]
    fetched = {path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/resolve/" in path}
    assert fetched & set(FILES) == {"README.md", "cats-0.jsonl"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("", r"\['pets', 'chat'\].*,config=NAME"),
        (",config=pest", r"'pest' not found.*\['pets', 'chat'\]"),
        (",config=pets,split=dev", "no split 'dev'. Its splits are train, test"),
        (",config=pets,column=body", "row 1 of train, has no column 'body'. Its columns are 'text'"),
    ],
)
def test_a_wrong_setting_lists_the_choices(name, settings, words):
    with pytest.raises(QuantUIError, match=words):
        documents(name + settings)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("org/missing", "no calibration file or folder at .*, and the Hub shows no dataset org/missing"),
        ("org/gated", "is gated. Accept its terms"),
        ("org/broken", "no calibration file or folder at .*, and the Hub could not be asked"),
    ],
)
def test_the_preflight_asks_the_hub(source, words):
    with pytest.raises(QuantUIError, match=words):
        check_sources([source])


def test_a_folder_of_parquet_named_like_a_builder(tmp_path, monkeypatch):
    (tmp_path / "text").mkdir()
    table = pyarrow.table({"question": ["Why?", None], "answer": ["Because.", "So."]})
    pyarrow.parquet.write_table(table, tmp_path / "text" / "rows.parquet")
    monkeypatch.chdir(tmp_path)
    assert documents("text,column=Answer") == ["Because.", "So."]


def test_a_folder_with_no_data(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(QuantUIError, match="empty holds no text"):
        documents(str(tmp_path / "empty"))
