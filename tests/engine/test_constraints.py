"""Replies held to a schema, a regex or a grammar, checked by `jsonschema` and `re`."""

import json
import re
from itertools import count

import jsonschema
import pytest

import quantui
from benchmarks.schemas import SCHEMAS
from quantui.core.errors import QuantUIError
from quantui.engine.constraint import MAX_CHARACTERS, Constraint
from quantui.engine.request import request_of
from tests.engine.scripted import VOCAB, Scripted, sentencepiece_tokenizer
from tests.tiny_models import CHAT_TEMPLATE

PERSON = {
    "type": "object",
    "properties": {"favourite_colour": {"type": "string", "maxLength": 8}, "years_of_age": {"enum": [7, 70]}},
    "required": ["favourite_colour", "years_of_age"],
}


def chain_of_references(length):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.fixture(scope="module")
def model(tiny_quantized):
    return quantui.load(tiny_quantized(), threads=1)


@pytest.fixture(scope="module")
def scripted(tiny_model):
    return Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_babbling_model_writes_only_what_a_schema_allows(scripted, name):
    scripted.decoder.bias[scripted.tokenizer.encode('"]},')] = 2  # So that its strings and lists end.
    for seed in range(4):
        reply = scripted.says(None, json_schema=SCHEMAS[name], temperature=1, seed=seed)
        assert reply.finish_reason == "stop"
        jsonschema.validate(
            json.loads(reply.text), SCHEMAS[name], format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )


def test_a_model_that_loves_blanks_cannot_write_them_for_ever(scripted):
    assert json.loads(scripted.says("{" + " \n" * 400, json_schema=PERSON, max_tokens=700).text)["years_of_age"]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"^\d{3}-[a-zé/]{2,5}$"}, r"[0-9]{3}-[a-zé/]{2,5}"),
        ({"regex": " <think>a\n"}, " <think>a\n"),
        ({"grammar": '\ufeffroot ::= item ("," item){2}\r\nitem ::= [ab] | "ü" # GBNF\r\n'}, "([abü],){2}[abü]"),
        ({"grammar": 'start: "(" start ")" | "x" | "y"'}, r"\(*[xy]\)*"),
    ],
)
def test_regexes_and_both_kinds_of_grammar(model, settings, pattern):
    replies = [model.chat("Go", temperature=1, seed=seed, **settings) for seed in range(5)]
    assert all(re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop" for reply in replies)


def test_a_reply_is_the_same_in_a_batch_and_with_guesses(model, tiny_quantized, cheap_guesses):
    prompts, settings = [f"Person {number}" for number in range(5)], {"json_schema": PERSON, "seed": 3}
    plain = quantui.load(tiny_quantized(), threads=1, speculation=False)
    drafting = quantui.load(tiny_quantized(), threads=1, draft=tiny_quantized(bits=8))
    expected = [plain.chat(prompt, **settings) for prompt in prompts]
    for guessing in (model, drafting):
        replies = guessing.chat_many(prompts, **settings)
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
        assert sum(reply.accepted_tokens for reply in replies) > 20
    for reply in expected:
        jsonschema.validate(json.loads(reply.text), PERSON)


def test_each_request_of_a_batch_keeps_its_own_constraint(model):
    asked = [{"regex": "a{3}"}, {"max_tokens": 4}, {"regex": "[0-9]{9}"}]
    replies = dict(model.replies([request_of("Go", temperature=0, **settings) for settings in asked]))
    assert (replies[0].text, replies[1].tokens) == ("aaa", model.chat("Go", temperature=0, max_tokens=4).tokens)
    assert re.fullmatch("[0-9]{9}", replies[2].text)


def test_a_reply_that_is_cut_short_says_so(model):
    assert model.chat("Go", json_schema=PERSON, max_tokens=5).finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (PERSON | {"additionalProperties": True}, '{"favourite_colour":"","years_of_age":7,"a":1}'),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '{"a":1,"b":2}'),
        ({"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}, "required": ["b"]}]}, '{"a":1,"b":2}'),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"a":1,"b":2}'),
        ({"properties": {"format": {"type": "string", "format": "colour"}}}, '{"format":"red"}'),
        ({"type": "object"}, '{"any":["thing"]}'),
        ({"$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": {"properties": {"a": {}}}}}, '{"a":1,"b":2}'),
        ({"required": ["b"], "anyOf": [{"properties": {"a": {}}}]}, '{"a":1,"b":2}'),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"uniqueItems": False}}, '{"a":[]}'),
    ],
)
def test_objects_that_may_have_other_keys_can_have_them(scripted, schema, allowed):
    assert scripted.says(allowed, json_schema=schema).text == allowed


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        ({"type": "string"}, r'"caf\u00e9 \ud83d\ude00"'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12"),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, "-1.5"),
    ],
)
def test_a_valid_value_is_left_as_the_model_wants_it(scripted, schema, allowed):
    assert scripted.says(allowed, json_schema=schema).text == allowed


def test_a_date_is_one_that_the_calendar_has(scripted):
    for day in ("2024-02-29", "2000-02-29", "2023-02-28", "0001-12-31", "2023-02-29", "1900-02-29", "0000-01-01"):
        schema = {"type": "string", "format": "date"}
        written = json.loads(scripted.says(f'"{day}"', json_schema=schema).text)
        assert jsonschema.FormatChecker().conforms(written, "date")
        assert (written == day) == jsonschema.FormatChecker().conforms(day, "date")


@pytest.mark.parametrize("name", ["<|im_end|>", "<think>", "<h1>"])
def test_a_form_may_hold_the_name_of_a_token(tiny_model, name):
    scripted = Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE, also=("<think>", "<h1>"))
    assert json.loads(scripted.says(None, json_schema={"const": f"a{name}b"}).text) == f"a{name}b"


def test_html_that_has_tokens_of_its_own_can_be_written_with_them(tiny_model):
    scripted = Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE, also=["<b>"], tokenizer=sentencepiece_tokenizer())
    script = scripted.tokenizer.convert_tokens_to_ids(["<0x22>", "<b>", "<0x22>"])
    assert scripted.says(script, json_schema={"type": "string"}).text == '"<b>"'


def test_a_grammar_that_keeps_other_replies_waiting_is_given_up(scripted, monkeypatch):
    monkeypatch.setattr("quantui.engine.parsing.guide.thread_time", count(step=0.5).__next__)
    with pytest.raises(QuantUIError, match="too slow"):
        scripted.says(None, regex="[a-z]{20}")


def test_an_answer_may_end_in_the_replacement_character(scripted):
    assert scripted.says("a\ufffd", regex="..").text == "a\ufffd"


@pytest.mark.slow
def test_a_grammar_that_takes_long_to_compile_is_refused():
    with pytest.raises(QuantUIError, match="seconds to compile"):
        Constraint.json_schema({"patternProperties": {f"^{number}x": {} for number in range(9000)}})


def test_an_object_otherwise_has_only_the_keys_that_it_names(scripted):
    reply = scripted.says('{"favourite_colour":"","years_of_age":7,"a":1}', json_schema=PERSON)
    assert json.loads(reply.text) == {"favourite_colour": "", "years_of_age": 7}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "https://example.com/a.json"}}, "does not fetch"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": "object"}, "Give an object"),
        ({"json_schema": {"enum": [{1}]}}, "cannot be written as JSON"),
        ({"json_schema": {"description": "a" * MAX_CHARACTERS}}, "over 200,000 characters"),
        ({"json_schema": {"minProperties": 2}}, "repeating a key"),
        ({"json_schema": {"enum": [2**53 + 1]}}, "would be rounded"),
        ({"json_schema": {"oneOf": [PERSON, {"type": "object", "properties": {"a": {}}}]}}, "oneOf"),
        ({"json_schema": chain_of_references(5000)}, "lead one to the next"),
        ({"grammar": "start: a0\n" + "".join(f'a{n}: a{n + 1} "a"\n' for n in range(9000)) + 'a9000: "b"'}, "lead one"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": ""}, "not empty"),
        ({"regex": "\ud800"}, "not text"),
        ({"grammar": 'root ::= "a" missing'}, "missing"),
        ({"grammar": 'start: "a" )'}, "expecting"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "not to two"),
    ],
)
def test_a_bad_constraint_is_refused_with_no_model(settings, words):
    with pytest.raises(QuantUIError, match=words):
        request_of("Go", **settings)


def test_choices_are_text_whatever_they_hold(scripted):
    answers = ['"a" | b', "😀\\\n\x7f"]
    for answer in answers:
        assert scripted.says(answer, grammar=Constraint.choice(answers).lark).text == answer
