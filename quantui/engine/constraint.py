"""What a reply's answer is held to, as a grammar for llguidance. Free of torch, so that front ends refuse early."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from llguidance import regex_to_lark

from quantui.core.errors import QuantUIError
from quantui.engine.grammar_check import tried
from quantui.engine.json_schemas import require_exact, restated, within

MAX_CHARACTERS = 200_000
"""Of a schema as JSON, a regex or a grammar."""
# A space or an indented line. A model that is refused the value that it wants writes as many blanks as it may.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}
# Refused the rest of an escape such as \u00e9, a model would have to write a control character.
_ESCAPES = {"json_allow_general_unicode_escapes": True}


@dataclass(frozen=True)
class Constraint:
    """Each way to make one checks what it is given."""

    lark: str

    @classmethod
    def json_schema(cls, schema: object) -> Self:
        rule = json_rule(schema)
        require_exact(schema)
        if any("oneOf" in each for each in within(schema)):  # Its choices may overlap only until they are closed.
            cls._checked("JSON schema", f"start: {json_rule(schema, closes=False)}")
        return cls._checked("JSON schema", f"start: {rule}")

    @classmethod
    def regex(cls, pattern: object) -> Self:
        return cls._checked("regex", f"start: /{regex_to_lark(_text('regex', pattern), 'dw')}/")

    @classmethod
    def grammar(cls, source: object) -> Self:
        """In llama.cpp's GBNF, or in Lark."""
        text = _text("grammar", source).removeprefix("\ufeff").replace("\r\n", "\n")
        return cls._checked("grammar", text, may_be_gbnf=True)

    @classmethod
    def choice(cls, answers: object) -> Self:
        if not (isinstance(answers, list | tuple) and answers and all(isinstance(each, str) for each in answers)):
            raise QuantUIError(f"The choices cannot be {answers!r:.80}. Give a list of one or more strings.")
        return cls._checked("list of choices", "start: " + _text("list of choices", " | ".join(map(quoted, answers))))

    @classmethod
    def _checked(cls, kind: str, source: str, may_be_gbnf: bool = False) -> Self:
        lark, failure = tried(source, may_be_gbnf)
        if failure:
            raise QuantUIError(f"The {kind} cannot be enforced: {failure}. Correct that part, or leave it out.")
        return cls(lark)


def constraint_of(json_schema: object = None, regex: object = None, grammar: object = None) -> Constraint | None:
    given = {Constraint.json_schema: json_schema, Constraint.regex: regex, Constraint.grammar: grammar}
    made = [make(source) for make, source in given.items() if source is not None]
    if len(made) > 1:
        raise QuantUIError("A reply can be held to a JSON schema, a regex or a grammar, but not to two. Give one.")
    return made[0] if made else None


def json_rule(schema: object, options: Mapping[str, Any] = _JSON_OPTIONS, closes: bool = True) -> str:
    """The body of a Lark rule for the values that a schema allows."""
    if not isinstance(schema := {} if schema is True else schema, Mapping):
        raise QuantUIError(f'A JSON schema cannot be {schema!r:.80}. Give an object, such as {{"type": "object"}}.')
    try:
        whole = restated(schema, closes) | {"x-guidance": {**_ESCAPES, **options}}
        text = json.dumps(whole, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise QuantUIError(f"The JSON schema cannot be written as JSON ({error}). Give only JSON's values.") from error
    return f"%json {_text('JSON schema', text)}"


def quoted(text: str) -> str:
    """As a Lark literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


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
