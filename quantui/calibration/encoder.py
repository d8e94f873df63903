"""Texts and conversations to token ids, as the model will meet them."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, cast

from quantui.calibration.conversations import Conversation, as_paragraphs
from quantui.calibration.rows import Document
from quantui.calibration.text import CHUNK_CHARACTERS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEPARATOR = "\n\n"
_WORD_END = re.compile(r"(?<=[^\W\d_])\W")
_CONTEXT_CHARACTERS = 2_048  # well beyond the longest token of any vocabulary
_CUTS_TRIED = 32


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.opening: list[int] = [cast(int, tokenizer.bos_token_id)] if adds_bos else []
        """What the tokenizer puts before every real input."""
        self.template_refusals: list[str] = []
        """For each conversation that the chat template refused, its reason."""

    def document(self, document: Document) -> Iterator[int]:
        text = document.rstrip("\n") + _SEPARATOR if isinstance(document, str) else self._render(document)
        return self.stream(text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS))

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

    def _render(self, conversation: Conversation) -> str:
        if self._tokenizer.chat_template:
            try:
                text = cast(str, self._tokenizer.apply_chat_template(conversation, tokenize=False))
            except Exception as error:  # A template is a program, and can fail in any way.
                self.template_refusals.append(str(error))
            else:
                return text.removeprefix(str(self._tokenizer.bos_token)) if self.opening else text
        return as_paragraphs(conversation)
