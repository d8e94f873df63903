"""Splits a reply into its reasoning, its answer and its tool calls as it is written."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from quantui.engine.parsing.call_format import CallFormat, pattern_of
from quantui.engine.parsing.call_parser import CallParser
from quantui.engine.parsing.reasoning import ReasoningFormat
from quantui.engine.reply import ToolCallDelta
from quantui.engine.tools import ToolUse


class Phase(Enum):
    OPENING = auto()
    REASONING = auto()
    REASONED = auto()
    """As `OPENING`, but there is no more reasoning to come."""
    ANSWER = auto()
    CALLS = auto()


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    def plus(self, more: "Parts") -> "Parts":
        return Parts(self.text + more.text, self.reasoning + more.reasoning, self.tool_calls + more.tool_calls)


class ReplyParser:
    """Holds back whatever may yet become a tag, and the blanks around reasoning and calls, which it drops."""

    def __init__(
        self,
        phase: Phase,
        reasoning: ReasoningFormat,
        formats: Sequence[CallFormat],
        use: ToolUse | None,
        constrained: bool,
        on_phase: Callable[[Phase, CallFormat | None, str], bool],
    ) -> None:
        """`on_phase` is told of a new phase and the text so far in it, and says whether that text can stand."""
        self.phase, self._reasoning, self._constrained, self._on_phase = phase, reasoning, constrained, on_phase
        self._functions = use.functions if use else {}
        callable_formats = formats if self._functions else ()
        self._anywhere = {form.trigger: form for form in callable_formats if form.trigger}
        self._at_opening = self._anywhere | {
            form.opening + name + form.after_name[:1]: form
            for form in callable_formats
            for name in self._functions
            if not form.trigger
        }
        self._held, self._parts, self._said = "", Parts(), phase is Phase.ANSWER
        self._calls: CallParser | None = None

    def add(self, text: str, last: bool) -> Parts:
        self._held += text
        while self._advance(last):
            pass
        parts, self._parts = self._parts, Parts()
        return parts

    def _advance(self, last: bool) -> bool:
        """Whether the phase has changed."""
        if self._calls:
            self._parts, self._held = self._parts._replace(tool_calls=tuple(self._calls.add(self._held))), ""
            return False
        if self.phase is Phase.REASONING:
            return self._reason(last)
        return self._answer(last) if self.phase is Phase.ANSWER else self._open(last)

    def _open(self, last: bool) -> bool:
        reasoning, start = self._reasoning, self._held.lstrip()
        headers = [*reasoning.answer_openings, *([reasoning.opening] if self.phase is Phase.OPENING else [])]
        tags = [*headers, *self._at_opening]
        if not (tag := next((tag for tag in tags if start.startswith(tag)), None)):
            if (not last and any(tag.startswith(start) for tag in tags)) or not (start or last):
                return False
            self._held = start if self.phase is Phase.REASONED and not self._constrained else self._held
            self.phase = Phase.ANSWER  # The guide has held it from its first token, and goes on.
        elif tag in headers:
            self._enter(Phase.REASONING if tag == reasoning.opening else Phase.ANSWER, start.removeprefix(tag))
        elif not self._begin_calls(self._at_opening[tag], start):
            self.phase = Phase.ANSWER
        return True

    def _reason(self, last: bool) -> bool:
        self._held = self._held if self._said else self._held.lstrip()
        text, tag = self._before([self._reasoning.closing], last, holds_blanks=True)
        self._said |= bool(text)
        self._parts = self._parts._replace(reasoning=self._parts.reasoning + text)
        if tag:
            self._enter(Phase.REASONED, self._held.removeprefix(tag))
        return bool(tag)

    def _answer(self, last: bool) -> bool:
        # Where an answer has a header, it is a message of its own, and another may follow.
        ends = [self._reasoning.closing] if self._reasoning.answer_openings else []
        tags = [] if self._constrained else [*self._anywhere, *ends]
        text, tag = self._before(tags, last, holds_blanks=bool(tags))
        if tag in ends:
            self._enter(Phase.OPENING, self._held.removeprefix(tag))
        elif tag and not self._begin_calls(self._anywhere[tag], self._held):
            text, self._held = text + tag, self._held.removeprefix(tag)
        self._parts = self._parts._replace(text=self._parts.text + text)
        return bool(tag)

    def _begin_calls(self, form: CallFormat, text: str) -> bool:
        if begun := self._on_phase(Phase.CALLS, form, text):
            self.phase, self._held, self._calls = Phase.CALLS, text, CallParser(form, self._functions)
        return begun

    def _enter(self, phase: Phase, text: str) -> None:
        self.phase, self._said = phase, False
        self._held = text if self._on_phase(phase, None, text) else ""

    def _before(self, tags: Sequence[str], last: bool, holds_blanks: bool) -> tuple[str, str | None]:
        """Takes the text up to the first of the tags, which it also gives, or up to what may become one."""
        held = self._held
        if found := re.search(pattern_of(*tags), held):
            self._held = held[found.start() :]
            return held[: found.start()].rstrip(), found[0]
        starts = range(max(0, len(held) - max(map(len, tags), default=0)), len(held))
        end = next((at for at in starts if any(tag.startswith(held[at:]) for tag in tags)), len(held))
        end = len(held) if last else len(held[:end].rstrip()) if holds_blanks else end
        self._held = held[end:]
        return held[:end], None
