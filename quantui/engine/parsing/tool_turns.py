"""Gives tools, calls and results to a chat template in the form that it reads, and writes those that it cannot."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any

from quantui.engine.parsing.call_format import CallFormat
from quantui.engine.parsing.probe import CallStyle
from quantui.sources.chat_template import Chat, Message, text_of


@dataclass(frozen=True)
class ToolSupport:
    formats: Sequence[CallFormat]
    """That a reply may use, with marks. The first is the usual one."""
    written: CallFormat | None
    """That one, spelled out, if the template writes no calls itself."""
    example: CallFormat | None
    """The same, if the template shows no tools."""
    takes_results: bool
    takes_system: bool
    style: CallStyle

    def fitted(self, chat: Chat) -> Chat:
        """Its calls have been checked, and have their arguments as dictionaries."""
        messages, ids, numbers = list[Message](), dict[str, dict[str, Any]](), count()
        for message in self._one_call_each(chat.messages) if self.formats[0].between is None else chat.messages:
            if calls := message.get("tool_calls"):
                styled = [self.style.call(next(numbers), **call["function"]) for call in calls]
                ids |= {call["id"]: new for call, new in zip(calls, styled, strict=True)}
                message = {**message, "tool_calls": styled}
            elif message["role"] == "tool" and (call := ids.get(message["tool_call_id"])):
                message = {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(message)
        complete = self.takes_results and not (self.written or self.example)
        return replace(chat, messages=messages, rewrite=None if complete else self._rewritten)

    @staticmethod
    def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
        """Each followed by its result. The template would refuse or drop a message's second call."""
        waiting: dict[str, Message] = {}
        for message in messages:
            if len(calls := message.get("tool_calls") or []) > 1:
                blank = {"role": "assistant", "content": ""}
                waiting |= {call["id"]: {**blank, "tool_calls": [call]} for call in calls}
                waiting[calls[0]["id"]] = {**message, "tool_calls": calls[:1]}
                continue
            asked = [message["tool_call_id"]] if message["role"] == "tool" else list(waiting)
            yield from (waiting.pop(id_) for id_ in asked if id_ in waiting)
            yield message
        yield from waiting.values()

    def _rewritten(self, chat: Chat) -> Chat:
        messages = list(chat.messages)
        in_parts = any(isinstance(each["content"], list) for each in messages if each["role"] == "user")
        if self.written:
            messages = [_with_calls_as_text(message, self.written) for message in messages]
        if not self.takes_results:
            messages = list(_with_results_as_text(messages, in_parts))
        if not (self.example and chat.tools):
            return replace(chat, messages=messages)
        instructions = _instructions(chat.tools, self.example)
        if messages[0]["role"] == "system":
            messages[0] = _joined(messages[0], after=f"\n\n{instructions}")
        elif self.takes_system:
            messages.insert(0, _joined({"role": "system", "content": [] if in_parts else ""}, instructions))
        else:
            messages[0] = _joined(messages[0], f"{instructions}\n\n")
        return replace(chat, messages=messages, tools=None)


def _instructions(tools: Sequence[Any], form: CallFormat) -> str:
    described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools, each described in JSON:\n{described}\n\n"
        f"If you need one, call it like this, and you will be given its result:\n{example}\n\n"
        "If you need none, just answer."
    )


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return _joined(plain, after=f"\n{written}" if text_of(message) else written)


def _with_results_as_text(messages: Sequence[Message], in_parts: bool) -> Iterator[Message]:
    """In one turn with any words of the user's that follow, since many templates insist that turns alternate."""
    for asking, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turns = list(group)
        if not asking or all(turn["role"] == "user" for turn in turns):
            yield from turns
            continue
        parts: list[Any] = []
        for turn in turns:
            own = _joined(turn, "<tool_response>\n", "\n</tool_response>") if turn["role"] == "tool" else turn
            parts += own["content"] if isinstance(own["content"], list) else [{"type": "text", "text": own["content"]}]
        merged = {"role": "user", "content": parts}
        yield (
            merged
            if in_parts or any(part["type"] != "text" for part in parts)
            else merged | {"content": text_of(merged)}
        )


def _joined(message: Message, before: str = "", after: str = "") -> Message:
    if isinstance(content := message["content"], str):
        return {**message, "content": before + content + after}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return {**message, "content": [*first, *content, *last]}
