"""From tokens to text."""

import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"
_FIRST_SURROGATE = 0xD800
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes each printable byte as itself, and numbers the others from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Detokenizer:
    """Turns tokens into text as they come, holding back a character until all its bytes have come."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, continues: bool = False, special: bool = False) -> None:
        """Text that `continues` another keeps its leading space. Special tokens are left out unless `special`."""
        self._tokenizer, self._special = tokenizer, special
        self._before = _any_word(tokenizer) if continues else []
        self._pending: list[int] = []

    def add(self, tokens: list[int], last: bool) -> str:
        """The text that they complete."""
        # The tokens shown last are decoded again, because a token's leading space depends on what precedes it.
        self._pending += tokens
        before = _decode(self._tokenizer, self._before, self._special)
        text = _decode(self._tokenizer, self._before + self._pending, self._special)
        if len(text) <= len(before) or (text.endswith(_INCOMPLETE) and not last):
            return ""
        self._before, self._pending = self._pending, []
        return text[len(before) :].rstrip(_INCOMPLETE)


class StopStrings:
    """Lets text through up to the first stop string, holding back an end that may yet become one."""

    def __init__(self, stops: Sequence[str], special: Mapping[int, str]) -> None:
        """`special` names the tokens that add no text. One that a stop string holds can still be met."""
        named = [token for token, name in special.items() if any(name in stop for stop in stops)]
        named.sort(key=lambda token: -len(special[token]))
        # Each is stood in for by a character that no decoded text has.
        self._marks = {token: chr(_FIRST_SURROGATE + number) for number, token in enumerate(named)}
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        marked = list(stops)
        for token, mark in self._marks.items():
            marked = [stop.replace(special[token], mark) for stop in marked]
        self._stops, self._held = dict(zip([*marked, *stops], [*stops, *stops], strict=True)), ""
        self.met: str | None = None

    def release(self, token_text: str, token: int, last: bool) -> str:
        """`token_text` is what `token` added to the text."""
        text = self._held + token_text + self._marks.get(token, "")
        if found := [(text.index(stop), given) for stop, given in self._stops.items() if stop in text]:
            end, self.met = min(found)
        else:
            open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = len(text) if last else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end].translate(self._unmarked)


class TokenBytes:
    """The bytes that a token stands for in the middle of a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._word = tokenizer, _any_word(tokenizer)
        self._skipped = len(_decode(tokenizer, self._word, True))
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._decode_bytes(token)
        return self._known[token]

    def _decode_bytes(self, token: int) -> bytes:
        text = _decode(self._tokenizer, [*self._word, token], True)[self._skipped :]
        if _INCOMPLETE in text:
            name = str(self._tokenizer.convert_ids_to_tokens(token))
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()


def _any_word(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer.encode("a", add_special_tokens=False)


def _decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int], special: bool) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
