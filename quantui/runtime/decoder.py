"""What a backend must provide, and the prefix reuse that all of them share."""

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quantui.runtime.footprint import PROMPT_CHUNK

Logits = NDArray[np.float32]


class Decoder(Protocol):
    def forward(self, tokens: Sequence[int], position: int, outputs: int) -> Logits:
        """Run `tokens` after the first `position` cached ones. Returns the logits of the last `outputs` of them."""


class CachedDecoder:
    """Remembers which tokens a decoder's cache holds. Callers pass whole sequences, so they may take turns."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def logits(self, tokens: list[int], outputs: int = 1) -> Logits:
        """The logits that follow each of the last `outputs` tokens."""
        first_output = len(tokens) - outputs
        with self._lock:
            del self._cached[min(_shared_length(self._cached, tokens), first_output) :]
            pieces = []
            for position in range(len(self._cached), len(tokens), PROMPT_CHUNK):
                chunk = tokens[position : position + PROMPT_CHUNK]
                wanted = min(len(chunk), max(0, position + len(chunk) - first_output))
                pieces.append(self._decoder.forward(chunk, position, wanted))
                self._cached += chunk
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _shared_length(cached: list[int], tokens: list[int]) -> int:
    if tokens[: len(cached)] == cached:
        return len(cached)
    return next((index for index, (a, b) in enumerate(zip(cached, tokens, strict=False)) if a != b), len(tokens))
