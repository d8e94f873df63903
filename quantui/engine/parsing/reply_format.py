"""What one model's tokenizer and chat template show of how it reasons and calls tools."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from quantui.engine.parsing import call_format, reasoning
from quantui.engine.parsing.call_format import HERMES, UNWRITTEN, CallFormat
from quantui.engine.parsing.guide import Vocabulary
from quantui.engine.parsing.marks import Marks
from quantui.engine.parsing.probe import CallStyle, TemplateProbe
from quantui.engine.parsing.reply_parser import Phase
from quantui.engine.parsing.tool_turns import ToolSupport
from quantui.engine.request import Request
from quantui.sources.chat_template import Chat, ChatTemplate, Message, text_of

_PROMPT_TAIL = 32
OWN_TAGS = (
    "<think></think><tool_call></tool_call><tool_response></tool_response>"
    "<|tool_call_start|><|tool_call_end|><|tool_call|><|/tool_call|><|constrain|>"
)
"""Those that may be written or read here though the template never names them."""


class ReplyFormat:
    """What only tools or grammars need is made on first use, by any thread."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, size: int, ends: Collection[int]
    ) -> None:
        self.size, self._tokenizer, self._template, self._ends = size, tokenizer, template, ends
        added = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if id_ < size}
        found = reasoning.reasoning_format(template.source, [token.content for token in added.values()])
        self.reasons, self._spelled = found is not None, found or reasoning.THINK
        named = f"{template.source}{OWN_TAGS}{self._spelled}"
        self._control = {
            token.content: id_
            for id_, token in added.items()
            if len(name := token.content.strip()) > 2 and not name[0].isalnum() and (token.special or name in named)
        }
        self.marks = Marks(self._control, {id_: token.content for id_, token in added.items() if token.special})
        self.reasoning = self._spelled.changed(self.marks.put)
        self._lock = threading.RLock()

    @property
    def vocabulary(self) -> Vocabulary:
        with self._lock:
            return self._vocabulary

    @property
    def tools(self) -> ToolSupport:
        with self._lock:
            return self._tools

    @cached_property
    def end_of_reasoning(self) -> list[int]:
        return self._tokenizer.encode(f"\n{self._spelled.closing}", add_special_tokens=False)

    def keywords(self, request: Request) -> dict[str, Any]:
        """A template may have levels, a switch under one of two names, both or neither."""
        if request.reasoning is None and request.reasoning_effort is None:
            return {}
        on, effort = not request.reasoning_off, request.reasoning_effort
        if not on and self._spelled == reasoning.HARMONY:  # It has no level for that.
            effort = "low"
        return {"enable_thinking": on, "thinking": on} | ({"reasoning_effort": effort} if effort else {})

    def fitted(self, chat: Chat) -> Chat:
        """With reasoning, tools, calls and results as the template reads them."""
        chat = replace(chat, messages=[self._with_reasoning(message) for message in chat.messages])
        about_tools = chat.tools or any(each["role"] == "tool" or each.get("tool_calls") for each in chat.messages)
        return self.tools.fitted(chat) if about_tools else chat

    def phase_after(self, chat: Chat, prompt: Sequence[int]) -> Phase:
        """A template may open the reasoning for the model, or close it."""
        opening, closing, _ = self._spelled
        if chat.continue_final_message:
            said = text_of(chat.messages[-1])
            return Phase.REASONING if said.lstrip().startswith(opening) and closing not in said else Phase.ANSWER
        tail = str(self._tokenizer.decode([token for token in prompt[-_PROMPT_TAIL:] if token >= 0])).rstrip()
        if self.reasons and tail.endswith(opening):
            return Phase.REASONING
        closed = self.reasons and tail.endswith(closing) and not self._spelled.answer_openings
        return Phase.REASONED if closed else Phase.OPENING

    def _with_reasoning(self, message: Message) -> Message:
        names = ("reasoning_content", "reasoning", "thinking")
        if message["role"] != "assistant" or not (text := next(filter(None, map(message.get, names)), None)):
            return message
        if self._spelled == reasoning.HARMONY and message.get("tool_calls") and text_of(message):
            # Its template has one place for both.
            message, text = {**message, "content": ""}, f"{text}\n\n{text_of(message)}"
        return {**dict.fromkeys(filter(self._template.mentions, names), text), **message}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self.size, self._ends, set(self._control.values()))

    @cached_property
    def _tools(self) -> ToolSupport:
        names = (str(self._tokenizer.decode([token])) for token in self._ends if token < len(self._tokenizer))
        ends = [self.marks.put(name) for name in names if name in self._control]
        probe = TemplateProbe(self._template, self.marks.put, ends, self.reasoning.closing)
        tags = (tag for tag in UNWRITTEN if tag in self._control or tag in self._template.source)
        known = None if probe.writes_calls else UNWRITTEN.get(next(tags, ""))
        formats = self._with_variants(probe.format) if probe.format else self._marked(known or [HERMES])
        spelled, own = formats[0].changed(self.marks.spelled), bool(probe.format or known)
        return ToolSupport(
            formats,
            written=None if probe.format else spelled,
            example=None if own and probe.shows_tools else spelled,
            takes_results=own and probe.takes_results,
            takes_system=probe.takes_system,
            style=probe.style if probe.format else CallStyle(),
        )

    def _with_variants(self, written: CallFormat) -> list[CallFormat]:
        """Those that models are known to use beside their template's."""
        if self._spelled == reasoning.HARMONY:
            return [*self._marked(call_format.HARMONY), written]
        if written.opening == '{"name": "':  # Llama 3
            return [written, replace(written, opening='{"type": "function", "name": "')]
        return [written]

    def _marked(self, formats: Sequence[CallFormat]) -> list[CallFormat]:
        return [each.changed(self.marks.put) for each in formats]
