"""A new `ChatStore` stands for an app that was started again, or for another that shares the home folder."""

import errno
import json
import os
from dataclasses import replace

import pytest

from quantui.core import paths
from quantui.core.errors import QuantUIError
from quantui.engine.context import AUTO_CONTEXT
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.chat_store import ChatStore
from quantui.jobs.disagreement import Disagreement, Mark
from tests.web.conversations import turn_of

ME = Caller()
REPLY = {"text": "Hel", "delta": "l", "tokens": [5, 6], "finish_reason": None, "backend": "avx2", "prompt_tokens": 3}
VERSION_1 = {
    "version": 1,
    "owner": "local",
    "changed": 1_700_000_000.0,
    "turns": [
        {
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            "sampling": {"seed": 7, "stop": ["."]},
            "answers": {
                "1": {
                    "name": "result",
                    "model": {"model": "/models/result", "backend": "auto", "context": 4096},
                    "reply": REPLY | {"tokens_per_second": 12.5, "time_to_first_token": 0.25},
                }
            },
        }
    ],
}


def app():
    return ChatStore("conversations")


def keep(store, *turns):
    chat = store.new(ME)
    chat.turns = list(turns)
    store.save(chat)
    return chat


def write(name, content):
    file = paths.home() / "conversations" / f"{name}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return file


def test_a_conversation_comes_back_as_it_was_and_to_its_owner_alone():
    first, second = turn_of("你好 \ud83d", "a", "b", system="Be brief."), turn_of("More", "c", "d")
    first.disagreement, first.shortfall = Disagreement((Mark("a", 0.9, 0.1, 3, "x", 0.8),)), (9, 6)
    second.versions = [[turn_of("More", "e")]]
    for turn in (second, *second.versions[0]):
        turn.address([first])
    chat, later = keep(app(), first, second), app()
    assert later.find(chat.id, ME).turns == [first, second]
    for other in (Caller("ada"), Caller(ME.owner, limits=Limits())):
        later = app()
        assert (later.entries(other), later.find(chat.id, other)) == ([], None)
        later.delete(chat.id, other)
    assert [entry.turns for entry in app().entries(ME)] == [2]
    assert later.find(f"../conversations/{chat.id}", ME) is None


def test_version_1_opens_and_a_reply_that_was_under_way_says_so():
    write("old", VERSION_1)
    [turn] = app().find("old", ME).turns
    assert (turn.system, turn.prompt, turn.sampling.stop) == ("Be brief.", "Hi", (".",))
    assert (turn.answers[1].text, turn.answers[1].cut) == ("Hel", "cut off when the app ended")
    assert turn.answers[1].reply.general_path is None  # It does not say which decoder ran.
    assert turn.answers[1].model.context == AUTO_CONTEXT  # The default, then and now.


@pytest.mark.parametrize(
    ("stored", "reasoning", "text"),
    [
        ("<think>\nHm, so.\n</think>\n\n**Yes** </think>", "Hm, so.", "**Yes** </think>"),
        ("Hm, so.\n</think>\n\nYes", "Hm, so.", "Yes"),
        ("<think>Cut off", "Cut off", ""),
        ("<think>\n\n</think>\n\nYes", "", "Yes"),
        ("Write it as\n<think>\na\n</think>\n", "", "Write it as\n<think>\na\n</think>\n"),
        ("It ends at `</think>`.", "", "It ends at `</think>`."),
    ],
)
def test_version_2_gets_its_reasoning_apart_and_its_unfinished_retry_as_a_version(stored, reasoning, text):
    old = json.loads(json.dumps(VERSION_1["turns"][0]))
    old["answers"]["1"]["reply"]["text"] = stored
    write("old", VERSION_1 | {"version": 2, "turns": [old | {"retry": old}]})
    chat = (store := app()).find("old", ME)
    [turn], [[retry]] = chat.turns, chat.turns[0].versions
    assert [(each.answers[1].reasoning, each.answers[1].text) for each in (turn, retry)] == [(reasoning, text)] * 2
    store.save(chat)
    assert app().find("old", ME).turns == [turn]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((each, "damaged") for each in (b"", b'{"version": 1, "tur', b"\xff\x00", [], {"version": "1"})),
        *((VERSION_1 | change, "damaged") for change in ({"turns": []}, {"changed": 1e300})),
        (VERSION_1 | {"turns": [VERSION_1["turns"][0] | {"messages": [{"role": "user"}]}]}, "damaged"),
        (VERSION_1 | {"turns": [VERSION_1["turns"][0] | {"sampling": {"top_p": 9}}]}, "damaged"),
        *((VERSION_1 | {"turns": [VERSION_1["turns"][0] | {key: []}]}, "damaged") for key in ("messages", "answers")),
        (VERSION_1 | {"version": 3, "turns": [VERSION_1["turns"][0] | {"versions": [[]]}]}, "damaged"),
        (VERSION_1 | {"version": 4}, "later QuantUI"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_in_the_list_and_kept_until_deleted(content, cause):
    store, file = app(), write("odd [1]", content)
    keep(store, turn_of("Hi", "a"))
    odd, whole = store.entries(ME)
    assert (whole.title, whole.problem) == ("Hi", "")
    assert str(file) in odd.problem
    with pytest.raises(QuantUIError, match=cause):
        store.find(odd.id, ME)
    assert file.exists()
    store.delete(odd.id, ME)
    assert store.entries(ME) == [whole]


def test_two_apps_see_each_others_turns_and_overwrite_none():
    one, two = app(), app()
    ours = keep(one, turn_of("First", "a"))
    theirs = two.find(ours.id, ME)
    theirs.turns.append(turn_of("Second", "b"))
    two.save(theirs)
    one.refresh(ours)
    for store, chat, prompt in ((one, ours, "Ours"), (two, theirs, "Theirs")):
        chat.turns.append(turn_of(prompt, "c"))
        store.save(chat)
    kept = {tuple(turn.prompt for turn in app().find(entry.id, ME).turns) for entry in app().entries(ME)}
    assert kept == {("First", "Second", "Ours"), ("First", "Second", "Theirs")}


def test_a_full_disk_is_reported_and_loses_nothing(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = app()
    chat = keep(store, turn_of("First", "a"))
    chat.turns.append(turn_of("Second", "b"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        store.save(chat)
    assert "No space left" in chat.problem
    assert [each.entries(ME)[0].turns for each in (store, app())] == [2, 1]
    store.save(chat)
    assert (chat.problem, app().entries(ME)[0].turns) == ("", 2)


def test_a_deleted_conversation_is_not_written_again_by_its_last_reply():
    store = app()
    chat = keep(store, turn_of("Hi", "a"))
    write(f"{chat.id}.json", b"").rename(paths.home() / "conversations" / f"{chat.id}.json.new")
    store.delete(chat.id, ME)
    store.save(chat)
    assert list((paths.home() / "conversations").iterdir()) == []


def test_trust_in_a_models_code_does_not_come_back():
    turn = turn_of("Hi", "a", "b")
    for answer in turn.answers.values():
        answer.model = replace(answer.model, trust_remote_code=True)
    [restored] = app().find(keep(app(), turn).id, ME).turns
    assert [answer.model.trust_remote_code for answer in restored.answers.values()] == [False, False]


def test_the_list_does_not_read_back_what_the_app_wrote(monkeypatch):
    keep(store := app(), turn_of("Hi", "a"))
    expected = app().entries(ME)
    monkeypatch.setattr(json, "loads", lambda _: pytest.fail("It was parsed."))
    assert store.entries(ME) == expected
