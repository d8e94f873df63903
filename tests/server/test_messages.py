"""/v1/messages as the `anthropic` client, and Claude Code, use it."""

import json
import re
import time
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest

from quantui.core.errors import QuantUIError
from quantui.server import exchange
from tests.server.agent import AFTER_THE_CALLS, CALLING, CITIES, CITY, QUESTION, SHORT, TOOLS, WEATHER, prompt_of

OFFERED = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def ask(claude, messages=(QUESTION,), stream=False, **options):
    asked = {"model": "claude", "messages": messages, "max_tokens": 400} | options
    if not stream:
        return claude.messages.create(**asked)
    with claude.messages.stream(**asked) as events:
        return events.get_final_message()


def read(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_content_blocks_go_back_in_as_they_came(claude, script, stream):
    script.reply, options = CALLING, {"tools": OFFERED} | THINKING
    message = ask(claude, stream=stream, **options)
    thinking, text, *calls = message.content
    assert script.prompt == prompt_of([QUESTION], TOOLS)
    assert (message.stop_reason, thinking.thinking, text.text) == ("tool_use", "Ask twice.", "Let me look.")
    assert thinking.signature and [(call.name, call.input) for call in calls] == [("weather", city) for city in CITIES]
    assert read(message.usage) == claude.messages.count_tokens(model="", messages=[QUESTION], **options).input_tokens
    assert message.usage.output_tokens == len(CALLING.encode())
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ("Snow", [{"type": "text", "text": "Sun"}]), strict=True)
    ]
    script.reply = "Köln."
    turns = [QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    last = ask(claude, turns, stream, **options)
    assert script.prompt == prompt_of(AFTER_THE_CALLS, TOOLS)
    assert ([block.text for block in last.content], last.stop_reason) == (["Köln."], "end_turn")
    assert last.usage.cache_read_input_tokens >= read(message.usage)


def test_the_events_come_in_anthropics_order(claude, script):
    script.reply = CALLING
    events = claude.messages.create(
        model="", messages=[QUESTION], max_tokens=400, tools=OFFERED, stream=True, **THINKING
    )
    named = (
        (getattr(each, "index", None), each.delta.type if "block_delta" in each.type else each.type) for each in events
    )
    deltas = (["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"])
    blocks = [
        (index, kind)
        for index, own in enumerate(deltas)
        for kind in ("content_block_start", *own, "content_block_stop")
    ]
    expected = [(None, "message_start"), *blocks, (None, "message_delta"), (None, "message_stop")]
    assert [key for key, _ in groupby(named)] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(claude, script, stream):
    def ending(**options):
        message = ask(claude, stream=stream, **options)
        return message.content[-1], message.stop_reason, message.stop_sequence

    script.reply = "One, two, three."
    text, *why = ending(stop_sequences=["four", ", th"])
    assert (text.text, why) == ("One, two", ["stop_sequence", ", th"])
    assert ending(max_tokens=3)[1:] == ("max_tokens", None)
    assert ending(messages=[{"role": "user", "content": "x" * 2005}])[1] == "model_context_window_exceeded"
    script.reply = CALLING
    call, reason, _ = ending(tools=OFFERED, max_tokens=CALLING.index('lo"}'), **THINKING)
    assert (call.type, reason) == ("tool_use", "max_tokens")


def test_it_thinks_only_when_asked_and_may_hide_it(claude, script):
    for options in ({}, {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "high"}}):
        ask(claude, **options)
        assert script.prompt == prompt_of([QUESTION], enable_thinking=False)
    script.reply = "<think>Hm.</think>Yes."
    thinking, text = ask(claude, thinking={"type": "adaptive", "display": "omitted"}).content
    assert (thinking.thinking, text.text) == ("", "Yes.")


def test_a_final_assistant_turn_is_continued(claude, script):
    script.reply, turns = " Oslo.", [QUESTION, {"role": "assistant", "content": "I say"}]
    assert ask(claude, turns).content[0].text == " Oslo."
    assert script.prompt == prompt_of(turns, add_generation_prompt=False, continue_final_message=True)
    ask(claude, [QUESTION, {"role": "assistant", "content": ""}])
    assert script.prompt == prompt_of([QUESTION], enable_thinking=False)


def test_a_random_model_is_held_to_a_class_or_to_a_call(claude):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Köln"]

    parsed = claude.messages.parse(model="", messages=[QUESTION], max_tokens=400, output_format=Place).parsed_output
    assert parsed.model_dump() in CITIES
    pick = {"name": "pick", "input_schema": SHORT, "strict": True}
    for tools, choice in (
        ([*OFFERED, pick], {"type": "tool", "name": "pick"}),
        ([pick], {"type": "any", "disable_parallel_tool_use": True}),
    ):
        [call] = ask(claude, tools=tools, tool_choice=choice).content
        assert call.name == "pick" and call.input in CITIES


def test_what_claude_code_sends(claude, script):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    def thought(words):
        return {"type": "thinking", "thinking": words, "signature": "opaque"}

    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": CITIES[0]}
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No such city", "is_error": True}
    notes = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Cold"},
    }
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | CITY
    asked = {
        "model": "claude-opus",
        "max_tokens": 32_000,
        "system": [text("x-anthropic-billing-header: cch=fa690;"), text("You code."), text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("Reminder."), notes]},
            {"role": "assistant", "content": [thought("Old."), text("Yes?")]},
            QUESTION,
            {"role": "assistant", "content": [thought("New."), call]},
            {"role": "user", "content": [failed, text("Go on.")]},
            {"role": "system", "content": "Plan mode."},
        ],
        "tools": [OFFERED[0] | {"input_schema": schema, "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "1"},
        "betas": ["context-management-2025-06-27"],
    }
    expected = [
        {"role": "system", "content": "You code.\nBe brief."},
        {"role": "user", "content": "Reminder.\nNotes\nCold"},
        {"role": "assistant", "content": "Yes?", "reasoning_content": "Old."},
        QUESTION,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "New.",
            "tool_calls": AFTER_THE_CALLS[1]["tool_calls"][:1],
        },
        {"role": "tool", "content": "Error:\nNo such city"},
        {"role": "user", "content": "Go on.\nPlan mode."},
    ]
    prompt = prompt_of(expected, [{"function": WEATHER | {"parameters": schema}}], reasoning_effort="high")
    for keep, lost in (("all", ""), ({"type": "thinking_turns", "value": 1}, "<think>Old.</think>")):
        claude.beta.messages.create(
            **asked, context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        )
        assert script.prompt == prompt.replace(lost, "")


def test_the_conversation_decides_which_tools_and_system_turns_are_shown(claude, script):
    def tool(name, **fields):
        return {"name": name, "input_schema": CITY} | fields

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    turns = [
        QUESTION,
        {"role": "system", "content": "Earlier.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [found]},
        change("removal", type="tool_reference", name="search"),
        change("addition", type="tool_reference", name="added"),
        change("addition", type="tool_definition", definition=tool("new", input_examples=CITIES)),
        {"role": "system", "content": "Latest.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    tools = [tool("search"), tool("kept"), *(tool(name, defer_loading=True) for name in ("found", "added", "hidden"))]
    ask(claude, turns, tools=tools, output_config={"effort": "high"}, **THINKING)
    shown, _, rest = script.prompt.partition("<|im_start|>")
    assert re.findall(r'"name": "(\w+)"', shown) == ["kept", "found", "added", "new"] and "Oslo" in shown
    assert "Earlier." not in rest and "Latest.<|im_end|>\nEffort: low" in rest


def test_no_tokens_computes_the_prompt_ahead(claude):
    turns = [{"role": "user", "content": "Only this test asks this."}]
    warmed = ask(claude, turns, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(claude, turns, max_tokens=1).usage.input_tokens == 1


def test_a_silent_stream_is_kept_alive_and_a_failure_ends_it(claude, script, monkeypatch):
    pinged = []

    def fail_once_pinged(*_):
        deadline = time.monotonic() + 60
        while not pinged and time.monotonic() < deadline:
            time.sleep(0.01)
        raise QuantUIError("The weights are damaged.")

    script.draw = fail_once_pinged
    monkeypatch.setattr(exchange, "_HEARTBEAT_SECONDS", 0.01)
    with claude.messages.with_streaming_response.create(
        model="", messages=[QUESTION], max_tokens=9, stream=True
    ) as raw:
        for line in filter(None, raw.iter_lines()):
            pinged += [line] * (line == "event: ping")
    error = anthropic.types.ErrorResponse.model_validate(json.loads(line.removeprefix("data: "))).error
    assert pinged and (error.type, error.message) == ("api_error", "The weights are damaged.")


def test_models_are_listed_and_missed_in_anthropics_shape(claude):
    assert [model.display_name for model in claude.models.list()] == [claude.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.models.retrieve("other")
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == "not_found_error"


def test_a_prompt_past_the_context_is_refused_but_can_be_counted(claude):
    turns = [{"role": "user", "content": "x" * 3000}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(claude, turns)
    assert 3000 < claude.messages.count_tokens(model="", messages=turns).input_tokens < 3050


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [PDF]}]}, "at messages[0].content[0].source"),
        ({"messages": [{"role": "user", "content": []}]}, "empty"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "at messages[0].role"),
        ({"messages": [QUESTION, {"role": "user"}]}, "at messages[1]."),
        ({"system": 5}, "text blocks"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": OFFERED, "tool_choice": {"type": "tool", "name": "other"}}, "one of the tools (weather)"),
        ({"thinking": {"type": "between_tools"}}, "at thinking.type"),
        ({"mcp_servers": [{"name": "a"}]}, "not support mcp_servers"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
    ],
)
def test_what_it_cannot_do_is_refused_in_anthropics_shape(claude, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(claude, extra_body=fields)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error" and words in error.message
