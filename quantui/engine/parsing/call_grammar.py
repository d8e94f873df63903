"""A family's tool calls as a Lark grammar for llguidance.

Its lexer takes the longest match and never goes back, so fixed text that may run into a choice is one literal.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.constraint import json_rule, quoted
from quantui.engine.errors import RequestError
from quantui.engine.grammar_check import tried
from quantui.engine.json_schemas import changed
from quantui.engine.parsing.call_format import ID, ID_PATTERN, KEY_PATTERN, CallFormat, Keyed
from quantui.engine.parsing.marks import MARK, Marks
from quantui.engine.parsing.schemas import Schema, standalone, variants
from quantui.engine.tools import ToolUse

_MOST_CHARACTERS = 2_000_000
_OF_ALL_ARGUMENTS = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties"}
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = _COMPACT | {"lenient": True, "coerce_one_of": True}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?|true|false|null|True|False|None/"
_PYTHON_STRING = r"""/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"""


def call_grammar(form: CallFormat, use: ToolUse, marks: Marks) -> str:
    """Arguments follow their schema if the tool is strict or a call is required, and else are only well formed."""
    lark, failure = tried(_Grammar(form, marks).of(use))
    if failure:
        raise RequestError(f"Calls cannot be held to these tools: {failure}. Simplify their parameters.", "tools")
    return lark


def literals(marks: Marks, *pieces: str) -> str:
    """A rule's body for any of them."""

    def part(text: str) -> str:
        if text in marks.tokens:
            return f"<[{marks.tokens[text]}]>"
        return f"/{ID_PATTERN}/" if text == ID else quoted(text)

    each = (
        " ".join(map(part, filter(None, re.split(f"({MARK}|{ID})", piece)))) or '""' for piece in dict.fromkeys(pieces)
    )
    return f"({' | '.join(each)})"


class _Grammar:
    def __init__(self, form: CallFormat, marks: Marks) -> None:
        self._format, self._marks, self._rules = form, marks, dict[tuple[str, str], str]()
        self._characters = 0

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
        held = parameters if strict else _enforceable(parameters) if required else None
        if held and keyed and (together := sorted(held.keys() & _OF_ALL_ARGUMENTS)):
            if strict:
                raise _not_strict(function["name"], f"its arguments as a whole to {together[0]}")
            held = held if held["properties"] else None
        if keyed and held and (strict or held["properties"] or not _takes_other_keys(held)):
            return f"{head} {self._keyed(keyed, held, strict, function['name'])}"
        if keyed:
            return f"{head} {self._any_keyed(keyed, parameters)}"
        if held and not (held["properties"] or _takes_other_keys(held)):  # Or a model would make up arguments.
            held = {"const": {}}
        return f"{head} {self._json(held, strict) if held else self._json({'type': 'object'}, True)}"

    def _any_keyed(self, keyed: Keyed, parameters: Schema) -> str:
        none = self._text("", keyed.if_none)
        names = [self._text(*parameters["properties"])] if parameters["properties"] else []
        names += (
            [f"/{KEY_PATTERN}/"]
            if _takes_other_keys(parameters) or not (names or "additionalProperties" in parameters)
            else []
        )
        if not names:
            return none
        before = self._text(*filter(None, [keyed.before_value, keyed.before_string]))
        value = self._bare(keyed.after_value) if keyed.after_value else self._literal(keyed)
        argument = self._rule(f"({' | '.join(names)}) {before} {value}")
        return f"({self._text(keyed.first_key)} {argument} ({self._text(keyed.next_key)} {argument})* | {none})"

    def _keyed(self, keyed: Keyed, parameters: Schema, strict: bool, tool: str) -> str:
        """In the order in which the model was shown them."""
        listed = parameters["required"] if isinstance(parameters.get("required"), list) else []
        required = dict.fromkeys(map(str, listed))
        properties = {
            **{key: schema for key, schema in parameters["properties"].items() if schema is not False},
            **{
                key: parameters.get("additionalProperties", {})
                for key in required
                if key not in parameters["properties"]
            },
        }
        first, rest = self._text("", keyed.if_none), '""'
        for key in reversed(sorted(properties) if keyed.sorted else properties):
            choices = variants(properties[key], parameters)
            if strict and (keyed.after_value or keyed.quote) and any(map(_needs_json_string, choices)):
                raise _not_strict(tool, f"its argument {key:.80} to a pattern or a format")
            value = self._rule(" | ".join(self._values(keyed, properties[key], parameters, strict)))
            first, rest = (
                self._rule(f"{self._text(before + key)} {value} {rest}" + ("" if key in required else f" | {skip}"))
                for before, skip in [(keyed.first_key, first), (keyed.next_key, rest)]
            )
        return first

    def _values(self, keyed: Keyed, schema: object, root: Schema, strict: bool) -> Iterator[str]:
        choices = variants(schema, root)
        strings = [each for each in choices if each.get("type") == "string" and (keyed.after_value or keyed.quote)]
        yield from (self._string(keyed, each) for each in strings)
        others = [each for each in choices if each not in strings] if strings else [schema]
        values = [self._json(standalone(each, root), strict) for each in others]
        if any(each.get("type") == "boolean" and "enum" not in each for each in choices):
            values += ['"True"', '"False"']  # As templates write them.
        yield from (f"{self._text(keyed.before_value)} {value} {self._text(keyed.after_value)}" for value in values)

    def _string(self, keyed: Keyed, schema: Schema) -> str:
        end = keyed.after_value or keyed.quote
        before = self._text(keyed.before_string or keyed.before_value + keyed.quote)
        if "enum" in schema:
            return f"{before} {self._text(*(each + end for each in schema['enum'] if isinstance(each, str)))}"
        shortest, longest = (schema.get(key) for key in ("minLength", "maxLength"))
        lengths = (str(int(each)) if isinstance(each, int | float) else "" for each in (shortest, longest))
        return f"{before} {self._bare(end, *lengths)}"

    def _bare(self, end: str, shortest: str = "", longest: str = "") -> str:
        """Any text, and then `end`."""
        text, *rest = re.split(f"({MARK})", end)
        body = f"/(?s:.){{{shortest or 0},{longest}}}/ {quoted(text) if text else ''}"
        if rest:
            return f"{self._rule(body, kind='TEXT')} {self._text(''.join(rest))}"
        if shortest:  # Or an end that came too soon would count as text here, and as the end in the parser.
            body = self._rule(f"({body}) & ~(/(?s:.*)/ {quoted(text)} /(?s:.+)/)", kind="TEXT")
        return self._rule(body, "[lazy]")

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
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:  # Each argument repeats the definitions that it refers to.
            raise RequestError("These tools make too long a grammar. Simplify their parameters.", "tools")
        return self._rules.setdefault((options, body), f"{kind}{len(self._rules)}")


def _enforceable(parameters: Schema) -> Schema | None:
    """As they are, or else without their patterns, which may look ahead as zod's do."""
    without = changed(parameters, lambda each: {key: value for key, value in each.items() if key != "pattern"})
    for each in (parameters, without):
        with suppress(QuantUIError):
            if not tried(f"start: {json_rule(each, _LENIENT)}").failure:
                return each
    return None


def _takes_other_keys(parameters: Schema) -> bool:
    """Than its properties, by its own word."""
    beyond = any(parameters.get(key) for key in ("patternProperties", *_OF_ALL_ARGUMENTS))
    unnamed = bool(parameters.get("required")) and not parameters["properties"]
    return beyond or unnamed or parameters.get("additionalProperties", False) is not False


def _needs_json_string(schema: Schema) -> bool:
    bare = schema.get("type") == "string" and "enum" not in schema
    return bare and bool(schema.keys() & {"pattern", "format", "allOf"})


def _not_strict(tool: str, what: str) -> RequestError:
    message = f"{tool} is strict, and this model's format cannot hold {what}. Leave that out, or turn strict off."
    return RequestError(message, "tools")
