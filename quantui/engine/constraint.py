"""What a reply's answer is held to, as a grammar for llguidance. Free of torch, so that front ends refuse early."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from quantui.core.errors import QuantUIError

MAX_CHARACTERS = 200_000
"""Of a schema as JSON, a regex or a grammar."""
LIMITS = LLParserLimits(verbose_errors=False)
# A space or an indented line. A model that is refused the value that it wants writes as many blanks as it may.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ALLOW_MORE_KEYS = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "anyOf",
    "oneOf",
    "$ref",
    "const",
    "enum",
}


@dataclass(frozen=True)
class Constraint:
    """Each way to make one checks what it is given."""

    lark: str

    @classmethod
    def json_schema(cls, schema: object) -> Self:
        return cls._checked("JSON schema", f"start: {json_rule(schema)}")

    @classmethod
    def regex(cls, pattern: object) -> Self:
        return cls._checked("regex", f"start: /{regex_to_lark(_text('regex', pattern), 'dw')}/")

    @classmethod
    def grammar(cls, source: object) -> Self:
        """In llama.cpp's GBNF, or in Lark."""
        text = _text("grammar", source).removeprefix("\ufeff").replace("\r\n", "\n")
        try:
            lark = any_to_lark(text)
        except Exception as error:  # Its parser raises the bare class.
            raise QuantUIError(f"The grammar cannot be read ({error!s:.300}). Write it in GBNF or Lark.") from error
        return cls._checked("grammar", lark)

    @classmethod
    def choice(cls, answers: object) -> Self:
        if not (isinstance(answers, list | tuple) and answers and all(isinstance(each, str) for each in answers)):
            raise QuantUIError(f"The choices cannot be {answers!r:.80}. Give a list of one or more strings.")
        return cls._checked("list of choices", "start: " + _text("list of choices", alternatives(answers)))

    @classmethod
    def _checked(cls, kind: str, lark: str) -> Self:
        if failure := failure_of(lark):
            raise QuantUIError(f"The {kind} cannot be enforced: {failure}. Correct that part, or leave it out.")
        return cls(lark)


def constraint_of(json_schema: object = None, regex: object = None, grammar: object = None) -> Constraint | None:
    given = {Constraint.json_schema: json_schema, Constraint.regex: regex, Constraint.grammar: grammar}
    made = [make(source) for make, source in given.items() if source is not None]
    if len(made) > 1:
        raise QuantUIError("A reply can be held to a JSON schema, a regex or a grammar, but not to two. Give one.")
    return made[0] if made else None


def json_rule(schema: object, options: Mapping[str, Any] = _JSON_OPTIONS) -> str:
    """The body of a Lark rule for the values that a schema allows."""
    if not isinstance(schema := {} if schema is True else schema, Mapping):
        raise QuantUIError(f'A JSON schema cannot be {schema!r:.80}. Give an object, such as {{"type": "object"}}.')
    try:
        text = json.dumps(
            {**_tightened(schema, '"allOf"' not in json.dumps(schema)), "x-guidance": options}, allow_nan=False
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise QuantUIError(f"The JSON schema cannot be written as JSON ({error}). Give only JSON's values.") from error
    return f"%json {_text('JSON schema', text)}"


def _tightened(schema: Any, closes: bool) -> Any:
    """An object gets only the keys that it names, since a model would add more for ever. That is still valid.

    A `format` that llguidance lacks is dropped, as by any validator.
    """
    if isinstance(schema, list):
        return [_tightened(each, closes) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    schema = {key: value for key, value in schema.items() if key != "format" or value in _FORMATS}
    named, required = schema.get("properties"), schema.get("required", [])
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            # Beside properties, alternatives may each name only some of the object's keys.
            schema[key] = _tightened(value, closes and not (named and key.endswith("Of")))
        elif key in _NAME_SCHEMAS and isinstance(value, Mapping):
            schema[key] = {name: _tightened(each, closes) for name, each in value.items()}
    complete = isinstance(named, Mapping) and isinstance(required, list) and all(key in [*named] for key in required)
    if closes and named and complete and not schema.keys() & _ALLOW_MORE_KEYS:
        schema["additionalProperties"] = False
    return schema


def alternatives(texts: Sequence[str]) -> str:
    return " | ".join(map(partial(json.dumps, ensure_ascii=False), texts))


def failure_of(lark: str) -> str:
    """Why a grammar cannot be enforced, or an empty string."""
    message = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), limits=LIMITS)
    return brief(message)


def brief(message: str) -> str:
    """llguidance's messages give places in the grammar that we made, and quote it."""
    said = " ".join(line for line in map(str.strip, message.splitlines()) if not re.fullmatch(r"\d+ \|.*|[|^ ]*", line))
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", said).rstrip(".")[:300]


def _text(kind: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise QuantUIError(f"The {kind} cannot be {value!r:.80}. Give a string that is not empty.")
    if len(value) > MAX_CHARACTERS:
        raise QuantUIError(f"The {kind} is over {MAX_CHARACTERS:,} characters. Shorten it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise QuantUIError(f"The {kind} holds bytes that are not text. Give it as UTF-8.") from error
    return value
