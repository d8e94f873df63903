"""Says which tokens may come next, with llguidance."""

import json
import re
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from quantui.core.errors import QuantUIError
from quantui.engine.grammar_check import LIMITS, brief
from quantui.engine.parsing.marks import MARK, Marks

Allowed = NDArray[np.bool_]


class Vocabulary:
    """A tokenizer as llguidance needs it, which takes about a second to make."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, size: int, ends: Collection[int], control: Collection[int]
    ) -> None:
        """A grammar allows a `control` token only by its id, and never as the text of its name."""
        self.size, self.ends = size, sorted(token for token in ends if token < size)
        try:
            described = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
            for token in described["added_tokens"]:
                token["special"] |= token["id"] in control
            self._tokenizer = LLTokenizer(json.dumps(described), max(size, len(tokenizer)), self.ends or None)
        except (AttributeError, ValueError) as error:
            raise QuantUIError(
                f"With this model's tokenizer, a reply cannot be held to a grammar ({error!s:.200}). "
                "Leave out the tools, the schema and the like."
            ) from error
        lines = (self._tokenizer.greedy_tokenize(blank) for blank in ("\n", "\n\n"))
        self.blank_lines = [tokens[0] for tokens in lines if len(tokens) == 1]

    def matcher(self, lark: str) -> LLMatcher:
        return _checked(LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS))

    def bytes_of(self, token: int) -> bytes | None:
        """What a grammar takes it for. None for a control token."""
        return None if self._tokenizer.is_special_token(token) else self._tokenizer.decode_bytes([token])

    def spell(self, text: str, marks: Marks) -> list[int]:
        """Any tokens that have this text."""
        parts = filter(None, re.split(f"({MARK})", text))
        spelled = (
            [marks.tokens[part]] if part in marks.tokens else self._tokenizer.greedy_tokenize(part) for part in parts
        )
        return [token for tokens in spelled for token in tokens]


class Guide:
    """Allows what any of its grammars does. Those that a token does not fit drop out."""

    def __init__(self, matchers: Sequence[LLMatcher], vocabulary: Vocabulary) -> None:
        self._matchers, self._size = [matcher.deep_copy() for matcher in matchers], vocabulary.size

    @property
    def finished(self) -> bool:
        """Whether nothing can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def allowed(self) -> Allowed:
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        for matcher in self._matchers:
            _checked(matcher)
        return np.unpackbits(np.bitwise_or.reduce(masks), count=self._size, bitorder="little").view(bool)

    def take(self, tokens: list[int]) -> bool:
        """False, with nothing changed, if they fit no grammar."""
        fitting = [each for each in self._matchers if _fitting(each, tokens) == len(tokens)]
        for matcher in fitting:
            matcher.consume_tokens(tokens)
        self._matchers = [*map(_checked, fitting)] or self._matchers
        return bool(fitting)

    def fitting(self, tokens: list[int]) -> int:
        """How many of these could come next."""
        return max(_fitting(matcher, tokens) for matcher in self._matchers)

    def certain(self) -> list[int]:
        """The tokens that must come next."""
        return self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else []


def _fitting(matcher: LLMatcher, tokens: list[int]) -> int:
    return matcher.validate_tokens(tokens) if tokens else 0


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise QuantUIError(f"The reply cannot be held to its grammar: {brief(matcher.get_error())}. Simplify that.")
    return matcher
