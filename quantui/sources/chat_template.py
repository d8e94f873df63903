"""A conversation as the text and the tokens that a model's chat template makes of it. Free of torch at import."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import combinations, count
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import pictures_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = Mapping[str, Any]
"""A `role`, a `content` that is a string or a list of parts, and whatever else a template may read."""

# Stands in for a message's words. Digits survive a template's changes of case, trimming and escaping.
_STAND_IN = "7305{:07d}9146"
_STAND_INS = re.compile(r"7305\d{7}9146")
_PRINTED_PARTS = re.compile(rf"""['"]text['"]: ['"]{_STAND_INS.pattern}""", re.IGNORECASE)
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
_MOST_CHARACTERS_PER_TOKEN = 64
_PIECE_CHARACTERS = 16_384
_TOKENS_FROM_A_CUT = 16


@dataclass(frozen=True)
class Chat:
    """What a template is given. The names are those of transformers' `apply_chat_template`."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """The template's own variables, such as `enable_thinking`."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    rewrite: Callable[[Chat], Chat] | None = None
    """Writes into the messages what the template cannot. The control tokens that it adds count as the template's."""


class ChatTemplate:
    """Every message's words reach the text, or `QuantUIError` says why not. With no template, they are paragraphs."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        now: datetime | None = None,
        tags: str = "",
        reserved: Sequence[str] = (),
    ) -> None:
        """`now` stands in for the clock, in a template that prints the date.

        `tags` holds control tokens that the template does not name, and `reserved` count as special tokens.
        """
        self._tokenizer, self._now = tokenizer, now
        templates = tokenizer.chat_template or ""
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        added = tokenizer.added_tokens_decoder.values()
        special = [*reserved, *(token.content for token in added if token.special)]
        named = tokenizer.chat_control_tokens or [
            token.content for token in added if token.content.startswith(("<", "[")) and token.content in self.source
        ]
        unnamed = [token.content for token in added if token.content.startswith(("<", "[")) and token.content in tags]
        self._special, self._control = _any_of(special), _any_of([*special, *named, *unnamed])

    def mentions(self, word: str) -> bool:
        """Whether a variable of this name could have any effect."""
        return re.search(rf"\b{re.escape(word)}\b", self.source) is not None

    def render(self, chat: Chat) -> str:
        return self._apply(self._fitted(chat))

    def encode(self, chat: Chat) -> list[int]:
        """Only the template writes control tokens: one that is typed in a message stays text."""
        chat = self._fitted(chat)
        return self._encode(chat, self._apply(chat))

    def encode_within(self, chat: Chat, limit: int) -> list[int] | None:
        """None if there are over `limit` tokens, which is found without tokenizing much more than that."""
        if len(chat.messages) > limit or _too_many(sum(len(text_of(message)) for message in chat.messages), limit):
            return None
        chat = self._fitted(chat)
        if surely_exceeds(self._tokenizer, text := self._apply(chat), limit):
            return None
        tokens = self._encode(chat, text)
        return tokens if len(tokens) <= limit else None

    def _encode(self, chat: Chat, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        # A model writes tags such as <think> in its own turns, and its template looks for them there.
        messages = [
            marked(message, self._special if message["role"] == "assistant" else self._control)
            | {key: marked(value, self._control) for key, value in message.items() if key == "tool_calls"}
            for message in chat.messages
        ]
        tools, keywords = marked([chat.tools, dict(chat.keywords)], self._control)
        if (guarded := replace(chat, messages=messages, tools=tools, keywords=keywords)) == chat:
            return self._tokenizer.encode(self._expanded(chat, text), add_special_tokens=not self.source, verbose=False)
        try:
            return self._opening() + encode_marked_chat(self._tokenizer, self._expanded(chat, self._apply(guarded)))
        except ValueError as error:
            raise QuantUIError(
                f"A message holds a special token that the model's tokenizer cannot spell as text ({error}). "
                "Leave it out of the message."
            ) from error

    def _expanded(self, chat: Chat, text: str) -> str:
        """What is tokenized, of the text that the template wrote."""
        return text

    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. A template writes its own."""
        whole, bare = (self._tokenizer.encode("a", add_special_tokens=added) for added in (not self.source, False))
        return whole[: whole.index(bare[0])]

    def _fitted(self, chat: Chat) -> Chat:
        """With each role's content in the form that the template reads: it would skip another, or print its braces."""
        self.check_keywords(chat.keywords)
        chat = replace(chat, messages=list(chat.messages))
        numbers = count()
        trial = [_with_stand_ins(message, numbers) for message in chat.messages]
        refused: list[set[str] | None] = []
        least_lost: list[int] = []
        for in_parts in _forms(chat.messages, as_given=self._may_keep_parts(chat.messages)):
            try:
                text = self._apply(replace(chat, messages=_reshaped(trial, in_parts)))
            except QuantUIError as error:
                # The template's own `raise_exception` says more than a mishap with the wrong form does.
                refused += [in_parts] if type(error.__cause__) is TemplateError else []
                continue
            if in_parts != set() and _PRINTED_PARTS.search(text):
                continue
            if not (lost := _lost(trial, text)):
                return replace(chat, messages=_reshaped(chat.messages, in_parts))
            least_lost = min(least_lost or lost, lost, key=len)
        if not least_lost:  # It may object only to the stand-ins.
            return replace(chat, messages=_reshaped(chat.messages, refused[0] if refused else set()))
        index = least_lost[0]
        raise QuantUIError(
            f"The model's chat template leaves out message {index + 1} ({chat.messages[index]['role']}), so the model "
            "would never see it. Remove that message, or move its text into the last user message."
        )

    def _may_keep_parts(self, messages: Sequence[Message]) -> bool:
        """Not if they could be joined into a control token."""
        lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
        joined = ("".join(part.get("text", "").strip() for part in parts) for parts in lists if len(parts) > 1)
        return bool(lists) and not any(map(self._control.search, joined))

    def check_keywords(self, keywords: Mapping[str, Any]) -> None:
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if taken := sorted(keywords.keys() & {*arguments, "self", "messages", "conversations"}):
            raise QuantUIError(f"{taken[0]} is not a variable of the chat template that can be set. Leave it out.")

    def _apply(self, chat: Chat) -> str:
        chat = chat.rewrite(chat) if chat.rewrite else chat
        if not self.source:
            return "\n\n".join(text_of(message) for message in chat.messages)
        templates = self._tokenizer.chat_template
        if isinstance(templates, dict) and "default" not in templates and not (chat.tools and "tool_use" in templates):
            raise QuantUIError(
                f"The model has chat templates named {', '.join(sorted(templates))}, but no default one. "
                "Save the one for chat as chat_template.jinja in the model's folder."
            )
        given: dict[str, Any] = {
            "tools": list(chat.tools) if chat.tools else None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
            **chat.keywords,
        }
        try:
            if now := self._now:
                source = self._tokenizer.get_chat_template(tools=given["tools"])
                given["chat_template"] = _CLOCK.sub(lambda call: repr(now.strftime(call[2])), source)
            return str(
                self._tokenizer.apply_chat_template([*map(_for_template, chat.messages)], tokenize=False, **given)
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise QuantUIError(
                f"The model's chat template refused the messages ({error!s:.300}). Change them to suit."
            ) from error


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def surely_exceeds(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> bool:
    """Whether a text is sure to have over `limit` tokens. A tokenizer needs hundreds of bytes for each character."""
    if _too_many(len(text), limit):
        return True
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QuantUIError("The prompt holds bytes that are not text. Give it as UTF-8.") from error
    tokens = 0
    for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        piece = tokenizer.encode(text[end - _PIECE_CHARACTERS : end], add_special_tokens=False, verbose=False)
        if (tokens := tokens + len(piece) - _TOKENS_FROM_A_CUT) > limit:
            return True
    return False


def marked(value: Any, control: re.Pattern[str]) -> Any:
    """Keys too, which transformers leaves alone, since a tool's are the user's text."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    if isinstance(value, Mapping):
        return {marked(key, control): marked(each, control) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [marked(each, control) for each in value]
    return mark_control_tokens(value, control)


def _for_template(message: Message) -> dict[str, Any]:
    """A template is a stranger's program, and must not get hold of a `Picture`, whose class reads files."""
    if not pictures_in([message]):
        return dict(message)
    return {**message, "content": [part if "text" in part else {"type": "image"} for part in message["content"]]}


def _too_many(characters: int, limit: int) -> bool:
    return characters > limit * _MOST_CHARACTERS_PER_TOKEN


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Some tokenizers pad with "!" or end with a blank line, which have no other spelling."""
    longest_first = sorted({token for token in tokens if len(token.strip()) > 1}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _forms(messages: Sequence[Message], as_given: bool) -> Iterator[set[str] | None]:
    """The roles whose content is to be parts, fewest first. None is the messages as they were given."""
    if as_given:
        yield None
    roles = sorted({message["role"] for message in messages})
    for size in range(len(roles) + 1):
        yield from map(set, combinations(roles, size))


def _reshaped(messages: Sequence[Message], in_parts: set[str] | None) -> Sequence[Message]:
    def reshaped(message: Message, as_parts: bool) -> Message:
        if pictures_in([message]):
            return message
        text = text_of(message)
        return {**message, "content": [{"type": "text", "text": text}] if as_parts else text}

    return messages if in_parts is None else [reshaped(message, message["role"] in in_parts) for message in messages]


def _with_stand_ins(message: Message, numbers: Iterator[int]) -> Message:
    def stand_in(text: str) -> str:
        return _STAND_IN.format(next(numbers)) if text.strip() else text

    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": stand_in(content)}
    return {
        **message,
        "content": [{**part, "text": stand_in(part["text"])} if "text" in part else part for part in content],
    }


def _lost(trial: Sequence[Message], text: str) -> list[int]:
    """The places of the messages that are not in the text. Many templates write a tool call instead of its text."""
    found = set(_STAND_INS.findall(text))
    return [
        index
        for index, message in enumerate(trial)
        if not message.get("tool_calls") and not found.issuperset(text_of(message).split())
    ]
