"""A smaller model that guesses for a larger one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from quantui.backends.decoder import MOST_DRAFTED, Decoder, Step
from quantui.backends.drafter import Guess, likeliest
from quantui.core.errors import QuantUIError
from quantui.engine.prefixes import shared_length
from quantui.formats.reader import Checkpoint
from quantui.models.picture_tokens import plain
from quantui.sources.source import fetch_side_files

_SAME_TOKENS = 0.99  # Models of one family differ in a few special tokens, and in their padding.
_FEW = 2  # The last guess and the token after it, which a guessing pass can read on its way.


def check_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    """Needs no weights."""
    for each in (model, draft):
        fetch_side_files(each.source)
    own, other = (each.tokenizer().get_vocab() for each in (model, draft))
    same, total = len(own.items() & other.items()), max(len(own), len(other))
    if same < _SAME_TOKENS * total:
        raise QuantUIError(
            f"{draft.source.name} cannot draft for {model.source.name}: it has another vocabulary, with {same:,} of "
            f"{total:,} tokens the same. Choose a smaller model of the same family, or leave the draft model out."
        )


class DraftModel:
    """It reads a text only once its guesses are wanted."""

    def __init__(self, decoder: Decoder, context: int, vocab: int) -> None:
        """`vocab` is the number of tokens that both models have."""
        self._decoder, self._context, self._vocab = decoder, context, vocab
        self._cached = defaultdict[int, list[int]](list)

    def catch_up(self, slot: int, tokens: Sequence[int], budget: int) -> bool:
        if len(tokens) + MOST_DRAFTED > self._context:
            return False
        start = self._start(slot, tokens)
        if len(tokens) - start <= _FEW:
            return True
        end = min(len(tokens) - 1, start + budget)
        self._decoder.forward([self._step(slot, tokens, start, end, outputs=0, guessed=0)])
        return end == len(tokens) - 1

    def guess(self, texts: Mapping[int, Sequence[int]], guessed: int) -> list[Guess]:
        steps = [
            self._step(slot, text, len(text) - 1 if guessed else self._start(slot, text), len(text), 1, guessed)
            for slot, text in texts.items()
        ]
        return [likeliest(row[: self._vocab]) for row in self._decoder.forward(steps)]

    def release(self, slot: int) -> None:
        self._cached.pop(slot, None)
        self._decoder.release(slot)

    def _start(self, slot: int, tokens: Sequence[int]) -> int:
        return self._decoder.reusable(slot, min(shared_length(self._cached[slot], tokens), len(tokens) - 1))

    def _step(self, slot: int, tokens: Sequence[int], start: int, end: int, outputs: int, guessed: int) -> Step:
        """It sees no picture, only placeholders."""
        self._cached[slot][start:] = tokens[start:end]
        return Step(slot, start, [min(token, self._vocab - 1) for token in plain(tokens[start:end])], outputs, guessed)
