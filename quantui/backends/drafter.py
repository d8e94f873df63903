"""What guesses with a network of its own, a token at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from quantui.backends.decoder import Logits

_MARGIN = 8  # Logits further under the best hardly add to the total.


class Guess(NamedTuple):
    token: int
    confidence: float
    """The drafter's own probability for it."""


class Drafter(Protocol):
    """Its slots are those of the model that it drafts for."""

    def catch_up(self, slot: int, tokens: Sequence[int], budget: int) -> bool:
        """Read about `budget` more of a slot's tokens at most. Whether it can now guess the one after them."""

    def guess(self, texts: Mapping[int, Sequence[int]], guessed: int) -> list[Guess]:
        """The token after each slot's text, whose last `guessed` tokens are its own guesses."""

    def release(self, slot: int) -> None: ...


def likeliest(logits: Logits) -> Guess:
    best = int(logits.argmax())
    if not np.isfinite(peak := logits[best]):
        return Guess(best, 0)
    return Guess(best, 1 / float(np.exp(logits[logits >= peak - _MARGIN] - peak).sum()))
