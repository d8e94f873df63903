import csv
import io
import json
from dataclasses import replace

import gradio as gr
import pytest
from gradio.routes import App
from PIL import Image
from starlette.requests import Request
from starlette.testclient import TestClient

from quantui.core import paths
from quantui.jobs.caller import Limits
from quantui.jobs.chat_steering import Steering
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS
from quantui.jobs.prompts import PromptRow, Prompts, read_prompts
from quantui.web.chat_visits import MESSAGE_FORM, Visits
from quantui.web.downloads import router
from quantui.web.visitor import COOKIE, Visitors, caller_of
from tests.jobs.waiting import wait_for
from tests.web.conversations import calling, picture_of, turn_of, with_reply

FORMULAS = ["=1+1", "+1", "- a list", "@A1", " \t=1", "\r\n=1", "＝1"]


class Browser:
    """Of a public app."""

    def __init__(self, app, secret):
        self.get = TestClient(app, cookies={COOKIE: secret}).get
        self.request = Request({"type": "http", "app": app, "headers": [(b"cookie", f"{COOKIE}={secret}".encode())]})
        self.caller = caller_of(self.request)

    def keep(self, *turns, prompts=None, pictures=()):
        """Returns the address of its exports."""
        store = BATCHES if prompts else CONVERSATIONS
        chat = store.new(self.caller)
        chat.turns, chat.prompts = list(turns), prompts
        chat.pictures = {picture.digest: picture for picture in pictures}
        store.save(chat)
        return f"/download/chat/{chat.id}/{'batch' if prompts else 'conversation'}"

    def table(self, url):
        return list(csv.reader(io.StringIO(self.get(url + ".csv").content.decode("utf-8-sig"), newline="")))

    def answer(self, path):
        prompts = read_prompts(path)
        return self.keep(*(turn_of(each[-1]["content"], "Reply") for each in prompts.conversations), prompts=prompts)


@pytest.fixture
def app():
    app = App(routes=list(router.routes))
    app.state.visitors = Visitors(Limits())
    return app


@pytest.fixture
def ada(app):
    yield (ada := Browser(app, "ada"))
    for store in (CONVERSATIONS, BATCHES):
        store.forget(ada.caller.owner)


def test_a_conversation_exports_exactly_to_its_owner_alone_and_keeps_the_keys_of_version_1(app, ada):
    turn = turn_of("Hi", "=1 <b>\n你好", "")
    turn.answers[1] = replace(turn.answers[1], reply=None, error="No /srv/app/config.json.")
    url = ada.keep(turn)
    assert ada.get(url + ".txt").text == "[You]\nHi\n\n[model]\n=1 <b>\n你好\n\n[model]\n[Error: No config.json.]\n"
    exported = ada.get(url + ".json")
    [turn] = exported.json()["turns"]
    used = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.95, "top_k": 0, "repetition_penalty": 1, "seed": 7}
    assert turn["sampling"] == used | {"stop": [], "min_p": 0}
    assert (turn["prompt"], turn["answers"][0]["text"]) == ("Hi", "=1 <b>\n你好")
    keys = "text model backend tokens tokens_per_second seconds_to_first_token memory_bytes finish_reason error"
    assert turn["answers"][0].keys() >= {*keys.split(), "revision", "messages", "ids"}
    assert "/srv" not in exported.text
    assert exported.headers["content-disposition"].startswith("attachment")
    assert Browser(app, "bob").get(url + ".json").status_code == ada.get(url + ".html").status_code == 404


def test_the_text_says_which_system_prompt_held_and_why_a_reply_was_cut(ada):
    def cut(system, error="", **changes):
        turn = turn_of("Q", "A", system=system)
        turn.answers[0].reply, turn.answers[0].error = replace(turn.answers[0].reply, **changes), error
        return turn

    url = ada.keep(
        cut("Be brief.", finish_reason="length"),
        cut("Be brief.", finish_reason=None),
        cut("", "Memory ran out.", finish_reason=None),
        cut("Be brief.", notice="Early messages left out: 2."),
    )
    assert ada.get(url + ".txt").text.replace("[You]\nQ\n\n[model]\nA\n", "").split("\n\n") == [
        "[System]\nBe brief.",
        "[Reached the length limit]",
        "[Stopped]",
        "[No system prompt from here on]",
        "[Error: Memory ran out.]",
        "[System]\nBe brief.",
        "[Early messages left out: 2.]\n",
    ]


def test_exports_carry_reasoning_calls_results_and_versions(ada):
    asked = with_reply(calling(turn_of("Weather?", ""), ["Oslo"]), reasoning="Hm")
    asked.steering, asked.versions = Steering(False, '{"name": "weather"}'), [[turn_of("Whether?", "What?")]]
    answered = replace(turn_of("", "Cold."), results={0: ["-3"]})
    answered.address([asked])
    url = ada.keep(asked, answered)
    assert ada.get(url + ".txt").text.split("\n\n")[1:] == [
        '[model]\n[Reasoning]\nHm\n[End of reasoning]\n[Calls weather] {"city": "Oslo"}',
        "[Result of weather]\n-3",
        "[model]\nCold.\n",
    ]
    first, second = ada.get(url + ".json").json()["turns"]
    calls = [{"id": "id00", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    assert (first["answers"][0]["reasoning"], first["answers"][0]["tool_calls"]) == ("Hm", calls)
    assert first["settings"] == {"reasoning": False, "tools": [{"name": "weather"}]}
    assert first["other_versions"][0][0]["prompt"] == "Whether?"
    assert second["answers"][0]["messages"][-1].items() >= {"role": "tool", "tool_call_id": "id00"}.items()
    batch = ada.keep(asked, prompts=Prompts("a.txt", "", [PromptRow({}, asked.messages)], []))
    row = dict(zip(*ada.table(batch), strict=True))
    assert (row["left_reasoning"], json.loads(row["left_tool_calls"])) == ("Hm", calls)


def test_a_picture_is_served_to_its_owner_alone_and_is_in_the_export(app, ada):
    red = picture_of("red")
    url = ada.keep(replace(turn_of("What?", "Red."), pictures=[red.digest]), pictures=[red])
    address = url.replace("conversation", f"pictures/{red.digest}")
    assert ada.get(address).content == red.data
    assert Image.open(io.BytesIO(ada.get(address + "?small=1").content)).size == (360, 270)
    assert ada.get(url + ".json").json()["pictures"] == {red.digest: red.data_url}
    assert Browser(app, "bob").get(address).status_code == ada.get(address + "0").status_code == 404


def test_a_batch_joins_back_to_its_file_whatever_its_columns_are_named(ada, tmp_path):
    lines = ["id,prompt,seed,file_seed,left_text", "-5,One,a,b,c", ",,,,", "007,,d,e,f", "=A1,Two,g,h,i"]
    (tmp_path / "cases.csv").write_text("\n".join(lines))
    url = ada.answer(tmp_path / "cases.csv")
    header, *rows = ada.table(url)
    assert len(set(header)) == len(header)
    assert header[:6] == ["id", "prompt", "file_file_seed", "file_seed", "file_left_text", "left_text"]
    assert [row[:5] for row in rows] == [line.replace("=", "'=").split(",") for line in lines[1:]]
    assert [(row[5], row[header.index("seed")]) for row in rows] == [("Reply", "7"), ("", ""), ("", ""), ("Reply", "7")]

    exported = ada.get(url + ".json").json()
    assert [(row["cells"].get("id"), row["turn"]) for row in exported["rows"]] == [
        ("-5", 0),
        (None, None),
        ("007", None),
        ("=A1", 1),
    ]
    assert [turn["prompt"] for turn in exported["turns"]] == ["One", "Two"]
    assert exported["unused"] == ["id", "seed", "file_seed", "left_text"]


def test_nested_cells_and_the_lines_of_a_text_file_are_exported(ada, tmp_path):
    row = {"prompt": [{"role": "user", "content": "Hi"}], "tags": ["é"], "hard": True, "score": -1.5}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    header, cells = ada.table(ada.answer(tmp_path / "rows.jsonl"))
    assert header[:5] == ["file_prompt", "tags", "hard", "score", "prompt"]
    assert [*map(json.loads, cells[:4]), cells[4]] == [*row.values(), "Hi"]
    (tmp_path / "lines.txt").write_text("One\nTwo\n")
    table = ada.table(ada.answer(tmp_path / "lines.txt"))
    assert [row[:2] for row in table] == [["prompt", "left_text"], ["One", "Reply"], ["Two", "Reply"]]


def test_no_cell_of_a_batch_is_a_formula_and_json_keeps_the_text(ada):
    plain = 'a, "b"\n=c;=d'
    turns = [turn_of(text, text, plain, name=text) for text in FORMULAS]
    rows = [PromptRow({"=name": "@a"}, turn.messages) for turn in turns]
    url = ada.keep(*turns, prompts=Prompts("a.csv", "question", rows, []))
    header, *table = ada.table(url)
    for cells, text in zip(table, FORMULAS, strict=True):
        row = dict(zip(header, cells, strict=True))
        assert row["prompt"] == row["left_text"] == row["right_model"] == f"'{text}"
        assert (row["right_text"], row["left_tokens_per_second"], row["'=name"]) == (plain, "12.5", "'@a")
    assert [turn["answers"][0]["text"] for turn in ada.get(url + ".json").json()["turns"]] == FORMULAS


def test_a_visitors_chats_are_never_on_disk_and_end_with_the_visit(app, ada, monkeypatch):
    url, forms = ada.keep(turn_of("My secret", "Reply")) + ".txt", app.state.visitors.forms
    forms.write(ada.caller.owner, MESSAGE_FORM, {"message": "Unsent"})
    Visits().note(gr.Request(ada.request))
    assert "My secret" in ada.get(url).text
    assert not [file for file in paths.home().rglob("*") if file.is_file() and b"My secret" in file.read_bytes()]
    monkeypatch.setattr("quantui.web.chat_visits.ABSENT_SECONDS", 0)
    wait_for(lambda: not forms.read(ada.caller.owner, MESSAGE_FORM))
    assert ada.get(url).status_code == 404
    assert CONVERSATIONS.entries(ada.caller) == []
