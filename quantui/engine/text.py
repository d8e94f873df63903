"""From a conversation or a text to prompt tokens."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.engine.reply import Messages
from quantui.sources.chat_template import Chat, ChatTemplate, plainly_over, text_of

_ROLES = ("system", "user", "assistant")


def encode_prompt(template: ChatTemplate, chat: Chat, context: int, max_tokens: int) -> tuple[list[int], int]:
    """The prompt's tokens, and how many early messages were left out to make room for the reply."""
    turns = chat.messages
    kept_first = 1 if turns[0]["role"] == "system" else 0
    starts = [kept_first, *(index for index in range(kept_first + 1, len(turns)) if turns[index]["role"] == "user")]

    def encode_from(start: int, limit: int) -> list[int] | None:
        return template.encode_within(replace(chat, messages=[*turns[:kept_first], *turns[start:]]), limit)

    roomy = context - max(1, min(max_tokens, context // 4))
    start = starts[0]
    if (tokens := encode_from(start, roomy)) is None:
        start = starts[bisect_left(starts[:-1], True, key=lambda start: encode_from(start, roomy) is not None)]
        tokens = encode_from(start, context - 1)
    if tokens is None:
        longer = remedy(
            command="load the model with a longer context", page="raise Longest conversation in Chat settings"
        )
        raise QuantUIError(f"The prompt is too long for the context of {context:,} tokens. Shorten it, or {longer}.")
    if not tokens:
        raise QuantUIError("The prompt is empty. Write a message.")
    return tokens, start - kept_first


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> list[int] | None:
    """With no template, so the special tokens in it are the caller's markup. None if there are over `limit` tokens."""
    if plainly_over(tokenizer, text, limit):
        return None
    tokens = tokenizer.encode(text, verbose=False)
    return tokens if len(tokens) <= limit else None


def checked_turns(messages: Messages) -> list[dict[str, Any]]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(turns, list | tuple) or not all(map(_is_turn, turns)):
        raise QuantUIError(
            "The messages are not a conversation. Give a string, or a list of dictionaries "
            f"with a 'role' ({', '.join(_ROLES)}) and a string or text parts as 'content'."
        )
    if not any(text_of(turn).strip() for turn in turns):
        raise QuantUIError("The prompt is empty. Write a message.")
    return list(turns)


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict) or turn.get("role") not in _ROLES:
        return False
    if isinstance(content := turn.get("content"), list):
        return all(isinstance(part, dict) and _is_text_part(part) for part in content)
    return isinstance(content, str) or (content is None and turn["role"] == "assistant")


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)
