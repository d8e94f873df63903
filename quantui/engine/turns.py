"""Checks the messages of a conversation."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import is_picture_part, pictures_in, with_pictures
from quantui.sources.chat_template import Message, text_of

_ROLES = ("system", "user", "assistant", "tool")
EMPTY = "The prompt is empty. Write a message."


def checked_turns(messages: Any) -> list[Message]:
    """Each call has an id and a dictionary of arguments, and each result has the id of its call."""
    messages = with_pictures(messages)
    if not isinstance(messages, list | tuple) or not all(map(_is_turn, messages)):
        raise QuantUIError(
            "The messages are not a conversation. Give a string, or a list of dictionaries "
            f"with a 'role' ({', '.join(_ROLES)}) and a string, or text and image parts, as 'content'."
        )
    if not (pictures_in(messages) or any(text_of(turn).strip() for turn in messages)):
        raise QuantUIError(EMPTY)
    turns, unanswered = list[Message](), deque[str]()
    for number, turn in enumerate(messages, 1):
        turn = {key: value for key, value in turn.items() if key != "tool_calls" or value}
        if "tool_calls" in turn:
            turn["tool_calls"] = _checked_calls(turn, number)
            unanswered = deque(call["id"] for call in turn["tool_calls"])
        elif turn["role"] == "tool":
            if not (id_ := turn.get("tool_call_id") or next(iter(unanswered), None)) or not isinstance(id_, str):
                raise QuantUIError(f"Message {number} is a tool's result, but of no call. Give its tool_call_id.")
            turn["tool_call_id"], unanswered = id_, deque(each for each in unanswered if each != id_)
        turns.append(turn)
    return turns


def _checked_calls(turn: Message, number: int) -> list[dict[str, Any]]:
    calls: Any = turn["tool_calls"] if isinstance(turn["tool_calls"], list | tuple) else [None]
    checked = []
    for place, call in enumerate(calls):
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if turn["role"] != "assistant" or not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise QuantUIError(
                f"The tool_calls of message {number} are not an assistant's calls. Give a list, with an id and a "
                "function of a name and arguments for each."
            )
        given = function.get("arguments") or {}
        try:
            arguments = json.loads(given if isinstance(given, str) else json.dumps(given))
        except (TypeError, ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise QuantUIError(
                f"The arguments of {function['name']:.80} in message {number} are not a JSON object. "
                "If the call was cut short, leave it out."
            )
        id_ = str(call.get("id") or f"{number}.{place}")
        checked.append({"id": id_, "function": {"name": function["name"], "arguments": arguments}})
    return checked


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict) or turn.get("role") not in _ROLES:
        return False
    if isinstance(content := turn.get("content"), list):
        return all(isinstance(part, dict) and (_is_text_part(part) or is_picture_part(part)) for part in content)
    return isinstance(content, str) or (content is None and turn["role"] == "assistant")


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)
