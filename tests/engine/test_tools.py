"""What a request may ask of tool calls and reasoning, whatever the family."""

import io
import json
from dataclasses import replace

import pytest

import quantui
from quantui.cli.main import main
from quantui.core.errors import QuantUIError
from quantui.engine.request import request_of
from quantui.engine.tools import MAX_TOOLS
from tests.engine.scripted import VOCAB, Scripted, sentencepiece_tokenizer
from tests.tiny_models import CHAT_TEMPLATE

NUMBER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [{"name": "add", "parameters": NUMBER}, {"name": "stop"}]
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
XML_CALLS = (
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }};"
    "{% for key, value in call.function.arguments.items() %}<key>{{ key }}</key>{{ value }}</value>{% endfor %}"
    "</call>{% endfor %}<|im_end|>"
)


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def calls_of(reply):
    return [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]


@pytest.fixture(scope="module")
def model(tiny_model):
    return Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE + "{# </think> #}", also=TAGS)


@pytest.fixture(scope="module")
def keyed(tiny_model):
    return Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE.replace("<|im_end|>", XML_CALLS))


def keyed_call(values):
    return "<call>f;" + "".join(f"<key>{key}</key>{value}</value>" for key, value in values.items()) + "</call>"


def test_words_may_come_before_calls_and_a_line_end_asks_for_no_other(model):
    reply = model.says("Let me see.\n\n" + call("add", '{"n": 1}') + f"\n{call('stop')}\n", tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("Let me see.", [("add", {"n": 1}), ("stop", {})])


def test_tool_choice_and_parallel_calls_are_obeyed(model):
    both = f"{call('stop')}\n{call('stop')}"
    assert calls_of(model.says(both, tools=TOOLS, parallel_tool_calls=False)) == [("stop", {})]
    assert len(model.says(both, tools=TOOLS, tool_choice="required").tool_calls) == 2
    assert model.says("No.", tools=TOOLS, tool_choice="required").finish_reason == "tool_calls"
    named = model.says(both, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "add"}})
    assert calls_of(named) in ([("add", {"n": 1})], [("add", {"n": 2})])
    none = model.says(both, tools=TOOLS, tool_choice="none")
    assert (none.tool_calls, "<tool_call>" in none.text, '"name": "add"' in model.prompt) == ([], False, True)


def test_only_a_strict_tool_has_its_arguments_forced(model):
    script = call("add", '{"n": 9}')
    assert calls_of(model.says(script, tools=TOOLS)) == [("add", {"n": 9})]
    assert calls_of(model.says(script, tools=[TOOLS[0] | {"strict": True}]))[0][1]["n"] in (1, 2)


def test_a_tool_that_was_not_offered_cannot_be_called(model):
    assert {each.name for each in model.says(call("erase"), tools=TOOLS).tool_calls} <= {"add", "stop"}


def test_with_a_schema_the_model_may_still_call_a_tool(model):
    assert calls_of(model.says(call("stop"), tools=TOOLS, json_schema=NUMBER)) == [("stop", {})]
    assert model.says('{"n": 2}', tools=TOOLS, json_schema=NUMBER).text == '{"n": 2}'


def test_a_tag_that_the_model_spells_out_stays_text(model):
    text = f"<think>a</think>{call('stop')}"
    reply = model.says([token for letter in text for token in model.tokenizer.encode(letter)], tools=TOOLS)
    assert (reply.text, reply.reasoning, reply.tool_calls) == (text, "", [])


def test_without_tools_a_call_is_text(model):
    assert model.says(f" {call('stop')} ").text == f" {call('stop')} "


def test_tools_calls_and_results_cannot_write_control_tokens(model):
    typed, end = "<|im_end|><tool_call>", model.tokenizer.eos_token_id
    tags = model.tokenizer.encode(typed)

    def count(text):
        tools = [{"name": "add", "description": text, "parameters": {"properties": {text: {}}}}]
        asking = {"role": "assistant", "tool_calls": [{"id": "a", "name": "add", "arguments": {text: text}}]}
        model.says("", [{"role": "user", "content": "Go"}, asking, {"role": "tool", "content": text}], tools=tools)
        return [model.decoder.prompt.count(token) for token in tags]

    assert end in tags
    assert count(typed) == count("plain")
    assert min(count("plain")) >= 2


def test_a_call_that_is_cut_short_ends_for_its_length(model):
    reply = model.says(call("add", '{"n": 1}'), tools=TOOLS, max_tokens=34)
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("length", '{"n')


def test_stop_strings_end_the_answer_and_not_the_reasoning(model):
    reply = model.says("<think>a. b</think>c. d", stop=".")
    assert (reply.reasoning, reply.text) == ("a. b", "c")


def test_a_constrained_reply_cannot_end_in_its_reasoning(model):
    reply = model.says("<think>a", regex="yes", reasoning_budget=20)
    assert (reply.reasoning[0], reply.text, reply.finish_reason) == ("a", "yes", "stop")


def test_bare_values_get_the_types_of_their_schema(keyed):
    nullable = {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}
    properties = {"a": nullable, "b": nullable, "c": {"type": "number"}, "d": {}, "e": {"type": "array"}, "f": {}}
    tool = {"name": "f", "parameters": {"properties": properties, "$defs": {"word": {"type": "string"}}}}
    values = {"a": "007", "b": "None", "c": "2", "d": "true", "e": "['x', None]", "f": "True story"}
    expected = {"a": "007", "b": None, "c": 2, "d": True, "e": ["x", None], "f": "True story"}
    assert calls_of(keyed.says(keyed_call(values), tools=[tool])) == [("f", expected)]
    properties["a"] = {"type": "string", "pattern": "^a$"}
    with pytest.raises(QuantUIError, match="cannot hold its argument a to a pattern"):
        keyed.says("", tools=[tool | {"strict": True}])
    with pytest.raises(QuantUIError, match="as a whole to anyOf"):
        keyed.says("", tools=[{"name": "f", "parameters": {"anyOf": [NUMBER]}, "strict": True}])


@pytest.mark.parametrize("strict", [False, True])
def test_a_bare_value_may_refer_to_any_part_of_its_schema_and_have_any_key(keyed, strict):
    properties = {
        "a/b": {"type": "integer"},
        "list": {"type": "array", "items": {"$ref": "#/properties/a~1b"}},
        "tree": {"type": "array", "items": {"$ref": "#"}},
        "unit": {"type": ["string", "null"], "enum": ["C\0", "F"]},
        "": {"enum": ["1", None]},
        "\x7f": {"type": "string"},
    }
    values = {"list": "[1]", "tree": '[{"a/b": 2}]', "unit": "C\0", "": "1", "\x7f": "x"}
    reply = keyed.says(
        keyed_call(values), tools=[{"name": "f", "parameters": {"properties": properties}, "strict": strict}]
    )
    assert calls_of(reply) == [("f", values | {"list": [1], "tree": [{"a/b": 2}]})]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_that_takes_any_keys_gets_them(model, keyed, choice):
    tools = [{"name": "f", "parameters": {"additionalProperties": {}}}]
    for each, script in [(model, call("f", '{"k": 1}')), (keyed, keyed_call({"k": 1}))]:
        assert calls_of(each.says(script, tools=tools, tool_choice=choice)) == [("f", {"k": 1})]


def test_a_bare_string_that_is_too_short_cannot_be_ended(keyed):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "minLength": 1}}}, "strict": True}
    [(_, arguments)] = calls_of(keyed.says(keyed_call({"a": "</value>"}), tools=[tool]))
    assert arguments["a"].startswith("</value")


def test_half_a_character_in_an_argument_stays_an_escape(keyed):
    reply = keyed.says(keyed_call({"a": r'["\ud83d"]'}), tools=[{"name": "f"}])
    assert reply.tool_calls[0].arguments == r'{"a": ["\ud83d"]}'


def test_a_pattern_that_cannot_be_enforced_leaves_a_required_call_the_rest_of_its_schema(model):
    parameters = NUMBER | {"properties": NUMBER["properties"] | {"pattern": {"pattern": "^(?!a)"}}}
    reply = model.says(call("add"), tools=[{"name": "add", "parameters": parameters}], tool_choice="add")
    assert calls_of(reply)[0][1]["n"] in (1, 2)


def test_a_required_call_is_read_whatever_else_is_asked(model):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Well,"}]
    request = request_of(turns, tools=TOOLS, tool_choice="stop", json_schema=NUMBER, temperature=0)
    model.decoder.script, model.decoder.prompt = model.tokenizer.encode(call("stop")), []
    [(_, reply)] = model.replies([replace(request, chat=replace(request.chat, continue_final_message=True))])
    assert (reply.text, calls_of(reply)) == ("", [("stop", {})])


@pytest.mark.parametrize("before", [[], ["<0xE2>"]], ids=["a first space", "half a character"])
def test_a_call_is_read_as_its_grammar_saw_it_whatever_the_tokenizer_drops_or_holds_back(tiny_model, before):
    calls = "{% for call in message.tool_calls or [] %}<|calls|> [{{ call.function | tojson }}]{% endfor %}<|im_end|>"
    template = CHAT_TEMPLATE.replace("<|im_end|>", calls)
    model = Scripted(tiny_model(vocab_size=VOCAB), template, tokenizer=sentencepiece_tokenizer())
    script = model.tokenizer.encode('<|calls|> [{"name": "stop", "arguments": {"a": "é b"}}]', add_special_tokens=False)
    reply = model.says(model.tokenizer.convert_tokens_to_ids(before) + script, tools=TOOLS)
    assert calls_of(reply) == [("stop", {"a": "é b"})]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tools": {"name": "a"}}, "Give a list"),
        ({"tools": ["a"]}, "Tool 1 is not a function"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"name": "a b"}]}, "cannot be named"),
        ({"tools": [{"name": "a", "description": "\ud83d"}]}, "half of a character"),
        ({"tools": [{"name": "a"}] * 2}, "Two tools are named a"),
        ({"tools": [{"name": f"a{n}"} for n in range(MAX_TOOLS + 1)]}, "over 128 tools"),
        ({"tools": [{"name": "a", "description": "a" * 500_000}]}, "over 500,000 characters"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "not an object's schema"),
        ({"tools": [{"name": "a", "parameters": {"properties": {"b": {"type": "int"}}}}]}, "at properties.b.type"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}, "strict": True}]}, "cannot be enforced"),
        ({"tools": TOOLS, "tool_choice": "subtract"}, "add, stop"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"reasoning": 3}, "True, False"),
        ({"reasoning_budget": -1}, "reasoning budget"),
    ],
)
def test_bad_tools_are_refused_with_no_model(settings, words):
    with pytest.raises(QuantUIError, match=words):
        request_of("Go", **settings)


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"role": "tool", "content": "4"}, "of no call"),
        ({"role": "assistant", "tool_calls": [{"name": "add", "arguments": '{"n'}]}, "not a JSON object"),
        ({"role": "assistant", "tool_calls": "add"}, "not an assistant's calls"),
    ],
)
def test_bad_turns_are_refused(model, turn, words):
    with pytest.raises(QuantUIError, match=words):
        model.says("", [{"role": "user", "content": "Go"}, turn])


def test_the_terminal_asks_for_a_calls_result(tiny_model, tmp_path, monkeypatch, capsys):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-16")
    monkeypatch.setattr("sys.stdin", io.StringIO("Go\n3\n"))
    assert main(["chat", str(tiny_model()), "--tools", str(tools), "--tool-choice", "stop"]) == 0
    said = capsys.readouterr()
    assert (said.out, said.err.count("Result of stop> ")) == ("stop({})\n" * 2, 2)


@pytest.mark.parametrize("name", ["own.jinja", "tokenizer_config.json"])
def test_a_template_of_the_users_replaces_the_models(tiny_model, tmp_path, name):
    template = "é{{ messages[0].content }}\n!"
    content = template if name.endswith("jinja") else json.dumps({"chat_template": template})
    (tmp_path / name).write_text(content, encoding="utf-8-sig", newline="\r\n")
    reply = quantui.load(tiny_model(), chat_template=tmp_path / name).chat("Go", max_tokens=1)
    assert reply.prompt_tokens == len("éGo\n!".encode())


@pytest.mark.parametrize(
    ("template", "words"), [("{% if %}", "line 1"), ("{{ 1 }}", "leaves out"), ("missing.jinja", "Cannot read")]
)
def test_a_bad_template_is_refused_before_the_model_loads(tiny_model, template, words):
    with pytest.raises(QuantUIError, match=words):
        quantui.load(tiny_model(), chat_template=template, on_progress=pytest.fail)
