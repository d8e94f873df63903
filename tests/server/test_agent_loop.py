"""A trained model calls a tool, reads its result and answers, through each real client."""

import json

import pytest

from tests.server.agent import CITY

WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = '{"temperature_c": 17}'


@pytest.fixture(scope="module")
def client(serving):
    with serving("ibm-granite/granite-4.0-350m", context=512) as client:
        yield client


def created(endpoint, final, stream, **asked):
    if not stream:
        return endpoint.create(model="granite", **asked)
    with endpoint.stream(model="granite", **asked) as events:
        return getattr(events, final)()


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(client, stream):
    def ask(*messages):
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        asked = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
        return created(client.chat.completions, "get_final_completion", stream, **asked).choices[0]

    [call] = (first := ask(QUESTION)).message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    last = ask(QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop") and "17" in last.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_responses(client, stream):
    def ask(*items):
        tools = [{"type": "function", "parameters": CITY} | WEATHER]
        asked = {"input": items, "tools": tools, "temperature": 0, "max_output_tokens": 60}
        return created(client.responses, "get_final_response", stream, **asked)

    [call] = ask(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    last = ask(QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT})
    assert last.status == "completed" and "17" in last.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_messages(claude, stream):
    def ask(*messages):
        asked = {"messages": messages, "tools": [WEATHER | {"input_schema": CITY}], "max_tokens": 60}
        return created(claude.messages, "get_final_message", stream, extra_body={"temperature": 0}, **asked)

    [call] = (first := ask(QUESTION)).content
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    last = ask(QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn") and "17" in last.content[0].text
