"""Says which tokens may come next, with llguidance."""

import json
import re
from collections.abc import Collection, Sequence
from functools import reduce
from time import thread_time

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from quantui.core.errors import QuantUIError
from quantui.engine.grammar_check import LIMITS, brief
from quantui.engine.parsing.marks import MARK, Marks

Allowed = NDArray[np.bool_]
_HTML = re.compile(r"</?\w+>", re.ASCII)
# Of CPU time. Every other reply waits for a mask, and llguidance's own limits let an ambiguous grammar take seconds.
_SPARE_SECONDS, _SECONDS_A_TOKEN = 2.0, 0.1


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
            # llguidance takes any added token in angle brackets for a control token, and Gemma writes HTML with such.
            pieces = described["model"]["vocab"]
            described["added_tokens"] = [
                token
                for token in described["added_tokens"]
                if token["special"] or not (_HTML.fullmatch(token["content"]) and token["content"] in pieces)
            ]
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

    def mask(self, matcher: LLMatcher) -> Allowed:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self.size, bitorder="little").view(bool)
        # llguidance tokenizes a forced text as a prompt, so a control token's name becomes the token, which it refuses.
        if np.count_nonzero(allowed) == 1 and not _fitting(_checked(matcher), [only := int(allowed.argmax())]):
            for letter in self._tokenizer.greedy_tokenize(matcher.compute_ff_bytes().decode(errors="ignore"))[:1]:
                allowed[only], allowed[letter] = False, True
        _checked(matcher)
        return allowed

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
        self._matchers, self._vocabulary = [matcher.deep_copy() for matcher in matchers], vocabulary
        self._seconds_left = _SPARE_SECONDS

    @property
    def finished(self) -> bool:
        """Whether nothing can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def allowed(self) -> Allowed:
        started = thread_time()
        allowed = reduce(np.logical_or, map(self._vocabulary.mask, self._matchers))
        self._seconds_left = min(self._seconds_left + _SECONDS_A_TOKEN, _SPARE_SECONDS) - (thread_time() - started)
        if self._seconds_left < 0:
            raise QuantUIError(
                "The grammar is too slow to follow. Simplify it, so that a text fits it in one way only."
            )
        return allowed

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
