"""Questions for a loaded model's tokenizer, which a worker answers between passes. Free of torch at import."""

from __future__ import annotations

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from quantui.engine.errors import RequestError, blaming
from quantui.engine.request import Request
from quantui.sources.chat_template import surely_exceeds

if TYPE_CHECKING:
    from quantui.engine.processor import Processor

MAX_TOKENS = 262_144
"""Or the context, if that is longer. Clients count tokens to learn that a prompt does not fit."""


@dataclass(frozen=True, kw_only=True)
class Query(ABC):
    context: int = MAX_TOKENS
    """As in a `Request`."""

    @abstractmethod
    def answer(self, processor: Processor) -> object: ...


class Tokenized(NamedTuple):
    tokens: list[int]
    context: int
    names: list[str]
    """As the vocabulary spells them, if asked for."""
    pieces: list[bytes]


@dataclass(frozen=True)
class Tokenize(Query):
    prompt: str | Request
    """A text, or a request whose chat is templated just as for a reply."""
    add_special_tokens: bool = True
    spelled: bool = False

    def answer(self, processor: Processor) -> Tokenized:
        tokens = self._tokens(_roomy(processor))
        spelled = tokens if self.spelled else []
        names = list(processor.tokenizer.convert_ids_to_tokens(spelled))
        return Tokenized(tokens, min(self.context, processor.context), names, [*map(processor.token_bytes, spelled)])

    def _tokens(self, processor: Processor) -> list[int]:
        if isinstance(self.prompt, Request):
            return processor.process(self.prompt)[1][0].tokens
        tokenizer, most = processor.tokenizer, processor.context
        if not surely_exceeds(tokenizer, self.prompt, most):
            tokens = tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens, verbose=False)
            if len(tokens) <= most:
                return tokens
        raise RequestError(f"The text has over {most:,} tokens. Send it in parts.", "prompt", "context_length_exceeded")


@dataclass(frozen=True)
class Detokenize(Query):
    tokens: list[int]

    def answer(self, processor: Processor) -> str:
        if self.tokens:
            with blaming("tokens"):
                _roomy(processor).check_tokens(self.tokens)
        return str(processor.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False))


@dataclass(frozen=True)
class DescribeTokenizer(Query):
    def answer(self, processor: Processor) -> dict[str, Any]:
        """Under the names of tokenizer_config.json."""
        tokenizer, template = processor.tokenizer, processor.tokenizer.chat_template
        named = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        return named | {
            "tokenizer_class": type(tokenizer).__name__,
            "chat_template": template.get("default") if isinstance(template, dict) else template,
        }


def _roomy(processor: Processor) -> Processor:
    roomy = copy(processor)
    roomy.context = max(processor.context, MAX_TOKENS)
    return roomy
