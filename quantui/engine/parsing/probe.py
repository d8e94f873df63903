"""Finds how a family writes tool calls by having its chat template write some, so that new families need no code."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from quantui.core.errors import QuantUIError
from quantui.engine.parsing.call_format import ID, CallFormat, Keyed
from quantui.engine.prefixes import shared_length
from quantui.sources.chat_template import Chat, ChatTemplate, Message

_ASKED, _SAID, _RESULT, _DESCRIBED = "qzasked", "qzsaid", "qzresult", "qzdescribed"
_NAMES, _KEYS = ("qzfirst", "qzsecond"), ("qzkeyb", "qzkeya")
_STRINGS, _NUMBERS = ("qzvalueb", "qzvaluea"), (73051, 73052)
_IDS = re.compile(r"call\d{5}|\b\d\b")
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in _KEYS},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIBED, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_QUESTION = {"role": "user", "content": _ASKED}


class CallStyle(NamedTuple):
    """How a template wants a message's calls."""

    arguments_as_json: bool = False
    name_in_id: bool = False

    def call(self, number: int, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Mistral's templates insist on ids of nine letters and digits, and Kimi's write the id for the name."""
        given = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_json else arguments
        id_ = f"functions.{name}:{number}" if self.name_in_id else f"call{number:05d}"
        return {"id": id_, "type": "function", "function": {"name": name, "arguments": given}}


class _UnreadableError(Exception):
    """The template's calls are not made of fixed pieces."""


class TemplateProbe:
    def __init__(
        self, template: ChatTemplate, mark: Callable[[str], str], ends: Collection[str], reasoning_end: str
    ) -> None:
        """`ends` are the tokens that end a reply, marked as all texts here are."""
        self._template, self._mark, self._ends, self._reasoning_end = template, mark, ends, reasoning_end
        self.shows_tools = _DESCRIBED in self._render([_QUESTION])
        self.takes_system = _SAID in self._render([{"role": "system", "content": _SAID}, _QUESTION])
        self._before_answer, _, after = self._turn({"content": _SAID}).partition(_SAID)
        self._after_answer = after.strip()
        self.writes_calls, self.style = False, CallStyle()
        self.format: CallFormat | None = None
        """None if it writes no calls, or none that can be read back."""
        for name_in_id, as_json in product((False, True), repeat=2):
            with suppress(_UnreadableError):
                self.format = self.format or self._format(CallStyle(as_json, name_in_id))
        call = self.style.call(0, _NAMES[0], {})
        asking = {"role": "assistant", "content": _SAID * (not self.format), "tool_calls": [call]}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": call["id"], "name": _NAMES[0]}
        self.takes_results = _RESULT in self._render([_QUESTION, asking, result])

    def _render(self, messages: Sequence[Message]) -> str:
        with suppress(QuantUIError):
            return self._mark(self._template.render(Chat(messages, _TOOLS, add_generation_prompt=False)))
        return ""

    def _turn(self, message: Message) -> str:
        return self._render([_QUESTION, {"role": "assistant", **message}]).rpartition(_ASKED)[2]

    def _calls(self, style: CallStyle, *arguments: Mapping[str, Any]) -> str:
        calls = [style.call(number, _NAMES[number], each) for number, each in enumerate(arguments)]
        # Some templates write calls only if there is no content at all, and others need a string.
        turns = (self._turn({"content": content, "tool_calls": calls}) for content in ("", None))
        return _IDS.sub(ID, next((turn for turn in turns if _NAMES[0] in turn), ""))

    def _format(self, style: CallStyle) -> CallFormat:
        strings = dict(zip(_KEYS, _STRINGS, strict=True))
        text = self._calls(style, strings)
        self.writes_calls |= bool(text)
        before, rest = _split(text, _NAMES[0])
        start = len(_shared(before, _IDS.sub(ID, self._before_answer)))
        opening = before[start:].rpartition(self._reasoning_end)[2].lstrip()
        if found := re.search(r'\{\s*"qzkey.": ?"qzvalue.",\s*"qzkey.": ?"qzvalue."\s*\}', rest):
            after_name, keyed, closing = rest[: found.start()], None, rest[found.end() :]
        else:
            after_name, keyed, closing = self._keyed(style, rest)
        written, between = rest.removesuffix(closing), None
        if _NAMES[1] in (two := self._calls(style, strings, strings)):
            between = _without(_split(two, *_NAMES)[1], written)
        ends = filter(None, [self._after_answer, *self._ends])
        closing = min([closing, *(closing.partition(end)[0] for end in ends)], key=len).rstrip()
        if any(end in piece for end in self._ends for piece in (opening, between or "")) or (keyed and not closing):
            raise _UnreadableError
        found_format = CallFormat(opening=opening, after_name=after_name, between=between, closing=closing, keyed=keyed)
        self.style, answer = style, self._before_answer[start:] + self._after_answer
        return replace(found_format, opens_with_own_tag=(found_format.trigger or "") not in answer)

    def _keyed(self, style: CallStyle, rest: str) -> tuple[str, Keyed, str]:
        """From what follows the name with two strings, with two numbers, and with no arguments."""
        ordered = rest.find(_KEYS[0]) > rest.find(_KEYS[1])
        step, numbers = -1 if ordered else 1, dict(zip(_KEYS, _NUMBERS, strict=True))

        def pieces(text: str, values: Sequence[object]) -> list[str]:
            return _split(text, *(str(each) for pair in [*zip(_KEYS, values, strict=True)][::step] for each in pair))

        head, before_string, string_to_key, _, _ = pieces(rest, _STRINGS)
        _, before_value, to_key, _, to_end = pieces(_split(self._calls(style, numbers), _NAMES[0])[1], _NUMBERS)
        after_value = _shared(to_key, to_end)
        closing = to_end.removeprefix(after_value)
        no_arguments = _split(self._calls(style, {}), _NAMES[0])[1].removesuffix(closing)
        after_name = _shared(head, no_arguments)
        quote = string_to_key.removesuffix(to_key)
        if not closing or (bool(after_value) == bool(quote)) or (quote and before_string != before_value + quote):
            raise _UnreadableError
        keyed = Keyed(
            first_key=head.removeprefix(after_name),
            if_none=no_arguments.removeprefix(after_name),
            next_key=to_key.removeprefix(after_value),
            before_value=before_value,
            after_value=after_value,
            before_string="" if quote or before_string == before_value else before_string,
            quote="" if quote in ("'", '"') else quote,
            sorted=ordered,
        )
        if keyed.if_none.strip():
            raise _UnreadableError
        return after_name, keyed, closing


def _split(text: str, *stand_ins: str) -> list[str]:
    """The pieces around them. Each must be there once, and in this order."""
    if re.findall(any_of := "|".join(stand_ins), text) != list(stand_ins):
        raise _UnreadableError
    return re.split(any_of, text)


def _without(text: str, prefix: str) -> str:
    if not text.startswith(prefix):
        raise _UnreadableError
    return text.removeprefix(prefix)


def _shared(first: str, second: str) -> str:
    """Their common prefix, short of any tag in which they part."""
    return re.sub(r"<[^<>]*\Z", "", first[: shared_length(first, second)])
