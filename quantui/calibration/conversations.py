"""OpenAI, ShareGPT and Alpaca rows as the messages that a chat template takes."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quantui.calibration.columns import CONTENT_KEYS, ROLE_ALIASES, ROLE_KEYS, ROLES, folded, is_blank, is_objects
from quantui.calibration.notes import Notes, listed
from quantui.calibration.picture_cells import HeldPicture
from quantui.calibration.text import clean_text
from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import is_picture_part

Messages = list[dict[str, Any]]

PARTS = "Parts"
"""The key of a message's texts and picture parts, if it has the latter. A row's own keys are in lower case."""
_INSTEAD_OF_CONTENT = {"tool_calls", "reasoning_content", "reasoning", "thinking", "refusal"}


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    tools: list[dict[str, Any]] | None = None
    parts: Sequence[Sequence[str | HeldPicture]] = ()
    """Each message's content with its pictures, if there are any. `messages` is for a model that takes none."""
    text: str | None = None
    """If the row had only this text beside its pictures, and the messages are made up round it."""

    @property
    def pictures(self) -> list[HeldPicture]:
        return [part for parts in self.parts for part in parts if isinstance(part, HeldPicture)]

    def without_pictures(self) -> "str | Conversation":
        return replace(self, parts=()) if self.text is None else self.text

    @property
    def dialogue(self) -> str:
        """What was said, without the system prompt, which many conversations share."""
        return "\n".join(turn["content"] for turn in self.messages if turn["role"] not in ("system", "developer"))

    def as_paragraphs(self) -> str:
        return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n\n" for turn in self.messages)


def parsed(value: Any) -> Any:
    """A table keeps a list or an object in one cell, as JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip())))
    return value


def from_turns(turns: list[dict[str, Any]], where: str, notes: Notes, keeps_pictures: bool = False) -> Messages:
    """If it `keeps_pictures`, a message that has any also has `PARTS`."""
    messages = []
    for turn in map(folded, turns):
        if "role" not in turn and {"human", "assistant"} <= turn.keys():
            messages += from_exchange([turn.pop("human")], turn.pop("assistant"), where)
            notes.leave_out(f"messages.{key}" for key in turn)
        else:
            messages.append(_message(turn, where, notes, keeps_pictures))
    return messages


def from_exchange(prompts: list[Any], answer: Any, where: str) -> Messages:
    """`prompts` are the parts of the user's turn, such as Alpaca's instruction and input."""
    prompt = "\n\n".join(text for part in prompts if (text := as_text(part, where)).strip())
    turns = (("user", prompt), ("assistant", as_text(answer, where)))
    return [{"role": role, "content": text} for role, text in turns if text.strip()]


def from_history(history: Any, where: str, notes: Notes) -> Messages:
    if is_objects(history):
        return from_turns(history, where, notes)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise QuantUIError(
            f"{where} has a history that is not a list of messages or of [question, answer] pairs. Mend the row."
        )
    return [message for question, answer in history for message in from_exchange([question], answer, where)]


def as_text(value: Any, where: str) -> str:
    """A list of strings is paragraphs. An answer may be a number, and a context an object."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = "\n\n".join(value)
    elif is_objects(value) and all(part.get("type") == "text" and "text" in part for part in value):
        value = "\n\n".join(str(part["text"]) for part in value)
    elif isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else clean_text(str(value), where)


def _message(turn: dict[str, Any], where: str, notes: Notes, keeps_pictures: bool) -> dict[str, Any]:
    message = dict(turn)
    role = message.pop(next((key for key in ROLE_KEYS if key in message), ""), None)
    content = message.pop(next((key for key in CONTENT_KEYS if key in message), ""), None)
    if content is None and not _INSTEAD_OF_CONTENT.isdisjoint(message):
        content = ""
    elif is_objects(content):
        parts = list(map(folded, content))
        pictures = [part for part in parts if keeps_pictures and _shows_picture(part)]
        others = (key for part in parts if part not in pictures for key in part if key not in ("type", "text"))
        notes.leave_out(f"messages.content.{key}" for key in others)
        if pictures:
            message[PARTS] = [part if part in pictures else as_text(part.get("text"), where) for part in parts]
        content = "".join(str(part.get("text", "")) for part in parts)
    if not isinstance(role, str) or not isinstance(content, str):
        raise QuantUIError(
            f"{where} has a message without a role and text content (its keys are {listed(turn)}). "
            'Write each as {"role": "user", "content": "..."}.'
        )
    role = role.strip().lower()
    role = ROLE_ALIASES.get(role, role)
    if role not in ROLES:  # some templates would drop the message without a word
        raise QuantUIError(f"{where} has a message with the role {role!r:.40}. Use one of {', '.join(ROLES)}.")
    if is_objects(calls := parsed(message.get("tool_calls"))):
        message["tool_calls"] = list(map(_tool_call, calls))
    rest = {key: value for key, value in message.items() if not is_blank(value)}
    return {"role": role, "content": clean_text(content, where), **rest}


def _shows_picture(part: dict[str, Any]) -> bool:
    """Qwen's parts have no type."""
    return is_picture_part(part) or part.keys() == {"image"}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes the arguments as a string of JSON, and templates take an object."""
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _tool_call(function)}
    return call | {"arguments": parsed(call["arguments"])} if "arguments" in call else call
