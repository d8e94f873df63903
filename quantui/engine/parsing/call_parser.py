"""Reads tool calls as they are written. The guide has held them to their grammar."""

import ast
import json
import re
import secrets
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from quantui.engine.parsing.call_format import KEY_PATTERN, CallFormat, Keyed, pattern_of
from quantui.engine.parsing.schemas import Schema, type_of, variants
from quantui.engine.reply import ToolCallDelta

_Found = TypeVar("_Found")
_Waiting = Generator[None, None, _Found]
"""Yields whenever it needs more text."""

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class CallParser:
    """Arguments come out as JSON, whatever the family's format."""

    def __init__(self, form: CallFormat, functions: Mapping[str, Mapping[str, Any]]) -> None:
        self._format, self._functions = form, functions
        self._quote = form.keyed.quote if form.keyed else ""
        self._text, self._number, self._deltas = "", -1, list[ToolCallDelta]()
        self._reading = self._calls()

    def add(self, text: str) -> list[ToolCallDelta]:
        self._text += text
        next(self._reading)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _calls(self) -> _Waiting[None]:
        form, before = self._format, pattern_of(self._format.opening)
        names = pattern_of(*self._functions)
        while True:
            name = (yield from self._take(rf"{before}({names})(?=[^\w.-]){pattern_of(form.after_name)}"))[1]
            self._number += 1
            self._deltas.append(ToolCallDelta(self._number, "", f"call_{secrets.token_hex(12)}", name))
            if form.keyed:
                yield from self._keyed(form.keyed, self._functions[name]["parameters"])
            else:
                yield from self._literal(self._write)
            before = pattern_of(*form.betweens)

    def _keyed(self, keyed: Keyed, parameters: Schema) -> _Waiting[None]:
        keys = f"{pattern_of(*parameters['properties'])}|{KEY_PATTERN}"
        before_value = pattern_of(*filter(None, [keyed.before_value, keyed.before_string]))
        end, before, written = pattern_of(self._format.closing, *self._format.betweens), keyed.first_key, "{"
        end = f"{pattern_of(keyed.if_none)}?(?={end})"
        while (found := (yield from self._take(f"{end}|{pattern_of(before)}({keys})({before_value})")))[1] is not None:
            self._write(f"{written}{_json(found[1])}: ")
            types = {each.get("type") for each in variants(parameters["properties"].get(found[1]), parameters)}
            pieces: list[str] = []
            if not keyed.after_value:
                yield from self._literal(pieces.append)
                self._write(self._as_json("".join(pieces), {None}))
            elif found[2] == keyed.before_string or (types == {"string"} and not keyed.before_string):
                self._write('"')
                yield from self._until(keyed.after_value, lambda text: self._write(_json(text)[1:-1]))
                self._write('"')
            else:
                yield from self._until(keyed.after_value, pieces.append)
                self._write(self._as_json("".join(pieces), types))
            before, written = keyed.next_key, ", "
        self._write("{}" if written == "{" else "}")

    def _until(self, end: str, write: Callable[[str], None]) -> _Waiting[None]:
        while end not in self._text:
            write(self._cut(max(0, len(self._text) - len(end) + 1)))
            yield
        write(self._cut(self._text.index(end)))
        self._cut(len(end))

    def _literal(self, write: Callable[[str], None]) -> _Waiting[None]:
        """One value, which ends with its last bracket, or else at the comma or bracket that follows it."""
        own, depth = self._quote, 0
        token = f"{re.escape(own)}|[^{re.escape(own[0])}]" if own else "."
        while depth or not (yield from self._take(r"(?=([,)\]}])|.)"))[1]:
            write(piece := (yield from self._take(token))[0])
            if piece == own:
                yield from self._until(own, write)
                write(own)
            elif piece in ("'", '"'):
                while (inside := (yield from self._take(rf"\\.|[^\\{piece}]+|{piece}"))[0]) != piece:
                    write(inside)
                write(piece)
            depth += (piece in ("[", "{")) - (piece in ("]", "}"))
            if not depth and piece in ("]", "}"):
                return

    def _as_json(self, text: str, types: set[Any]) -> str:
        """A value that reads as a number or the like is still a string if the schema allows only that reading."""
        quote = self._quote
        string = f"{re.escape(quote)}.*?{re.escape(quote)}|{_QUOTED}" if quote else _QUOTED

        def in_json(found: re.Match[str]) -> str:
            if (word := found[0]) in _CONSTANTS or found["key"]:
                return _json(word) if found["key"] else _CONSTANTS[word]
            return _json(word[len(quote) : -len(quote)] if quote and word.startswith(quote) else _unquoted(word))

        with suppress(ValueError, RecursionError):
            words = rf"{string}|(?<![\w.-])(?P<key>[\w.-]++(?=\s*:))|True|False|None"
            value = json.loads(re.sub(words, in_json, text, flags=re.DOTALL))
            kind = type_of(value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if "string" not in types or (fits and kind != "string"):
                return _json(value)
        return _json(text)

    def _take(self, pattern: str) -> _Waiting[re.Match[str]]:
        compiled = re.compile(pattern, re.DOTALL | re.ASCII)
        while not (found := compiled.match(self._text)):
            yield
        self._cut(found.end())
        return found

    def _cut(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _write(self, arguments: str) -> None:
        if self._deltas:
            self._deltas[-1] = self._deltas[-1]._replace(arguments=self._deltas[-1].arguments + arguments)
        elif arguments:
            self._deltas.append(ToolCallDelta(self._number, arguments))


def _unquoted(literal: str) -> str:
    with suppress(ValueError):
        return str(json.loads(literal, strict=False))
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):  # Of escapes such as \d.
        return str(ast.literal_eval(literal.replace("\n", "\\n")))
    return literal[1:-1]


def _json(value: object) -> str:
    """Half a character, which a model can write as an escape, stays one."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
