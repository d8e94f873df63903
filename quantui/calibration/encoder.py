"""Texts and conversations to token ids, as the model will meet them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from quantui.calibration.conversations import Conversation
from quantui.calibration.notes import Notes
from quantui.calibration.picture_cells import HeldPicture
from quantui.calibration.rows import Document
from quantui.calibration.text import CHUNK_CHARACTERS
from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import pictures_in
from quantui.models.picture_table import PictureTable
from quantui.sources.chat_template import Chat, ChatTemplate
from quantui.sources.picture_template import PictureTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEPARATOR = "\n\n"
_REFUSED = "Some conversations were used as plain text."
_UNSEEN = "Some rows were used without their pictures."
_WORD_END = re.compile(r"(?<=[^\W\d_])\W")
_CONTEXT_CHARACTERS = 2_048  # well beyond the longest token of any vocabulary
_CUTS_TRIED = 32
_MOST_AT_ONCE = 131_072  # characters, each of which costs a tokenizer hundreds of bytes


class Encoder:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", now: datetime | None = None, pictures: PictureTable | None = None
    ) -> None:
        """Without a table to number them in, pictures are left out."""
        self._tokenizer, self._now, self.pictures = tokenizer, now, pictures
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.opening: list[int] = [cast(int, tokenizer.bos_token_id)] if adds_bos else []
        """What the tokenizer puts before every real input."""
        self.template = ChatTemplate(tokenizer, now) if tokenizer.chat_template else None
        self._written = set[str]()

    def document(self, document: Document, notes: Notes) -> Iterator[int]:
        """Without the opening, which each window has once."""
        tokens = self.whole_document(document, notes)
        first = list(islice(tokens, len(self.opening)))
        yield from () if first == self.opening else first
        yield from tokens

    def whole_document(self, document: Document, notes: Notes) -> Iterator[int]:
        if isinstance(document, Conversation) and document.pictures:
            if shown := self.with_pictures(document, notes):
                return iter(shown)
            if not (document := document.without_pictures()):
                return iter(())
        if isinstance(document, str):
            return self.stream(chunked(document.rstrip("\n") + _SEPARATOR))
        if self.template:
            chat = Chat(document.messages, document.tools, add_generation_prompt=False)
            try:
                text = self.template.render(chat)
                notes.leave_out(self._ignored_fields(self.template, chat, text))
                return self.stream(chunked(text)) if len(text) > _MOST_AT_ONCE else iter(self.template.encode(chat))
            except QuantUIError as error:
                if not any(remark.startswith(_REFUSED) for remark in notes.remarks):
                    notes.remark(f"{_REFUSED} {str(error).rpartition('. ')[0]}.")
        notes.leave_out(_extra_fields(document))
        return self.stream(chunked(document.as_paragraphs()))

    def with_pictures(self, conversation: Conversation, notes: Notes) -> list[int] | None:
        """None if the model cannot be shown them, and then `notes` say why."""
        if not (table := self.pictures) or not table.source.config.get("vision_config"):
            notes.leave_out(picture.column for picture in conversation.pictures)
            if conversation.text == "":
                notes.remark("The model takes only text, so pictures that come with none are of no use.")
            return None
        try:
            messages = [
                message | {"content": [_part(each) for each in parts if each]}
                for message, parts in zip(conversation.messages, conversation.parts, strict=True)
            ]
            chat = Chat(messages, conversation.tools, add_generation_prompt=messages[-1]["role"] == "user")
            tokens = self._picture_template.encode(chat)
            return table.processor.filled(tokens, [table.tokens(each) for each in pictures_in(messages)])
        except QuantUIError as error:
            if not any(remark.startswith(_UNSEEN) for remark in notes.remarks):
                notes.remark(f"{_UNSEEN} {error}")
            return None

    @cached_property
    def _picture_template(self) -> PictureTemplate:
        assert self.pictures
        return PictureTemplate(self._tokenizer, self.pictures.processor, self._now)

    def _ignored_fields(self, template: ChatTemplate, chat: Chat, text: str) -> Iterator[str]:
        """Those without which the template writes the same text."""
        for name in _extra_fields(chat):
            if name in self._written:
                continue
            bare = [{key: each[key] for key in each if f"messages.{key}" != name} for each in chat.messages]
            with suppress(QuantUIError):  # Then the template needs it.
                if template.render(replace(chat, messages=bare, tools=None if name == "tools" else chat.tools)) == text:
                    yield name
                    continue
            self._written.add(name)

    def stream(self, chunks: Iterable[str]) -> Iterator[int]:
        """The ids of the joined chunks, tokenised a stretch at a time.

        A stretch ends where a token does. The next is tokenised behind some text already done, whose ids are
        skipped, so that tokenizers which mark the start of their input see no new start.
        """
        text, skip = "", 0
        for chunk in chunks:
            searched = max(len(text), _CONTEXT_CHARACTERS)
            text += chunk
            cut = self._token_boundary(text, searched) if len(text) >= CHUNK_CHARACTERS else None
            if cut is not None:
                yield from self._ids(text[:cut])[skip:]
                text = text[cut - _CONTEXT_CHARACTERS :]
                skip = len(self._ids(text[:_CONTEXT_CHARACTERS]))
            elif len(text) >= _MOST_AT_ONCE:  # Digits or symbols without end: one token may be cut in two.
                yield from self._ids(text)[skip:]
                text, skip = "", 0
        yield from self._ids(text)[skip:]

    def _token_boundary(self, text: str, start: int) -> int | None:
        """The end of a word near the end of `text`, where the tokens before do not depend on the text after."""
        cuts = [match.start() for match in _WORD_END.finditer(text, start, len(text) - _CONTEXT_CHARACTERS)]
        for cut in islice(reversed(cuts), _CUTS_TRIED):
            before = self._ids(text[cut - _CONTEXT_CHARACTERS : cut])
            if self._ids(text[cut - _CONTEXT_CHARACTERS : cut + _CONTEXT_CHARACTERS])[: len(before)] == before:
                return cut
        return None

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def chunked(text: str) -> Iterator[str]:
    return (text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS))


def _part(part: str | HeldPicture) -> dict[str, Any]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part.read()}


def _extra_fields(chat: Chat | Conversation) -> list[str]:
    keys = dict.fromkeys(key for message in chat.messages for key in message if key not in ("role", "content"))
    return ["tools"] * bool(chat.tools) + [f"messages.{key}" for key in keys]
