"""OpenAI, ShareGPT and Alpaca rows as the messages that a chat template takes."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from quantui.calibration.text import clean_text
from quantui.errors import QuantUIError

Conversation = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_OTHER_NAMES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
_SPEAKER_KEYS = {"role", "from", "human"}


def folded(row: Mapping[str, Any]) -> dict[str, Any]:
    """With keys in one letter case. Datasets give every row every key, with nulls, which are left out."""
    return {key.strip().casefold(): value for key, value in row.items() if value is not None}


def is_objects(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def is_conversation(value: Any) -> bool:
    return is_objects(value) and not _SPEAKER_KEYS.isdisjoint(folded(value[0]))


def from_turns(turns: list[dict[str, Any]], system: Any, where: str) -> Conversation:
    messages = []
    for turn in map(folded, turns):
        if "role" not in turn and {"human", "assistant"} <= turn.keys():
            messages += _exchange(turn["human"], turn["assistant"], where)
        else:
            messages.append(_message(turn, where))
    return _opened(messages, system, where)


def from_exchange(prompts: list[Any], answer: Any, system: Any, history: Any, where: str) -> Conversation:
    """`prompts` are the parts of the user's turn, such as Alpaca's instruction and input."""
    history = history or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise QuantUIError(f"{where} has a history that is not a list of [question, answer] pairs. Mend the row.")
    prompt = "\n\n".join(text for part in prompts if (text := _text(part, where)).strip())
    messages = [message for pair in (*history, [prompt, answer]) for message in _exchange(pair[0], pair[1], where)]
    return _opened(messages, system, where)


def as_paragraphs(conversation: Conversation) -> str:
    return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n\n" for turn in conversation)


def _exchange(question: Any, answer: Any, where: str) -> Conversation:
    turns = (("user", _text(question, where)), ("assistant", _text(answer, where)))
    return [{"role": role, "content": text} for role, text in turns if text.strip()]


def _opened(messages: Conversation, system: Any, where: str) -> Conversation:
    if messages and isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        return [{"role": "system", "content": clean_text(system, where)}, *messages]
    return messages


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise QuantUIError(f"{where} holds {value!r:.40} where text should be. Mend the row.")
    return "" if value is None else clean_text(str(value), where)  # An answer may be a number.


def _message(turn: dict[str, Any], where: str) -> dict[str, Any]:
    message = dict(turn)
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", "" if "tool_calls" in message else None))
    if is_objects(content) and all(isinstance(folded(part).get("text"), str) for part in content):
        content = "".join(folded(part)["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise QuantUIError(
            f"{where} has a message without a role and text content (its keys are {', '.join(map(repr, turn)):.200}). "
            'Write each as {"role": "user", "content": "..."}.'
        )
    role = role.strip().lower()
    role = _OTHER_NAMES.get(role, role)
    if role not in _ROLES:  # some templates would drop the message without a word
        raise QuantUIError(f"{where} has a message with the role {role!r:.40}. Use one of {', '.join(_ROLES)}.")
    return message | {"role": role, "content": clean_text(content, where)}
