"""How a family writes tool calls: the fixed pieces around names, keys and values."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from quantui.engine.parsing.marks import MARK

ID = "\udbff"
"""In a piece, where the model writes a call's id or number. No text has this surrogate."""
ID_PATTERN = "[a-zA-Z0-9]{1,9}"
KEY_PATTERN = "[a-zA-Z0-9_.-]{1,128}"
_TAG = re.compile(rf"{MARK}|<[^<>\s{ID}]+>|\[[A-Z_]+\]")


@dataclass(frozen=True, kw_only=True)
class _Pieces:
    def changed(self, change: Callable[[str], str]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        texts: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, str)}
        inner = {name: value.changed(change) for name, value in values.items() if isinstance(value, _Pieces)}
        return replace(self, **texts, **inner)


@dataclass(frozen=True, kw_only=True)
class Keyed(_Pieces):
    """Arguments that are not one JSON object. Each is its key and a bare value between tags, or else a literal."""

    first_key: str
    next_key: str
    before_value: str
    after_value: str = ""
    """Empty for literals, which end where their quotes and brackets do."""
    before_string: str = ""
    """If a bare string is announced differently from other values."""
    quote: str = ""
    """Around a literal's strings, if those are not Python's."""
    if_none: str = ""
    """What may stand in the place of no arguments."""
    sorted: bool = False


@dataclass(frozen=True, kw_only=True)
class CallFormat(_Pieces):
    """opening NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* closing"""

    opening: str
    after_name: str
    between: str | None
    """None if the family makes one call at a time."""
    closing: str
    keyed: Keyed | None = None
    opens_with_own_tag: bool = True
    """If not, an answer may begin with the same tag."""

    @property
    def trigger(self) -> str | None:
        """What shows that calls begin. None if only a tool's name does, since the opening is ordinary text."""
        if not (tag := _TAG.match(self.opening)):
            return None
        return tag[0] if self.opens_with_own_tag else self.opening.partition(ID)[0]

    @property
    def closings(self) -> list[str]:
        """A model that ends a line has not yet chosen between another call and the end."""
        return [self.closing + blank for blank in ("", "\n", "\n\n")]

    @property
    def betweens(self) -> list[str]:
        if self.between is None or not (self.closing and self.between.startswith(self.closing)):
            return [] if self.between is None else [self.between]
        reopening = self.between.removeprefix(self.closing).lstrip("\n")
        return [closing + reopening for closing in self.closings]

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = [name + self.after_name + self._arguments(arguments) for name, arguments in calls]
        between = f"{self.closing}\n{self.opening}" if self.between is None else self.between
        return (self.opening + between.join(written) + self.closing).replace(ID, "0")

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not (keyed := self.keyed):
            return json.dumps(arguments, ensure_ascii=False)
        written = []
        for key, value in arguments.items():
            bare = isinstance(value, str) and keyed.after_value
            before = (bare and keyed.before_string) or keyed.before_value
            written.append(
                key + before + (value if bare else json.dumps(value, ensure_ascii=False)) + keyed.after_value
            )
        return keyed.first_key + keyed.next_key.join(written) if written else ""


def pattern_of(*pieces: str) -> str:
    """A regex for any of them."""
    longest_first = sorted(pieces, key=len, reverse=True)
    patterns = [ID_PATTERN.join(map(re.escape, piece.split(ID))) for piece in longest_first]
    return f"(?:{'|'.join(patterns)})" if patterns else "(?!)"


def _json_list(opening: str, closing: str = "") -> CallFormat:
    return CallFormat(
        opening=opening + '[{"name": "', after_name='", "arguments": ', between='}, {"name": "', closing="}]" + closing
    )


HERMES = CallFormat(
    opening='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
"""The commonest, which a model that knows no other is asked for."""

UNWRITTEN = {
    "<|tool_call_start|>": [  # LFM2
        CallFormat(
            opening="<|tool_call_start|>[",
            after_name="(",
            between="), ",
            closing=")]<|tool_call_end|>",
            keyed=Keyed(first_key="", next_key=", ", before_value="="),
        )
    ],
    "<|/tool_call|>": [_json_list("<|tool_call|>", "<|/tool_call|>")],  # Phi-4
    "<|tool_call|>": [_json_list("<|tool_call|>"), _json_list("<tool_call>")],  # Granite 3
    "<|tool_calls_section_begin|>": [  # Kimi, whose template may need more of Jinja than the sandbox allows
        CallFormat(
            opening="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
            after_name=f":{ID}<|tool_call_argument_begin|>",
            between="<|tool_call_end|><|tool_call_begin|>functions.",
            closing="<|tool_call_end|><|tool_calls_section_end|>",
        )
    ],
    "<tool_call>": [HERMES],  # SmolLM3
}
"""The formats of families whose templates never write a call, by a tag in the vocabulary or the template."""

HARMONY = [
    CallFormat(
        opening=f"<|channel|>{channel} to=functions.",
        after_name=" <|constrain|>json<|message|>",
        between=None,
        closing="",
        opens_with_own_tag=False,
    )
    for channel in ("commentary", "analysis")
]
"""gpt-oss names the channel first, though its template names the tool first."""
