"""/v1/responses as the `openai` client, and Codex, use it."""

import json
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest

from quantui.core.errors import QuantUIError
from tests.server.agent import AFTER_THE_CALLS, CALLING, CITIES, QUESTION, SHORT, TOOLS, WEATHER, prompt_of

FUNCTIONS = [{"type": "function", **WEATHER}]
LONG_NAMESPACE = {"type": "namespace", "name": "a", "description": "x" * 6000, "tools": FUNCTIONS * 100}
AT_ONCE = {"reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}  # A random model would reason for ever.


def respond(client, input=QUESTION["content"], stream=False, **options):
    if not stream:
        return client.responses.create(model="tiny", input=input, **options)
    with client.responses.stream(model="tiny", input=input, **options) as events:
        return events.get_final_response()


def events_of(client, **options):
    return list(client.responses.create(model="tiny", input=[QUESTION], stream=True, **options))


@pytest.mark.parametrize("stream", [False, True])
def test_output_items_go_back_in_as_they_came(client, script, stream):
    script.reply = CALLING
    response = respond(client, tools=FUNCTIONS, stream=stream)
    reasoning, _, *calls = response.output
    assert script.prompt == prompt_of([QUESTION], TOOLS)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (response.status, reasoning.content[0].text, response.output_text) == (
        "completed",
        "Ask twice.",
        "Let me look.",
    )
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", city) for city in CITIES]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (
        client.responses.input_tokens.count(input=[QUESTION], tools=FUNCTIONS).input_tokens,
        len(CALLING.encode()),
    )
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ("Snow", [{"type": "input_text", "text": "Sun"}]), strict=True)
    ]
    script.reply = "Köln."
    assert respond(client, [QUESTION, *response.output, *results], stream, tools=FUNCTIONS).output_text == "Köln."
    assert script.prompt == prompt_of(AFTER_THE_CALLS, TOOLS)


def test_the_events_come_in_openais_order_and_add_up(client, script):
    script.reply = CALLING
    events = events_of(client, tools=FUNCTIONS)
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]

    def item(name, part):
        inner = [f"{name}.delta", f"{name}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *inner, "content_part.done"] if part else inner),
            "output_item.done",
        ]

    items = item("reasoning_text", True) + item("output_text", True) + item("function_call_arguments", False) * 2
    assert kinds == ["created", "in_progress", *items, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, each in enumerate(output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {each.id}
        whole = each.arguments if each.type == "function_call" else each.content[0].text
        assert "".join(event.delta for event in deltas) == whole


def test_it_is_the_reply_that_chat_completions_give(client):
    options = {"temperature": 0.8, "top_p": 0.9, "top_logprobs": 2, "extra_body": {"seed": 1, "regex": "[a-z]{30}"}}
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    [expected] = client.chat.completions.create(
        model="", messages=messages, max_tokens=9, logprobs=True, **options
    ).choices
    response = respond(client, instructions="Be brief.", max_output_tokens=9, **options)
    [message] = response.output
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (message.status, response.output_text, response.temperature) == ("incomplete", expected.message.content, 0.8)
    assert message.content[0].to_dict()["logprobs"] == expected.logprobs.to_dict()["content"]
    assert events_of(client, max_output_tokens=2, **options)[-1].type == "response.incomplete"


def test_a_random_model_is_held_to_a_class_or_to_a_call(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Köln"]

    assert (
        client.responses.parse(model="", input="Go", text_format=Place, **AT_ONCE).output_parsed.model_dump() in CITIES
    )
    assert respond(client, stream=True, text_format=Place, **AT_ONCE).output_parsed.model_dump() in CITIES
    tools = [*FUNCTIONS, {"type": "function", "name": "pick", "parameters": SHORT, "strict": True}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "pick"}]}
    for choice in ({"type": "function", "name": "pick"}, allowed):
        call = respond(client, tools=tools, tool_choice=choice, parallel_tool_calls=False, **AT_ONCE).output[-1]
        assert call.name == "pick" and json.loads(call.arguments) in CITIES


def test_what_codex_sends(client, script):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
        {"type": "namespace", "name": "mcp__met__", "description": "Forecasts.", "tools": FUNCTIONS},
        {"type": "web_search", "external_web_access": False},
    ]
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", "Sandbox."), ("user", "Folder."), ("user", "Fix it."))
    ]
    options = {"instructions": "You code.", "tools": tools, "tool_choice": "auto", "store": False}
    options |= {"reasoning": {"effort": "medium", "summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    options |= {"prompt_cache_key": "1", "extra_body": {"client_metadata": {"thread": "1"}}}
    script.reply = (
        '<tool_call>{"name": "apply_patch", "arguments": {"input": "-a\\n+b"}}</tool_call>'
        '<tool_call>{"name": "mcp__met__weather", "arguments": {"city": "Oslo"}}</tool_call>'
    )
    response = list(client.responses.create(model="", input=items, stream=True, **options))[-1].response
    patch, weather = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "-a\n+b")
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "mcp__met__", "weather")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]
    assert "start: /.+/" in script.prompt and "Forecasts." in script.prompt
    assert "system\nYou code.\nSandbox.<|im_end|>\n<|im_start|>user\nFolder.\nFix it.<|im_end|>" in script.prompt
    items += [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        *response.output,
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": weather.call_id, "output": ""},
        {"role": "developer", "content": "Plan mode."},
    ]
    respond(client, [{"type": "additional_tools", "role": "developer", "tools": FUNCTIONS}, *items], **options)
    assert '{"name": "weather", "description"' in script.prompt
    assert f"assistant\n{script.reply}<|im_end|>\n<|im_start|>tool\nDone" in script.prompt
    assert "user\nPlan mode.<|im_end|>\nEffort: medium" in script.prompt


def test_a_long_conversation_is_refused_unless_it_may_be_truncated(client, script):
    turns = [{"role": "user", "content": "x" * 2100}, {"role": "assistant", "content": "Yes."}, QUESTION]
    with pytest.raises(openai.BadRequestError) as caught:
        respond(client, turns)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    respond(client, turns, truncation="auto")
    assert script.prompt == prompt_of([QUESTION])


def test_a_prompt_can_be_computed_ahead(client):
    warmed = respond(client, "Only this test asks this.", prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output) == ("completed", [])
    usage = respond(client, "Only this test asks this.", max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_a_failure_ends_the_stream_with_its_cause(client, script):
    def fail(*_):
        raise QuantUIError("The weights are damaged.")

    script.draw = fail
    with pytest.raises(openai.APIError, match="damaged"):
        events_of(client)
    with client.responses.with_streaming_response.create(model="", input="Hi", stream=True) as raw:
        last = json.loads([line for line in raw.iter_lines() if line][-1].removeprefix("data: "))
    assert "damaged" in openai.types.responses.ResponseFailedEvent.model_validate(last).response.error.message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation as input"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"background": True}, "background", "not support"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not support"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "send the item itself"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", r"at input\[0\].content\[0\]"),
        ({"input": None}, "input", "has no input"),
        ({"input": []}, "input", "list of messages"),
        ({"input": " "}, "input", "empty"),
        ({"tools": [{"type": "web_search"}]}, "tools", "runs no tools itself"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools", "list of tools"),
        ({"tools": [LONG_NAMESPACE]}, "tools", "Describe namespaces briefly"),
        ({"max_output_tokens": 0}, "max_output_tokens", "above 0"),
        ({"max_output_tokens": "9"}, "max_output_tokens", "whole number"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not support"),
        ({"n": 2}, "n", "no choices"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        respond(client, extra_body=fields)
    assert caught.value.param == param
