import multiprocessing
from dataclasses import replace

import pytest

from quantui.errors import QuantUIError
from quantui.jobs.chat import MAX_PROMPT_CHARACTERS, ChatRoom
from quantui.jobs.chat_worker import ChatModel
from quantui.jobs.store import Order, add_job
from quantui.recipe import Recipe
from quantui.runtime.model import load
from quantui.runtime.reply import Sampling
from tests.jobs.waiting import PATIENCE_SECONDS, wait_for

SHORT = Sampling(max_tokens=8, temperature=0)
ENDLESS = Sampling(max_tokens=100_000, temperature=0)


@pytest.fixture
def room():
    room = ChatRoom()
    yield room
    room.unload()
    assert workers() == set()


@pytest.fixture
def talker(tiny_model):
    return ChatModel(str(tiny_model(max_position_embeddings=65_536)), "torch", 65_536)


def workers():
    return set(multiprocessing.active_children())


def finished(turn):
    assert turn.finished.wait(PATIENCE_SECONDS)
    return turn


def test_each_side_answers_from_its_own_history_in_a_worker_that_is_reused(room, tiny_model, tiny_quantized):
    sides = [ChatModel(str(tiny_quantized()), "torch"), ChatModel(f' "{tiny_model("qwen2")}" ', "torch")]
    first = finished(room.ask([], "Hello", sides, "Be brief.", SHORT))
    loaded = workers()
    second = finished(room.ask([first], "More", sides, "Be brief.", SHORT))
    assert len(loaded) == 2
    assert workers() == loaded
    for side, folder in enumerate([tiny_quantized(), tiny_model("qwen2")]):
        texts = {"system": "Be brief.", "user": "Hello", "assistant": first.answers[side].text}
        messages = [{"role": role, "content": text} for role, text in [*texts.items(), ("user", "More")]]
        expected = load(folder, backend="torch").chat(messages, max_tokens=8, temperature=0)
        reply = second.answers[side].reply
        assert (reply.tokens, reply.prompt_tokens) == (expected.tokens, expected.prompt_tokens)

    finished(room.ask([], "Alone", [ChatModel(""), sides[1]], "", SHORT))
    assert len(workers()) == 1
    assert workers() < loaded


def test_sides_take_turns_and_stop_ends_both(room, talker, tiny_model):
    turn = room.ask([], "Hello", [talker, ChatModel(str(tiny_model()))], "", ENDLESS)
    left, right = turn.answers.values()
    wait_for(lambda: left.text or left.done)
    assert len(workers()) == 1
    turn.stop.set()
    finished(turn)
    assert (left.error, left.reply.finish_reason, right.reply) == ("", None, None)
    again = finished(room.ask([], "Hello", [talker], "", SHORT)).answers[0].reply
    assert (len(again.tokens), again.finish_reason) == (8, "length")


def test_stop_while_loading_ends_the_worker(room, talker):
    turn = room.ask([], "Hello", [talker], "", ENDLESS)
    wait_for(workers)
    turn.stop.set()
    assert finished(turn).answers[0].reply is None
    assert workers() == set()


def test_a_crash_becomes_a_message_and_the_other_side_still_answers(room, talker):
    turn = room.ask([], "Hello", [talker, replace(talker, context=64)], "", ENDLESS)
    left, right = turn.answers.values()
    wait_for(lambda: left.text or left.done)
    workers().pop().terminate()
    finished(turn)
    assert "crashed" in left.error
    assert (right.error, right.reply.finish_reason) == ("", "length")


def test_a_refusal_on_one_side_leaves_the_room_usable(room, talker, tmp_path):
    sides = [ChatModel(str(tmp_path)), replace(talker, context=64)]
    first = finished(room.ask([], "word " * 100, sides, "", SHORT))
    assert "has no config.json" in first.answers[0].error
    assert "64" in first.answers[1].error
    loaded = workers()
    assert finished(room.ask([first], "Hi", sides[1:], "", SHORT)).answers[0].text
    assert workers() == loaded


def test_a_result_that_is_gone_is_not_taken_for_a_hub_name(room):
    name = add_job(Order("model", Recipe())).name
    assert "deleted" in finished(room.ask([], "Hi", [ChatModel(name)], "", SHORT)).answers[0].error


@pytest.mark.parametrize(
    ("prompt", "model", "cause"),
    [(" \n", "m", "empty"), ("Hi", " ", "No model"), ("x" * (MAX_PROMPT_CHARACTERS + 1), "m", "too long")],
    ids=["empty", "no model", "too long"],
)
def test_an_unusable_turn_is_refused_before_any_model_loads(room, prompt, model, cause):
    with pytest.raises(QuantUIError, match=cause):
        room.ask([], prompt, [ChatModel(model)], "", SHORT)
