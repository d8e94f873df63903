import re
from dataclasses import replace

import pytest

from quantui.engine.reply import ToolCall
from quantui.jobs.caller import Caller
from quantui.jobs.chat_steering import Steering
from quantui.jobs.chat_store import SavedChat
from quantui.jobs.chat_summary import ChatSummary
from quantui.jobs.disagreement import LEVELS, Disagreement, Mark
from quantui.jobs.prompts import PromptRow, Prompts
from quantui.web.chat_batch import batch_figures
from quantui.web.chats import PaneState
from quantui.web.markdown import markdown
from quantui.web.parts import render
from tests.web.conversations import turn_of, with_reply

MARKUP = '"><img src=x>'


def drawn(name, *turns, entries=(), **showing):
    turn = turns[0]
    prompts = Prompts(turn.prompt, turn.prompt, [PromptRow({}, turn.messages)], [turn.prompt], [turn.prompt])
    showing = PaneState(SavedChat(owner="local", public=False, turns=[*turns], prompts=prompts), **showing)
    shared = {"showing": showing, "entries": entries, "visitor": Caller("local"), "shown": str, "markdown": markdown}
    return render(name, chat=showing.chat, busy=False, levels=LEVELS, **shared, **batch_figures(showing))


def test_prompts_replies_calls_tokens_and_titles_stay_text():
    turn = turn_of(MARKUP, MARKUP, MARKUP, name=MARKUP, system=MARKUP)
    with_reply(turn, reasoning=MARKUP, tool_calls=[ToolCall(MARKUP, MARKUP, MARKUP)], finish_reason="tool_calls")
    answered = replace(turn_of("", MARKUP), results={0: [MARKUP]})
    turn.disagreement = Disagreement((Mark(MARKUP, 0.9, 0.1, 3, MARKUP, 0.8), Mark(MARKUP, 0.9, 0.9, 0, None, 0.9)))
    coloured = drawn("chat", turn, coloured=True)
    assert re.search('<mark class="level-3" title="90% here, 10% in [^"]*">&#34;&gt;&lt;img', coloured)
    entries = [
        ChatSummary(MARKUP, "local", MARKUP, 0, 1, (MARKUP,), text=f"found {MARKUP}"),
        ChatSummary(MARKUP, "local", MARKUP, 0, problem=MARKUP),
    ]
    states = [{"query": "found"}, {"deleting": MARKUP}, {"renaming": MARKUP}]
    lists = [drawn(f"{name}_library", turn, entries=entries, **each) for name in ("chat", "batch") for each in states]
    edits = [drawn("chat", turn, answered, editing=each.id) for each in (turn, answered)]
    for html in (coloured, drawn("chat", turn, error=MARKUP), drawn("batch", turn), *lists, *edits):
        assert "&lt;img" in html
        assert "<img" not in html


@pytest.mark.parametrize("name", ["chat", "batch"])
def test_the_page_says_when_models_take_turns(name):
    turn = turn_of("Hi", "a", "b")
    assert "take turns" not in drawn(name, turn)
    assert re.search(r"take turns.*9\.0+ GB.*6\.0+ GB is free", drawn(name, replace(turn, shortfall=(9e9, 6e9))))


def test_the_page_says_how_each_side_sampled():
    turn = turn_of("Hi", "a", "b")
    assert "Sampled at temperature 0.7, top-p 0.95 with seed 7." in drawn("chat", turn)
    right = turn.answers[1]
    right.reply = replace(right.reply, sampling=replace(right.reply.sampling, temperature=0, repetition_penalty=1.1))
    assert "top-p 0.95 on the left; the likeliest token, repetition penalty 1.1 on the right" in drawn("chat", turn)


def test_the_page_compares_speeds_without_what_guesses_gained():
    turn = turn_of("Hi", "a", "b")
    left, right = turn.answers.values()
    guessed = {"plain_tokens_per_second": 25, "drafted_tokens": 12, "accepted_tokens": 9}
    left.reply = replace(left.reply, tokens=[5] * 30, tokens_per_second=100, **guessed)
    right.reply = replace(right.reply, tokens=[5] * 30)
    assert re.search(r"100\.0</b> tokens/s.*9 of 12 right.*2\.0× as fast without", drawn("chat", turn), re.DOTALL)
    assert "<b>25.0</b> tokens/s without guesses" in drawn("batch", turn)


def test_the_page_says_which_decoder_ran():
    turn = turn_of("Hi", "a", "b")
    assert "decoder" not in drawn("chat", turn)  # As in a conversation that was saved without it.
    for answer, reason in zip(turn.answers.values(), ("", MARKUP), strict=True):
        answer.reply = replace(answer.reply, general_path=reason)
    assert re.search(r">native decoder<.*>general path<.*&lt;img", drawn("chat", turn), re.DOTALL)


def test_reasoning_is_open_only_while_it_is_being_written():
    for text, done, shown in (("", False, True), ("So", False, False), ("", True, False)):
        turn = with_reply(turn_of("Hi", text), reasoning="Hm")
        turn.answers[0].done = done
        assert ('class="reasoning" open' in drawn("chat", turn)) == shown


def test_a_constrained_answer_is_not_read_as_markdown():
    turn = turn_of("Hi", "1. *a*")
    assert "<em>a</em>" in drawn("chat", turn)
    assert "<code>1. *a*</code>" in drawn("chat", replace(turn, steering=Steering(kind="regex", constraint=".*")))


def test_the_meter_follows_the_side_with_the_least_room():
    turn = with_reply(turn_of("Hi", "a", "b"), 1, prompt_tokens=1498)
    assert "context-meter" not in drawn("chat", turn)  # As in a conversation that was saved without it.
    turn.answers[0].context, turn.answers[1].context = 512, 8192
    assert "1,500 of 8,192 tokens" in drawn("chat", turn)
