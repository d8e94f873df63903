"""A chat template for conversations with pictures. Each picture's mark gives way to what its processor writes."""

from __future__ import annotations

import re
from copy import copy
from dataclasses import replace
from datetime import datetime
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import is_picture_part, pictures_in
from quantui.core.pictures import Picture
from quantui.sources.chat_template import Chat, ChatTemplate, Message, marked, text_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PictureMarks(Protocol):
    mark: str
    placeholder_text: str
    template: Any

    def text(self, picture: Picture) -> str: ...

    def tokens(self, picture: Picture) -> int: ...


class PictureTemplate(ChatTemplate):
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        marks: PictureMarks,
        now: datetime | None = None,
        tags: str = "",
        given: bool = False,
    ) -> None:
        """Unless the tokenizer's template was `given` by the user, the processor's comes first, as in transformers."""
        if marks.template and not given:
            tokenizer = copy(tokenizer)
            tokenizer.chat_template = marks.template
        super().__init__(tokenizer, now, tags, (marks.mark, marks.placeholder_text))
        self._marks = marks

    def encode_within(self, chat: Chat, limit: int) -> list[int] | None:
        sizes = accumulate(map(self._marks.tokens, reversed(pictures_in(chat.messages))))
        return None if any(size > limit for size in sizes) else super().encode_within(chat, limit)

    def _fitted(self, chat: Chat) -> Chat:
        return super()._fitted(replace(chat, messages=list(map(self._with_parts_apart, chat.messages))))

    def _with_parts_apart(self, message: Message) -> Message:
        """A template may join the texts on both sides of a picture, and they must not make a control token."""
        if not pictures_in([message]) or self._may_keep_parts([message]):
            return message
        pictures = filter(is_picture_part, message["content"])
        return {**message, "content": [*pictures, {"type": "text", "text": text_of(message)}]}

    def _encode(self, chat: Chat, text: str) -> list[int]:
        """As in transformers' processors, the tokenizer adds the BOS that a template leaves out."""
        tokens, bos = super()._encode(chat, text), self._tokenizer.bos_token_id
        adds_bos = self._tokenizer.encode("a")[:1] == [bos]
        return [bos, *tokens] if adds_bos and tokens[:1] != [bos] else tokens

    def _expanded(self, chat: Chat, text: str) -> str:
        mark, pictures = self._marks.mark, pictures_in(chat.messages)
        typed = marked(mark, self._control)
        pieces = re.split(f"({re.escape(typed)}|{re.escape(mark)})", text)
        if (written := pieces.count(mark)) != len(pictures):
            raise QuantUIError(
                f"The model's chat template has a place for {written} of the {len(pictures)} pictures. "
                "Put pictures only in the user's messages, and use a template that takes them."
            )
        texts = map(self._marks.text, pictures)
        return "".join(next(texts) if piece == mark else piece for piece in pieces)
