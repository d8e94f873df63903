"""Follows one reply: parses what was drawn, and from that says what may be drawn next."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from quantui.core.errors import QuantUIError
from quantui.engine.constraint import Constraint
from quantui.engine.parsing.call_format import CallFormat
from quantui.engine.parsing.call_grammar import call_grammar, literals
from quantui.engine.parsing.guide import Allowed, Guide
from quantui.engine.parsing.reply_format import ReplyFormat
from quantui.engine.parsing.reply_parser import Parts, Phase, ReplyParser
from quantui.engine.tools import ToolUse

_MOST_BLANK_LINES = 2


class Rules(NamedTuple):
    """What a request asks of its replies."""

    phase: Phase | None
    """In which the prompt ends. None for a plain text, which is not parsed."""
    use: ToolUse | None = None
    constraint: Constraint | None = None
    reasoning_budget: int | None = None


class Grammars:
    """A request's, compiled once for all its sequences."""

    def __init__(self, form: ReplyFormat, rules: Rules) -> None:
        use, self.binding = rules.use, bool(rules.constraint or (rules.use and rules.use.required))
        self.formats: Sequence[CallFormat] = form.tools.formats if use else ()
        self.calls = {
            each: form.vocabulary.matcher(call_grammar(each, use, form.marks))
            for each in self.formats
            if use and use.callable
        }
        answers = rules.constraint and not (use and use.required)
        self.answer = [form.vocabulary.matcher(rules.constraint.lark)] if rules.constraint and answers else []
        reasons = form.reasons and rules.reasoning_budget != 0
        self.phase = Phase.REASONED if self.binding and rules.phase is Phase.OPENING and not reasons else rules.phase
        if use and use.required and self.phase is Phase.ANSWER:  # After a message's own words, calls begin at once.
            self.phase = Phase.REASONED
        self.openings: dict[Phase, list[LLMatcher]] = {}
        """If the reply is bound, what it may begin with, before reasoning and after it."""
        for phase in (Phase.OPENING, Phase.REASONED) if self.binding and rules.phase else ():
            headers = [*form.reasoning.answer_openings[: len(self.answer)]]
            headers += [form.reasoning.opening] if phase is Phase.OPENING else []
            tags = [form.vocabulary.matcher(f"start: {literals(form.marks, *headers)}")] if headers else []
            self.openings[phase] = [
                *tags,
                *self.calls.values(),
                *([] if form.reasoning.answer_openings else self.answer),
            ]


class ReplyReader:
    def __init__(self, form: ReplyFormat, rules: Rules, grammars: Grammars) -> None:
        self._form, self._rules, self._grammars = form, rules, grammars
        self._marks = dict(form.marks.by_token)
        self.reasoning_tokens = self._blank_lines = 0
        self.called = False
        self._guide: Guide | None = None
        self._forced = deque[int]()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
        phase, constrained = grammars.phase or Phase.ANSWER, bool(grammars.answer)
        self._parser = rules.phase and ReplyParser(
            phase, form.reasoning, grammars.formats, rules.use, constrained, self._on_phase
        )
        # With tools shown but none to call, a tag that is a token of its own is kept from being drawn.
        triggers = [each.trigger or "" for each in grammars.formats if not grammars.calls]
        self._banned = [form.marks.tokens[trigger] for trigger in triggers if trigger in form.marks.tokens]
        self._on_phase(phase, None, "")
        self._watch_budget()

    @property
    def guided(self) -> bool:
        return self._guide is not None

    @property
    def finished(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._guide is not None and self._guide.finished

    def allowed(self) -> Allowed | None:
        """None if any token may come."""
        if self._guide and not self._forced:
            allowed = self._guide.allowed()
            if self._blank_lines:
                allowed[self._form.vocabulary.blank_lines] = True
            return allowed
        # A bound reply must not end in its reasoning.
        banned = self._form.vocabulary.ends if self._grammars.binding else self._banned
        if not (banned or self._forced):
            return None
        allowed = np.full(self._form.size, not self._forced)
        allowed[[self._forced[0]] if self._forced else banned] = bool(self._forced)
        return allowed

    def certain(self) -> list[int]:
        return list(self._forced) or (self._guide.certain() if self._guide and not self._blank_lines else [])

    def fitting(self, guesses: list[int]) -> int:
        return self._guide.fitting(guesses) if self._guide else len(guesses)

    def take(self, token: int) -> bool:
        """Whether the token is part of the text. A blank line that only leads up to a grammar's start is not."""
        self.reasoning_tokens += self._reasoning
        if self._forced:
            self._forced.popleft()
        if not self._guide or self._guide.take([token]):
            self._blank_lines = 0
            return True
        if not self._blank_lines:
            raise QuantUIError("The grammar refused a token that it had allowed. Simplify it.")
        self._blank_lines -= 1
        return False

    def read(self, token: int | None, text: str, last: bool) -> Parts:
        """`text` is what the token added."""
        # A tokenizer may drop a leading space, or hold back bytes. The parser must see what the grammar did.
        if self._guide and (known := b"" if token is None else self._form.vocabulary.bytes_of(token)) is not None:
            text = self._utf8.decode(known)
        if not self._parser:
            return Parts(text)
        if token is not None and (mark := self._marks.get(token)):
            text = text.removesuffix(self._form.marks.spelled(mark)) + mark
        parts, shown = self._parser.add(text, last), self._form.marks.shown
        self.called |= bool(parts.tool_calls)
        self._watch_budget()
        return Parts(shown(parts.text), shown(parts.reasoning), parts.tool_calls)

    @property
    def _reasoning(self) -> bool:
        return self._parser is not None and self._parser.phase is Phase.REASONING

    def _watch_budget(self) -> None:
        budget = self._rules.reasoning_budget
        if not self._reasoning:
            self._forced.clear()
        elif budget is not None and self.reasoning_tokens >= budget and not self._forced:
            self._forced += self._form.end_of_reasoning

    def _on_phase(self, phase: Phase, form: CallFormat | None, text: str) -> bool:
        grammars, before = self._grammars, self._guide
        matchers = [grammars.calls[form]] if form else grammars.openings.get(phase, [])
        if phase is Phase.ANSWER:
            matchers = grammars.answer
        self._guide = Guide(matchers, self._form.vocabulary) if matchers else None
        # Models leave a line or two around their reasoning, and some before a call.
        opens = phase is Phase.OPENING or (phase is Phase.REASONED and (self.reasoning_tokens or not grammars.answer))
        self._blank_lines = _MOST_BLANK_LINES if self._guide and opens and not text else 0
        if not self._guide or self._guide.take(self._form.vocabulary.spell(text, self._form.marks)):
            return True
        self._guide = before if form else self._guide
        return False
