"""Tools, reasoning and constraints in chat completions."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.agent import AFTER_THE_CALLS, CALLING, CITIES, QUESTION, SHORT, TOOLS, WEATHER, prompt_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.


def chat(client, messages=(QUESTION,), stream=False, **options):
    asked = {"model": "tiny", "messages": messages, "seed": 1, "max_tokens": 400} | options
    if not stream:
        return client.chat.completions.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_come_apart_and_go_back_as_they_came(client, script, stream):
    script.reply = CALLING
    response = chat(client, tools=TOOLS, stream=stream, n=2)
    assert script.prompt == prompt_of([QUESTION], TOOLS)
    assert 2 * len("Ask twice.") <= response.usage.completion_tokens_details.reasoning_tokens <= 2 * 25
    for choice in response.choices:
        message, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content) == ("tool_calls", "Let me look.")
        assert message.reasoning_content == message.reasoning == "Ask twice."
        assert [json.loads(call.function.arguments) for call in calls] == CITIES
        assert {(call.type, call.function.name) for call in calls} == {("function", "weather")}
    assert len({call.id for choice in response.choices for call in choice.message.tool_calls}) == 4
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ("Snow", "Sun"), strict=True)
    ]
    script.reply = "Köln."
    [last] = chat(client, [QUESTION, message.model_dump(), *results], tools=TOOLS, stream=stream).choices
    assert script.prompt == prompt_of(AFTER_THE_CALLS, TOOLS)
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Köln.", None, "stop")


def test_calls_may_come_back_with_no_ids_and_with_objects_as_arguments(client, script):
    chat(client, AFTER_THE_CALLS, tools=TOOLS)
    assert script.prompt == prompt_of(AFTER_THE_CALLS, TOOLS)


def test_a_call_is_named_once_and_its_arguments_come_in_pieces(client, script):
    script.reply = CALLING
    chunks = client.chat.completions.create(model="", messages=[QUESTION], tools=TOOLS, stream=True)
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if call.index == 1)
    assert first.id and first.function.name == "weather"
    assert len(rest) > 5 and {(call.id, call.type, call.function.name) for call in rest} == {(None, None, None)}


def test_calls_can_be_limited_to_one_or_to_none(client, script):
    script.reply = CALLING
    assert len(chat(client, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert chat(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_a_random_model_makes_the_call_that_is_chosen(client):
    tools = [*TOOLS, {"type": "function", "function": {"name": "pick", "parameters": SHORT, "strict": True}}]
    [choice] = chat(
        client, tools=tools, tool_choice={"type": "function", "function": {"name": "pick"}}, reasoning_effort="none"
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "pick")
    assert json.loads(call.function.arguments) in CITIES


def test_open_webuis_default_chat_suits_a_model_whose_template_has_no_tools(serving, tiny_model, script):
    tools = [{"type": "function", "function": WEATHER | {"name": f"tool_{number}"}} for number in range(4)]
    with serving(tiny_model(), context=2048) as plain:
        assert chat(plain, tools=tools, stream=True).choices[0].message.content == "Yes."
    assert "tool_3" in script.prompt


@pytest.mark.parametrize(
    ("variables", "spellings"),
    [
        (
            {"enable_thinking": False},
            [{"think": False}, {"reasoning": {"enabled": False}}, {"thinking": {"type": "disabled"}}],
        ),
        ({"enable_thinking": False, "reasoning_effort": "none"}, [{"reasoning_effort": "none"}]),
        (
            {"reasoning_effort": "low"},
            [{"reasoning_effort": "low"}, {"think": "low"}, {"reasoning": {"effort": "low"}}],
        ),
        ({}, [{"think": True}, {"thinking": {"type": "enabled"}}, {"reasoning_budget": -1}]),
    ],
)
def test_each_dialects_switch_and_level_reach_the_template(client, script, variables, spellings):
    for fields in spellings:
        chat(client, extra_body=fields)
        assert script.prompt == prompt_of([QUESTION], **variables)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 20},
        {"reasoning_budget_tokens": 20},
        {"reasoning": {"max_tokens": 20}},
        {"thinking": {"type": "enabled", "budget_tokens": 20}},
    ],
)
def test_each_dialects_budget_ends_the_reasoning(client, script, fields):
    script.reply = "<think>" + "m" * 60
    assert 0 < len(chat(client, extra_body=fields).choices[0].message.reasoning_content) <= 20


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_of_the_response(client, script, fields):
    script.reply = "<think>Hm.</think>Yes."
    for stream in (False, True):
        message = chat(client, stream=stream, extra_body=fields).choices[0].message
        assert (message.content, message.model_extra) == ("Yes.", {})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"think": False}, "enable_thinking and think disagree"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking and chat_template_kwargs disagree"),
        ({"reasoning_effort": "none"}, "which disagree"),
    ],
)
def test_switches_that_disagree_are_refused(client, other, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(client, extra_body={"enable_thinking": True} | other)


A_CITY = r'\s*\{\s*"city"\s*:\s*"(Oslo|Köln)"\s*\}\s*'
GBNF = 'root ::= "no" [0-9]'
CONSTRAINTS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SHORT}}}, A_CITY),
    ({"response_format": {"type": "json_object", "schema": SHORT}}, A_CITY),
    ({"guided_json": json.dumps(SHORT)}, A_CITY),
    *(({name: SHORT}, A_CITY) for name in ("guided_json", "json_schema", "format")),
    ({"structured_outputs": {"json": SHORT, "regex": None, "disable_fallback": False}}, A_CITY),
    *(({name: "no[0-9]"}, r"no\d") for name in ("guided_regex", "regex")),
    *(({name: GBNF}, r"no\d") for name in ("guided_grammar", "grammar", "ebnf")),
    ({"guided_choice": ["no1", "no2"]}, r"no\d"),
    *(({"structured_outputs": each}, r"no\d") for each in ({"regex": "no1"}, {"grammar": GBNF}, {"choice": ["no1"]})),
]


@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS)
def test_each_dialects_constraint_holds_a_random_model(client, fields, pattern):
    [said] = chat(client, extra_body=fields, reasoning_effort="none").choices
    [continued] = client.completions.create(model="", prompt="Once", max_tokens=400, extra_body=fields).choices
    assert re.fullmatch(pattern, said.message.content) and re.fullmatch(pattern, continued.text)
    assert said.finish_reason == continued.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"format": "json"}, {"structured_outputs": {"json_object": True}}],
)
def test_json_mode_allows_any_object_and_nothing_else(client, script, fields):
    script.reply = '{"a": [1]}'
    assert chat(client, extra_body=fields).choices[0].message.content == script.reply
    script.reply = "[1]"
    assert chat(client, extra_body=fields, max_tokens=1, reasoning_effort="none").choices[0].message.content == "{"


def test_the_clients_parser_gets_its_class(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Köln"]

    response = client.chat.completions.parse(
        model="", messages=[QUESTION], response_format=Place, reasoning_effort="none"
    )
    assert response.choices[0].message.parsed.model_dump() in CITIES
