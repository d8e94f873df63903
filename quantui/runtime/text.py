"""From a conversation or a text to prompt tokens."""

from bisect import bisect_left
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from quantui.checkpoint.headers import read_json_object
from quantui.errors import QuantUIError
from quantui.runtime.reply import Messages

_ROLES = ("system", "user", "assistant")
_MAX_CHARACTERS_PER_TOKEN = 64  # Spares tokenizing a text that plainly cannot fit.


def stop_tokens(folder: Path, config: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Chat models often name their end-of-turn token in only one of three places."""
    named = [tokenizer.eos_token_id, config.get("eos_token_id")]
    if (file := folder / "generation_config.json").is_file():
        named.append(read_json_object(file).get("eos_token_id"))
    tokens = [token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    if any(isinstance(token, dict | list) for token in tokens):
        raise QuantUIError(f"The eos_token_id settings in {folder} are malformed. Give a token's number, or a list.")
    return frozenset(tokens)


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, context: int, max_tokens: int
) -> tuple[list[int], int]:
    """The prompt's tokens, and how many early messages were left out to make room for the reply."""
    turns = checked_turns(messages)
    kept_first = 1 if turns[0]["role"] == "system" else 0
    starts = [kept_first, *(index for index in range(kept_first + 1, len(turns)) if turns[index]["role"] == "user")]

    def encode_from(start: int, limit: int) -> list[int] | None:
        return encode_within(tokenizer, turns[:kept_first] + turns[start:], limit)

    roomy = context - max(1, min(max_tokens, context // 4))
    start = starts[0]
    if (tokens := encode_from(start, roomy)) is None:
        start = starts[bisect_left(starts[:-1], True, key=lambda start: encode_from(start, roomy) is not None)]
        tokens = encode_from(start, context - 1)
    if tokens is None:
        raise QuantUIError(
            f"The prompt is too long for the context of {context:,} tokens. "
            "Shorten it, or load the model with a longer context."
        )
    if not tokens:
        raise QuantUIError("The prompt is empty. Write a message.")
    return tokens, start - kept_first


def encode_within(tokenizer: PreTrainedTokenizerBase, prompt: Messages, limit: int) -> list[int] | None:
    """Checked turns go through the chat template, and a string does not. None if there are over `limit` tokens."""
    characters = len(prompt) if isinstance(prompt, str) else sum(len(turn["content"]) + 1 for turn in prompt)
    if characters > limit * _MAX_CHARACTERS_PER_TOKEN:
        return None
    tokens = _encode(tokenizer, prompt)
    return tokens if len(tokens) <= limit else None


def checked_turns(messages: Messages) -> list[dict[str, str]]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(turns, list | tuple) or not all(
        isinstance(turn, dict) and turn.get("role") in _ROLES and isinstance(turn.get("content"), str) for turn in turns
    ):
        raise QuantUIError(
            "The messages are not a conversation. Give a string, or a list of dictionaries "
            f"with a 'role' ({', '.join(_ROLES)}) and a string as 'content'."
        )
    if not any(turn["content"].strip() for turn in turns):
        raise QuantUIError("The prompt is empty. Write a message.")
    return list(turns)


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: Messages) -> list[int]:
    templated = bool(tokenizer.chat_template) and not isinstance(prompt, str)
    try:
        if isinstance(prompt, str):
            text = prompt
        elif templated:
            text = str(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False))
        else:
            text = "\n\n".join(turn["content"] for turn in prompt)
        text.encode()
    except TemplateError as error:
        raise QuantUIError(f"The model's chat template refused the messages ({error}). Change them to suit.") from error
    except UnicodeEncodeError as error:
        raise QuantUIError("The prompt holds bytes that are not text. Give it as UTF-8.") from error
    return tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
