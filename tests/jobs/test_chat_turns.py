"""What each side is sent, as a conversation gains results, pictures and versions. No model runs."""

import errno
import io
import json
from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from quantui.core import paths
from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.pool import ModelPool
from quantui.engine.reply import Candidate, TokenScore
from quantui.jobs import chat_actions
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.chat import ChatOptions, ChatService
from quantui.jobs.chat_pictures import resolved, thumbnail
from quantui.jobs.chat_runner import ChatRunner
from quantui.jobs.chat_steering import Steering
from quantui.jobs.chat_store import CONVERSATIONS, ChatStore
from quantui.jobs.chat_summary import matching
from quantui.jobs.conversation import ChatModel
from quantui.jobs.disagreement import mark_tokens
from tests.jobs.waiting import wait_for
from tests.web.conversations import calling, picture_of, turn_of, with_reply

ME, ADA = Caller(), Caller("ada", "", Limits())
OPTIONS = ChatOptions([ChatModel("a/left"), ChatModel("a/right")])


@pytest.fixture
def act(monkeypatch):
    """Does one of `chat_actions`. Each side replies with the number of messages that it was sent."""

    def answer(runner):
        for each in runner._run.turns[0].answers.values():
            each.reply = turn_of("", str(len(each.messages))).answers[0].reply

    def act(action, chat, *arguments, **options):
        action(service, chat, *arguments, **options)
        wait_for(lambda: not chat.busy)
        return chat.turns[-1]

    monkeypatch.setattr(ChatRunner, "answer", answer)
    service = ChatService(ModelPool())
    yield act
    CONVERSATIONS.forget(ADA.owner)


def chat_of(*turns, caller=ME):
    chat = CONVERSATIONS.new(caller)
    chat.turns = list(turns)
    return chat


def reopened(chat):
    return ChatStore("conversations").find(chat.id, ME)


def sent(turn, side=0):
    return [(message["role"], message["content"]) for message in turn.answers[side].messages]


def test_a_call_that_both_sides_made_takes_one_result_and_each_gets_its_own_in_order(act):
    chat = chat_of(asked := calling(turn_of("Weather?", "", ""), ["Oslo", "Rome", "Rome"], ["Rome", "Lima"]))
    assert [shared.places for shared in asked.calls] == [{0: 0}, {0: 1, 1: 0}, {0: 2}, {1: 1}]
    with pytest.raises(QuantUIError, match="one for each call"):
        act(chat_actions.give_results, chat, asked.id, ["cold"], OPTIONS)
    turn = act(chat_actions.give_results, chat, asked.id, ["cold", "hot", "hotter", "mild"], OPTIONS)
    results = [[(each["tool_call_id"], each["content"]) for each in turn.answers[side].messages[2:]] for side in (0, 1)]
    assert results == [[("id00", "cold"), ("id01", "hot"), ("id02", "hotter")], [("id10", "hot"), ("id11", "mild")]]
    assert len(turn.answers[1].messages[1]["tool_calls"]) == 2
    assert reopened(chat).turns == chat.turns


def test_a_side_that_called_nothing_sits_out_and_keeps_its_history(act):
    chat = chat_of(asked := calling(turn_of("Weather?", "", "Sunny."), ["Oslo"], []))
    assert list(act(chat_actions.give_results, chat, asked.id, ["cold"], OPTIONS).answers) == [0]
    changed = act(chat_actions.give_results, chat, asked.id, ["wet"], OPTIONS)
    assert [version[0].results for version in changed.versions] == [{0: ["cold"]}]
    turn = act(chat_actions.send, chat, "Thanks", OPTIONS)
    assert sent(turn, 0)[1:] == [("assistant", ""), ("tool", "wet"), ("assistant", "3"), ("user", "Thanks")]
    assert sent(turn, 1)[1:] == [("assistant", "Sunny."), ("user", "Thanks")]


def test_calls_that_got_no_result_are_not_sent_again(act):
    chat = chat_of(calling(turn_of("Weather?", "", "I will look."), ["Oslo"], ["Oslo"]))
    turn = act(chat_actions.send, chat, "Never mind", OPTIONS)
    assert sent(turn, 0) == [("user", "Weather?\n\nNever mind")]
    assert turn.answers[1].messages[1] == {"role": "assistant", "content": "I will look."}


def test_a_question_is_kept_if_its_reply_ended_while_reasoning_but_not_if_it_was_refused(act):
    stopped = replace(with_reply(turn_of("Why?", "", ""), reasoning="Hm"), pictures=["digest"])
    stopped.answers[1].reply = None
    turn = act(chat_actions.send, chat_of(stopped), "Go on", OPTIONS)
    [(_, parts)] = sent(turn, 0)
    assert [part.get("text") or part["image"] for part in parts] == ["digest", "Why?", "\n\n", "Go on"]
    assert sent(turn, 1) == [("user", "Go on")]


def test_pictures_go_with_a_conversation_whose_own_file_could_not_be_written(act, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr("quantui.jobs.chat_store.encode", full)
    act(chat_actions.send, chat := chat_of(), "Hi", OPTIONS, [red := picture_of("red")])
    assert list(paths.home().rglob(red.digest))
    CONVERSATIONS.delete(chat.id, ME)
    assert list((paths.home() / "conversations").iterdir()) == []


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("I;16", "PNG")])
def test_a_thumbnail_is_upright_and_is_made_once(mode, kind):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new(mode, (2400, 1200)).save(file, kind, exif=exif)
    small = thumbnail(picture := Picture.from_bytes(file.getvalue()))
    assert (small.image().size, thumbnail(picture) is small) == ((180, 360), True)


def test_an_edit_or_a_retry_keeps_every_earlier_version_through_a_restart(act):
    def prompts(chat):
        return [turn.prompt for turn in chat.turns]

    chat = chat_of()
    one, two, three = (act(chat_actions.send, chat, prompt, OPTIONS) for prompt in ("One", "Two", "Three"))
    again = act(chat_actions.retry, chat, three.id, OPTIONS)
    edited = act(chat_actions.retry, chat, two.id, OPTIONS, "Deux")
    assert sent(edited) == [("user", "One"), ("assistant", "1"), ("user", "Deux")]
    with pytest.raises(QuantUIError, match="Another window has changed"):
        act(chat_actions.retry, chat, again.id, OPTIONS)

    assert reopened(chat).turns == chat.turns
    chat_actions.show_version(chat, edited.id, -1)
    assert (prompts(reopened(chat)), chat.turns[2] is again) == (["One", "Two", "Three"], True)
    chat_actions.show_version(chat, again.id, -1)
    assert chat.turns == [one, two, three]
    act(chat_actions.retry, chat, two.id, OPTIONS, "Zwei")
    assert [version[0].prompt for version in chat.turns[1].versions] == ["Two", "Deux"]


def test_a_retry_takes_the_place_of_an_attempt_that_wrote_nothing(act):
    chat = chat_of(failed := turn_of("Hi", ""))
    assert act(chat_actions.retry, chat, failed.id, OPTIONS).versions == []


def test_pictures_are_kept_beside_their_conversation_and_deleted_with_it(act):
    red, blue, chat = picture_of("red"), picture_of("blue"), chat_of()
    first = act(chat_actions.send, chat, "", OPTIONS, [red, blue])
    turn, later = act(chat_actions.send, chat, "And?", OPTIONS), reopened(chat)
    messages = resolved(later.turns[1].answers[0].messages, later.pictures)
    assert [part["image"] for part in messages[0]["content"]] == [red, blue]

    next(paths.home().rglob(red.digest)).write_bytes(red.data[:50])
    with pytest.raises(QuantUIError, match="gone or damaged"):
        resolved(turn.answers[0].messages, reopened(chat).pictures)
    assert act(chat_actions.retry, chat, first.id, OPTIONS, "Blue?", [red.digest]).pictures == [blue.digest]
    with pytest.raises(QuantUIError, match="33 pictures"):
        act(chat_actions.send, chat, "More", OPTIONS, [red] * 32)
    CONVERSATIONS.delete(chat.id, ME)
    assert list((paths.home() / "conversations").iterdir()) == []


def test_a_visitor_has_the_longest_context_allowed_little_room_for_pictures_and_no_template(act, monkeypatch):
    options, red = ChatOptions([ChatModel("a/b", context=AUTO_CONTEXT)], caller=ADA), picture_of("red")
    monkeypatch.setattr(chat_actions, "PUBLIC_PICTURE_BYTES", len(red.data) + 1)
    assert act(chat_actions.send, chat_of(caller=ADA), "Hi", options, [red]).answers[0].model.context == 4096
    assert not list(paths.home().rglob(red.digest))
    with pytest.raises(QuantUIError, match="of pictures for you"):
        act(chat_actions.send, chat_of(caller=ADA), "Hi", options, [red])
    with pytest.raises(QuantUIError, match="no template of yours"):
        act(chat_actions.send, chat_of(caller=ADA), "Hi", replace(options, sides=[ChatModel("a/b", chat_template="x")]))


@pytest.mark.parametrize(
    ("steering", "cause"),
    [
        (Steering(tools='[\n{"name": "a",}]'), "list of tools is not valid JSON.*line 2, column 1[34]"),
        (Steering(tools="[" * 100_000), "nested too deeply"),
        (Steering(tools='[{"name": "a b"}]'), "cannot be named"),
        (Steering(kind="regex", constraint=" "), "none is given"),
        (Steering(kind="regex", constraint="(a"), "regex cannot be enforced"),
        (Steering(kind="json_schema", constraint="null"), "JSON schema cannot be"),
        (Steering(kind="grammar", constraint="root ::= missing"), "grammar cannot"),
    ],
    ids=range(7),
)
def test_bad_tools_and_constraints_are_refused_before_anything_changes(act, steering, cause):
    chat = chat_of(turn := turn_of("Hi", "a"))
    with pytest.raises(QuantUIError, match=cause):
        act(chat_actions.retry, chat, turn.id, replace(OPTIONS, steering=steering))
    assert (chat.turns, turn.versions) == ([turn], [])


@pytest.mark.parametrize("typed", [{"name": "a"}, [{"name": "a"}], {"tools": [{"function": {"name": "a"}}]}])
def test_tools_are_taken_as_people_paste_them(typed):
    assert Steering(tools="\ufeff" + json.dumps(typed)).request_fields["tool_use"].callable == ("a",)


def test_search_finds_every_word_in_titles_replies_reasoning_and_hidden_versions():
    chat, other = chat_of(turn_of("Fußweg " * 30, "Take the Straße north.")), chat_of(turn_of("Soup", "Add salt."))
    chat.turns[0].versions = [[with_reply(turn_of("Older", "a"), reasoning="By bicycle")]]
    for each in (chat, other):
        CONVERSATIONS.save(each)
    CONVERSATIONS.rename(other.id, "  Sunday\n dinner ", ME)
    entries = ChatStore("conversations").entries(ME)
    found = {query: matching(entries, query) for query in ("STRASSE bicycle", "dinner salt", "salt north")}
    assert [[entry.id for entry in each] for each in found.values()] == [[chat.id], [other.id], []]
    assert found["dinner salt"][0].title == "Sunday dinner"
    assert "Take the Straße north." in found["STRASSE bicycle"][0].excerpt("strasse")
    with pytest.raises(QuantUIError, match="deleted"):
        CONVERSATIONS.rename(other.id, "Mine", ADA)


def test_marks_cover_reasoning_and_calls_with_their_tags_but_not_a_stop_string():
    def marked(turn, *pieces):
        top = (Candidate(0, b"", 0),)
        scores = [TokenScore(0, piece.encode(), "" if piece[0] == "<" else piece, 0, top) for piece in pieces]
        return "".join(mark.text for mark in mark_tokens(turn.answers[0].reply, scores, scores))

    assert (
        marked(with_reply(turn_of("Q", "A"), reasoning="Hm"), "<think>", "Hm", "</think>", "A") == "<think>Hm</think>A"
    )
    assert marked(calling(turn_of("Q", ""), ["Oslo"]), "<call>", "Oslo", "</call>") == "<call>Oslo</call>"
    assert marked(turn_of("Q", "Yes"), "\n", "Yes. ", "No") == "\nYes"
