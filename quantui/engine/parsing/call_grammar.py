"""A family's tool calls as a Lark grammar for llguidance.

Its lexer takes the longest match and never goes back, so fixed text that may run into a choice is one literal.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from quantui.engine.constraint import failure_of, json_rule
from quantui.engine.errors import RequestError
from quantui.engine.parsing.call_format import ID, ID_PATTERN, KEY_PATTERN, CallFormat, Keyed
from quantui.engine.parsing.marks import MARK, Marks
from quantui.engine.parsing.schemas import Schema, variants
from quantui.engine.tools import ToolUse

_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = _COMPACT | {"lenient": True, "coerce_one_of": True}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?|true|false|null|True|False|None/"
_PYTHON_STRING = r"""/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"""


def call_grammar(form: CallFormat, use: ToolUse, marks: Marks) -> str:
    """Arguments follow their schema if the tool is strict or a call is required, and else are only well formed."""
    return _Grammar(form, marks).of(use)


def literals(marks: Marks, *pieces: str) -> str:
    """A rule's body for any of them."""

    def part(text: str) -> str:
        if text in marks.tokens:
            return f"<[{marks.tokens[text]}]>"
        return f"/{ID_PATTERN}/" if text == ID else json.dumps(text, ensure_ascii=False)

    each = (
        " ".join(map(part, filter(None, re.split(f"({MARK}|{ID})", piece)))) or '""' for piece in dict.fromkeys(pieces)
    )
    return f"({' | '.join(each)})"


class _Grammar:
    def __init__(self, form: CallFormat, marks: Marks) -> None:
        self._format, self._marks, self._rules = form, marks, dict[tuple[str, str], str]()

    def of(self, use: ToolUse) -> str:
        form = self._format
        call = self._rule(" | ".join(self._call(function, use.required) for function in use.functions.values()))
        more = f"({self._text(*form.betweens)} {call})*" if use.parallel and form.betweens else ""
        closing = self._text(*(form.closings if more else [form.closing]))
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {self._text(form.opening)} {call} {more} {closing}", *rules])

    def _call(self, function: Mapping[str, Any], required: bool) -> str:
        parameters, strict, keyed = function["parameters"], bool(function.get("strict")), self._format.keyed
        head = self._text(function["name"] + self._format.after_name)
        if not (strict or (required and not failure_of(f"start: {json_rule(parameters, _LENIENT)}"))):
            return f"{head} {self._any_keyed(keyed, parameters) if keyed else self._json({'type': 'object'}, True)}"
        if keyed:
            return f"{head} {self._keyed(keyed, parameters, strict, function['name'])}"
        # Or a model would make up arguments for a tool that has none.
        takes_none = not any(value for key, value in parameters.items() if key not in ("type", "title", "description"))
        return f"{head} {self._json({'const': {}} if takes_none else parameters, strict)}"

    def _any_keyed(self, keyed: Keyed, parameters: Schema) -> str:
        none = self._text("", keyed.if_none)
        names = [self._text(*parameters["properties"])] if parameters["properties"] else []
        names += [f"/{KEY_PATTERN}/"] if parameters.get("additionalProperties", not names) else []
        if not names:
            return none
        before = self._text(*filter(None, [keyed.before_value, keyed.before_string]))
        value = self._bare(keyed.after_value) if keyed.after_value else self._literal(keyed)
        argument = self._rule(f"({' | '.join(names)}) {before} {value}")
        return f"({self._text(keyed.first_key)} {argument} ({self._text(keyed.next_key)} {argument})* | {none})"

    def _keyed(self, keyed: Keyed, parameters: Schema, strict: bool, tool: str) -> str:
        """In the order in which the model was shown them."""
        required = parameters["required"] if isinstance(parameters.get("required"), list) else []
        properties = {
            **parameters["properties"],
            **{key: {} for key in required if key not in parameters["properties"]},
        }
        first, rest = self._text("", keyed.if_none), '""'
        for key in reversed(sorted(properties) if keyed.sorted else properties):
            choices = variants(properties[key], parameters)
            if strict and (keyed.after_value or keyed.quote) and any(map(_needs_json_string, choices)):
                message = (
                    f"{tool} is strict, and this model's format cannot hold its argument {key:.80} to a pattern or a "
                    "format. Leave that out, or turn strict off."
                )
                raise RequestError(message, "tools")
            value = self._rule(" | ".join(self._value(keyed, each, parameters, strict) for each in choices))
            first, rest = (
                self._rule(f"{self._text(before + key)} {value} {rest}" + ("" if key in required else f" | {skip}"))
                for before, skip in [(keyed.first_key, first), (keyed.next_key, rest)]
            )
        return first

    def _value(self, keyed: Keyed, schema: Schema, root: Schema, strict: bool) -> str:
        if schema.get("type") != "string" or not (end := keyed.after_value or keyed.quote):
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            value = self._json({**schema, **definitions}, strict)
            if schema.get("type") == "boolean" and "enum" not in schema:  # As templates write them.
                value = f'({value} | "True" | "False")'
            return f"{self._text(keyed.before_value)} {value} {self._text(keyed.after_value)}"
        before = self._text(keyed.before_string or keyed.before_value + keyed.quote)
        if "enum" in schema:
            return f"{before} {self._text(*(each + end for each in schema['enum'] if isinstance(each, str)))}"
        return f"{before} {self._bare(end, schema.get('minLength', 0), schema.get('maxLength', ''))}"

    def _bare(self, end: str, shortest: object = 0, longest: object = "") -> str:
        """Any text, and then `end`."""
        text, *rest = re.split(f"({MARK})", end)
        body = f"/(?s:.){{{shortest},{longest}}}/ {json.dumps(text, ensure_ascii=False) if text else ''}"
        if not rest:
            return self._rule(body, "[lazy]")
        return f"{self._rule(body, kind='TEXT')} {self._text(''.join(rest))}"

    def _literal(self, keyed: Keyed) -> str:
        string = f"{self._text(keyed.quote)} {self._bare(keyed.quote)}" if keyed.quote else _PYTHON_STRING
        entry = f"({string} | /{KEY_PATTERN}/) /: ?/ literal" if keyed.quote else f"{string} /: ?/ literal"
        body = f'{_NUMBER} | {string} | "[" (literal (/, ?/ literal)*)? "]" | "{{" ({entry} (/, ?/ {entry})*)? "}}"'
        return self._rules.setdefault(("", body), "literal")

    def _json(self, schema: Schema, strict: bool) -> str:
        return self._rule(json_rule(schema, _COMPACT if strict else _LENIENT))

    def _text(self, *pieces: str) -> str:
        return literals(self._marks, *pieces)

    def _rule(self, body: str, options: str = "", kind: str = "rule") -> str:
        return self._rules.setdefault((options, body), f"{kind}{len(self._rules)}")


def _needs_json_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and "enum" not in schema and bool(schema.keys() & {"pattern", "format"})
